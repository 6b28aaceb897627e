// What the forward and backward scans share. With channels along the lanes, B and C are scalars, and any number of
// states fills the vectors.
#pragma once

#include "tile.h"

namespace {

struct ScanTile : Tile {
    const ckpd_scan& scan;
    Row skip, bias;

    // The current chunk.
    const float *B[kChunkSteps], *C[kChunkSteps];
    Chunk u, logit, step, drive;  // step = softplus(logit), drive = step u

    ScanTile(const ckpd_scan& s, int64_t batch, int64_t group, int64_t index)
        : Tile(batch, group, index, s.channels, s.length), scan(s) {
        read_row(s.D + group * s.channels, skip);
        read_row(s.bias + group * s.channels, bias);
    }

    // Whether an earlier order of the grid has already written the outputs that the orders share.
    bool follows() const { return scan.height && group; }

    // A log2(e), one row for each state.
    void read_rates(Row* rates) const {
        for (int64_t n = 0; n < scan.padded_states; ++n) {
            read_row(scan.A + channel_row(scan, 0, group, n), rates[n]);
            for (int v = 0; v < vectors; ++v) rates[n][v] *= kLog2e;
        }
    }

    // From a (batch, groups, states, channels) buffer; zeros if there is none.
    void read_state(const float* from, Row* to) const {
        memset(to, 0, scan.padded_states * sizeof(Row));
        for (int64_t n = 0; from && n < scan.padded_states; ++n)
            read_row(from + channel_row(scan, batch, group, n), to[n]);
    }

    void write_state(float* to, const Row* from) const {
        for (int64_t n = 0; to && n < scan.padded_states; ++n)
            write_row(to + channel_row(scan, batch, group, n), from[n], false);
    }

    void enter_chunk(int64_t chunk) {
        seek(chunk, [&](int at) { return token_at(scan, group, at); });
        for (int t = 0; t < steps; ++t) {
            B[t] = scan.B + state_row(scan, batch, tokens[t], group);
            C[t] = scan.C + state_row(scan, batch, tokens[t], group);
        }
        read(scan.u, u);
        read(scan.delta, logit);
        each([&](int v, int t) {
            logit[v][t] += bias[v];
            step[v][t] = scan.softplus ? softplus(logit[v][t]) : logit[v][t];
            drive[v][t] = step[v][t] * u[v][t];
        });
    }
};

// Takes states n to n + kStateBlock of one vector through the chunk, showing `visit` each (t, decays, new states).
template <typename Visit>
void advance(const ScanTile& tile, int v, int64_t n, const Row* rates, const Row* from, Row* to, Visit visit) {
    Vec rate[kStateBlock], h[kStateBlock];
    for (int i = 0; i < kStateBlock; ++i) rate[i] = rates[n + i][v], h[i] = from[n + i][v];
    for (int t = 0, steps = tile.steps; t < steps; ++t) {
        const Vec step = tile.step[v][t], drive = tile.drive[v][t];
        const float* B = tile.B[t] + n;
        Vec decay[kStateBlock];
        for (int i = 0; i < kStateBlock; ++i) {
            decay[i] = exp2(step * rate[i]);
            h[i] = decay[i] * h[i] + drive * B[i];
        }
        visit(t, decay, h);
    }
    if (to)
        for (int i = 0; i < kStateBlock; ++i) to[n + i][v] = h[i];
}

}  // namespace
