// The forward scan on CPUs. Compiled once for each instruction set, in namespace CKPD_ISA.
#include "scan_tile.h"

namespace {

void scan_tile(ScanTile& tile, Row* workspace) {
    const ckpd_scan& s = tile.scan;
    Row *rates = workspace, *state = rates + s.padded_states;
    tile.read_rates(rates);
    tile.read_state(s.first, state);

    for (int64_t chunk = 0; chunk * kChunkSteps < s.length; ++chunk) {
        tile.enter_chunk(chunk);
        Chunk y;
        tile.each([&](int v, int t) { y[v][t] = tile.skip[v] * tile.u[v][t]; });
        for (int64_t n = 0; n < s.padded_states; n += kStateBlock)
            for (int v = 0; v < tile.vectors; ++v)
                advance(tile, v, n, rates, state, state, [&](int t, const Vec*, const Vec* h) {
                    const float* C = tile.C[t] + n;
                    Vec sum = h[0] * C[0];
                    for (int i = 1; i < kStateBlock; ++i) sum += h[i] * C[i];
                    y[v][t] += sum;
                });
        if (s.z.data) {
            Chunk gated;
            tile.read(s.z, gated);
            tile.each([&](int v, int t) { gated[v][t] *= sigmoid(gated[v][t]) * y[v][t]; });
            tile.write(s.out, gated);
        }
        tile.write(s.z.data ? s.y : s.out, y, tile.follows());
    }

    tile.write_state(s.state, state);
}

}  // namespace

void CKPD_ISA::scan_forward(const ckpd_scan& s, int64_t task, float* workspace) {
    [[maybe_unused]] const FlushSubnormals flush;
    const int64_t tiles = ceil_div(s.channels, kTileChannels), sequence = task / tiles;
    for (int order = 0; order < groups_per_task(s); ++order) {
        ScanTile tile(s, sequence / independent_groups(s), sequence % independent_groups(s) + order, task % tiles);
        scan_tile(tile, reinterpret_cast<Row*>(workspace));
    }
}
