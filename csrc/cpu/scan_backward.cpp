// The backward scan on CPUs. Compiled once for each instruction set, in namespace CKPD_ISA.
//
// A first sweep records the state at the start of each chunk. The chunks are then taken last to first: each replays
// its states into the L1 cache and runs the adjoint g_t = dy_t C_t + decay_(t+1) g_(t+1) back through them.
#include "scan_tile.h"

namespace {

using Block = Vec[kChunkSteps][kStateBlock];

class TileGradients {
public:
    TileGradients(ScanTile& tile, Row* workspace, int64_t batch_part, int64_t channel_part)
        : tile(tile), s(tile.scan), states(s.padded_states), batch_part(batch_part), channel_part(channel_part),
          rates(workspace), adjoint(rates + states), dA(adjoint + states), checkpoints(dA + states) {}

    void run() {
        tile.read_rates(rates);
        tile.read_state(s.state, adjoint);
        tile.read_state(s.first, checkpoints);
        memset(dA, 0, states * sizeof(Row));

        const int64_t chunks = ceil_div(s.length, kChunkSteps);
        for (int64_t chunk = 0; chunk + 1 < chunks; ++chunk) record_checkpoint(chunk);
        for (int64_t chunk = chunks - 1; chunk >= 0; --chunk) reverse_chunk(chunk);

        tile.write_state(s.dfirst, adjoint);
        for (int64_t n = 0; n < states; ++n)
            tile.write_row(s.dA + channel_row(s, batch_part, tile.group, n), dA[n], true);
        const int64_t row = (batch_part * s.groups + tile.group) * s.channels;
        tile.write_row(s.dD + row, dD, true);
        tile.write_row(s.dbias + row, dbias, true);
    }

private:
    ScanTile& tile;
    const ckpd_scan& s;
    const int64_t states, batch_part, channel_part;
    Row *const rates, *const adjoint, *const dA, *const checkpoints;
    Row dD{}, dbias{};
    Chunk dy, ddrive, dexponent;  // dexponent: the gradient of step through the decays, over ln 2

    void record_checkpoint(int64_t chunk) {
        tile.enter_chunk(chunk);
        Row* start = checkpoints + chunk * states;
        for (int64_t n = 0; n < states; n += kStateBlock)
            for (int v = 0; v < tile.vectors; ++v)
                advance(tile, v, n, rates, start, start + states, [](int, const Vec*, const Vec*) {});
    }

    void reverse_chunk(int64_t chunk) {
        tile.enter_chunk(chunk);
        tile.read(s.dout, dy);
        if (s.z.data) reverse_gate();
        tile.each([&](int v, int t) { ddrive[v][t] = dexponent[v][t] = Vec{}; });

        for (int64_t n = 0; n < states; n += kStateBlock) {
            Block dB, dC;
            reverse_block<true>(0, n, checkpoints + chunk * states, dB, dC);
            for (int v = 1; v < tile.vectors; ++v) reverse_block<false>(v, n, checkpoints + chunk * states, dB, dC);
            add_across_lanes(s.dB + n, dB);
            add_across_lanes(s.dC + n, dC);
        }

        Chunk &du = ddrive, &ddelta = dexponent;
        tile.each([&](int v, int t) {
            const Vec dstep = dexponent[v][t] * kLn2 + ddrive[v][t] * tile.u[v][t];
            du[v][t] = ddrive[v][t] * tile.step[v][t] + dy[v][t] * tile.skip[v];
            ddelta[v][t] = s.softplus ? dstep * sigmoid(tile.logit[v][t]) : dstep;
            dD[v] += dy[v][t] * tile.u[v][t];
            dbias[v] += ddelta[v][t];
        });
        tile.write(s.du, du, tile.follows());
        tile.write(s.ddelta, ddelta);
    }

    // Turns the gradient of out, in dy, into those of y and z.
    void reverse_gate() {
        Chunk &z = ddrive, &dz = dexponent;  // both are still free
        tile.read(s.z, z);
        tile.read(s.y, dz);
        tile.each([&](int v, int t) {
            const Vec gate = sigmoid(z[v][t]);
            dz[v][t] *= dy[v][t] * silu_slope(z[v][t], gate);
            dy[v][t] *= z[v][t] * gate;
        });
        tile.write(s.dz, dz);
    }

    template <bool kFirstVector>
    void reverse_block(int v, int64_t n, const Row* start, Block& dB, Block& dC) {
        Vec decays[kChunkSteps][kStateBlock], before[kChunkSteps + 1][kStateBlock];
        for (int i = 0; i < kStateBlock; ++i) before[0][i] = start[n + i][v];
        advance(tile, v, n, rates, start, nullptr, [&](int t, const Vec* decay, const Vec* h) {
            const Vec dy_t = dy[v][t];
            for (int i = 0; i < kStateBlock; ++i) {
                decays[t][i] = decay[i];
                before[t + 1][i] = h[i];
                dC[t][i] = kFirstVector ? dy_t * h[i] : dC[t][i] + dy_t * h[i];
            }
        });

        Vec rate[kStateBlock], g[kStateBlock], drate[kStateBlock];
        for (int i = 0; i < kStateBlock; ++i) rate[i] = rates[n + i][v], g[i] = adjoint[n + i][v], drate[i] = Vec{};
        for (int t = tile.steps - 1; t >= 0; --t) {
            const Vec dy_t = dy[v][t], step = tile.step[v][t], drive = tile.drive[v][t];
            const float *B = tile.B[t] + n, *C = tile.C[t] + n;
            Vec drive_sum = ddrive[v][t], exponent_sum = dexponent[v][t];
            for (int i = 0; i < kStateBlock; ++i) {
                g[i] += dy_t * C[i];
                dB[t][i] = kFirstVector ? g[i] * drive : dB[t][i] + g[i] * drive;
                drive_sum += g[i] * B[i];
                g[i] *= decays[t][i];
                const Vec dlog_decay = g[i] * before[t][i];
                drate[i] += dlog_decay * step;
                exponent_sum += dlog_decay * rate[i];
            }
            ddrive[v][t] = drive_sum;
            dexponent[v][t] = exponent_sum;
        }
        for (int i = 0; i < kStateBlock; ++i) adjoint[n + i][v] = g[i], dA[n + i][v] += drate[i];
    }

    void add_across_lanes(float* gradient, Block& block) const {
        for (int t = tile.steps; t < kChunkSteps; ++t) memset(block[t], 0, sizeof block[t]);
        float sums[kChunkSteps * kStateBlock];
        for (int i = 0; i < kChunkSteps * kStateBlock; i += kLanes)
            store(sums + i, row_sums(reinterpret_cast<const Vec*>(block) + i));
        for (int t = 0; t < tile.steps; ++t) {
            float* to = gradient + channel_part * s.batch * s.length * s.groups * states + (tile.B[t] - s.B);
            for (int i = 0; i < kStateBlock; ++i) to[i] += sums[t * kStateBlock + i];
        }
    }
};

}  // namespace

void CKPD_ISA::scan_backward(const ckpd_scan& s, int64_t task, float* workspace) {
    [[maybe_unused]] const FlushSubnormals flush;
    const int64_t channel_part = task % s.channel_parts, batch_part = task / s.channel_parts % s.batch_parts;
    const int64_t first_group = task / s.channel_parts / s.batch_parts;
    for (int64_t batch = batch_part; batch < s.batch; batch += s.batch_parts)
        for (int64_t index = channel_part; index * kTileChannels < s.channels; index += s.channel_parts)
            for (int order = 0; order < groups_per_task(s); ++order) {
                ScanTile tile(s, batch, first_group + order, index);
                TileGradients(tile, reinterpret_cast<Row*>(workspace), batch_part, channel_part).run();
            }
}
