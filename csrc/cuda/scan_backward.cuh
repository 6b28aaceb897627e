// The backward scan of a tile.
//
// A first sweep records the state at the start of each chunk, in a workspace that each block reuses for all its
// tasks. The chunks are then taken last to first: each recomputes its states into registers and runs the adjoint
// g_t = dy_t C_t + decay_(t+1) g_(t+1) back through them. dB and dC are summed over the tile before any atomic add.
#pragma once

#include "scan_tile.cuh"

namespace {

template <typename S>
struct BackwardShared {
    Operands<S> operands;
    float2 by_channel[S::kSteps][S::kStateThreads * S::kChannels + 2];  // (ddrive, dexponent) of each row of workers
    float2 by_state[S::kSteps][S::kChannelThreads][S::kStates + 2];     // (dB, dC) of each column
    float dy[S::kSteps][S::kChannels + 4];
    // Each porter's own, kept out of the registers that the recomputed states need.
    float2 u_slope[S::kCarriedChannels][S::kThreads];  // slope = d step / d delta
    float2 dD_dbias[S::kCarriedChannels][S::kThreads];
    float skip[S::kCarriedChannels][S::kThreads];
    int tokens[2][S::kThreads];  // of the chunk in hand, for the channels and for the states
    // Read anew after each barrier, so that the compiler cannot fill the registers with addresses derived from it.
    Tile<S> tile;
};

template <typename S>
CKPD_DEVICE int64_t checkpoint_floats(const ckpd_scan& s) {
    return s.segment_length / S::kSteps * S::kChannels * S::kStates;
}

template <typename S, typename T>
class TileGradients {
public:
    CKPD_DEVICE TileGradients(const ckpd_scan& s, const Tile<S>& tile, BackwardShared<S>& shared)
        : s(s), tile(tile), shared(shared), worker(s, tile), porter(s, tile) {}

    CKPD_DEVICE void run() {
        const int last = (tile.segment.end - tile.segment.begin - 1) / S::kSteps;
        porter.each([&](int i) {
            shared.dD_dbias[i][threadIdx.x] = {};
            shared.skip[i][threadIdx.x] = porter.skip[i];
        });
        record_checkpoints(last);

        worker.fill(dA, 0.f);
        worker.read_state(s, tile, s.state, g);
        fetch_gradient();
        CKPD_ROLLED for (int chunk = last; chunk >= 0; --chunk) {
            stage();
            __syncthreads();
            reverse_steps();
            if (chunk) {
                porter.fetch(chunk - 1, fetched);
                fetch_gradient();
                worker.each([&](int c, int n) { start[c][n] = checkpoint(chunk - 1, c, n); });
            }
            __syncthreads();
            finish_channels(shared.tokens[0][threadIdx.x]);
            finish_states(shared.tokens[1][threadIdx.x]);
        }
        worker.write_state(s, tile, s.dfirst, g);
        finish_parameters();
    }

private:
    const ckpd_scan& s;
    const Tile<S>& tile;
    BackwardShared<S>& shared;
    const Worker<S> worker;
    const Porter<S, T> porter;
    typename Porter<S, T>::Fetched fetched;
    typename Porter<S, T>::Carried dout, z, y;
    Patch<S> start, g, dA;

    CKPD_DEVICE float& checkpoint(int chunk, int c, int n) const {
        float* mine = s.workspace + blockIdx.x * checkpoint_floats<S>(s) + threadIdx.x;
        return (mine + int64_t(chunk) * S::kChannels * S::kStates)[(c * S::kPatchStates + n) * S::kThreads];
    }

    // Leaves the last chunk fetched, and its first state in `start`.
    CKPD_DEVICE void record_checkpoints(int last) {
        worker.read_state(s, tile, s.first, start);
        porter.fetch(0, fetched);
        CKPD_ROLLED for (int chunk = 0; chunk < last; ++chunk) {
            worker.each([&](int c, int n) { checkpoint(chunk, c, n) = start[c][n]; });
            porter.stage(fetched, shared.operands);
            porter.fetch(chunk + 1, fetched);
            __syncthreads();
            CKPD_UNROLL for (int t = 0; t < S::kSteps; ++t)
                worker.advance(worker.read(shared.operands, t), start, start);
            __syncthreads();
        }
    }

    CKPD_DEVICE void fetch_gradient() {
        porter.read(s.dout, fetched.tokens.of_channels, dout);
        porter.each([&](int i) { z[i] = y[i] = T{}; });
        if (s.z.data) {
            porter.read(s.z, fetched.tokens.of_channels, z);
            porter.read(s.y, fetched.tokens.of_channels, y);
        }
    }

    CKPD_DEVICE void stage() {
        porter.stage(fetched, shared.operands);
        shared.tokens[0][threadIdx.x] = fetched.tokens.of_channels;
        shared.tokens[1][threadIdx.x] = fetched.tokens.of_states;
        float dy[S::kCarriedChannels];
        porter.each([&](int i) { dy[i] = float(dout[i]); });
        if (s.z.data) {
            float dz[S::kCarriedChannels];
            porter.each([&](int i) {
                const float gate = sigmoid(float(z[i]));
                dz[i] = dy[i] * float(y[i]) * silu_slope(float(z[i]), gate);
                dy[i] *= float(z[i]) * gate;
            });
            if (!tile.first_state) porter.write(s.dz, fetched.tokens.of_channels, dz);
        }
        porter.each([&](int i) {
            shared.dy[porter.step][porter.channel(i)] = dy[i];
            const float slope = s.softplus ? sigmoid(porter.logit(fetched, i)) : 1.f;
            shared.u_slope[i][threadIdx.x] = {float(fetched.u[i]), slope};
        });
    }

    CKPD_DEVICE void reverse_steps() {
        Patch<S> h[S::kSteps + 1];
        worker.each([&](int c, int n) { h[0][c][n] = start[c][n]; });
        CKPD_UNROLL for (int t = 0; t < S::kSteps; ++t) worker.advance(worker.read(shared.operands, t), h[t], h[t + 1]);

        CKPD_UNROLL for (int t = S::kSteps - 1; t >= 0; --t) {
            const auto x = worker.read(shared.operands, t);
            float2 dy_pairs[S::kPatchChannels / 2];
            CKPD_UNROLL for (int c = 0; c < S::kPatchChannels; c += 2)
                dy_pairs[c / 2] = *reinterpret_cast<float2*>(&shared.dy[t][worker.channel(c)]);

            Pairs by_channel[S::kPatchChannels / 2]{}, by_state[S::kPatchStates / 2]{};
            worker.each([&](int c, int n) {
                auto& [ddrive, dexponent] = by_channel[c / 2].at[c % 2];  // dexponent: dstep by the decays, over ln 2
                auto& [dB, dC] = by_state[n / 2].at[n % 2];
                const float dy = c % 2 ? dy_pairs[c / 2].y : dy_pairs[c / 2].x;
                const float dh = fmaf(dy, x.C(n), g[c][n]);
                g[c][n] = dh * worker.decay(x, c, n);
                const float dlog_decay = g[c][n] * h[t][c][n];
                dA[c][n] = fmaf(dlog_decay, x.step(c), dA[c][n]);
                dexponent = fmaf(dlog_decay, worker.rate[c][n], dexponent);
                ddrive = fmaf(dh, x.B(n), ddrive);
                dB = fmaf(dh, x.drive(c), dB);
                dC = fmaf(dy, h[t + 1][c][n], dC);
            });
            CKPD_UNROLL for (int c = 0; c < S::kPatchChannels; c += 2)
                pairs(shared.by_channel[t][worker.row * S::kChannels + worker.channel(c)]) = by_channel[c / 2];
            CKPD_UNROLL for (int n = 0; n < S::kPatchStates; n += 2)
                pairs(shared.by_state[t][worker.column][worker.state(n)]) = by_state[n / 2];
        }
    }

    template <int kCount>
    static CKPD_DEVICE float2 sum(const float2* first, int stride) {
        float2 total = *first;
        CKPD_UNROLL for (int i = 1; i < kCount; ++i) {
            const float2 next = first[i * stride];
            total = {total.x + next.x, total.y + next.y};
        }
        return total;
    }

    CKPD_DEVICE void finish_channels(int token) {
        if (token < 0) return;
        float du[S::kCarriedChannels], ddelta[S::kCarriedChannels];
        porter.each([&](int i) {
            const int t = porter.step, channel = porter.channel(i);
            const auto [ddrive, dexponent] = sum<S::kStateThreads>(&shared.by_channel[t][channel], S::kChannels);
            const auto [u, slope] = shared.u_slope[i][threadIdx.x];
            const float dy = shared.dy[t][channel];
            du[i] = ddrive * shared.operands.step_drive[t][channel].x + dy * shared.skip[i][threadIdx.x];
            ddelta[i] = (dexponent * kLn2 + ddrive * u) * slope;
            float2& totals = shared.dD_dbias[i][threadIdx.x];
            totals = {totals.x + dy * u, totals.y + ddelta[i]};
        });
        porter.write(s.du, token, du);
        porter.write(s.ddelta, token, ddelta);
    }

    CKPD_DEVICE void finish_states(int token) {
        if (token < 0) return;
        const int part = s.deterministic ? tile.first_channel / S::kChannels : 0;
        const int64_t row = state_row(s, part * s.batch + tile.segment.batch, token, tile.group) + tile.first_state;
        CKPD_UNROLL for (int i = 0; i < S::kStates / S::kPorters; ++i) {
            const int n = porter.state_lane + i * S::kPorters;
            const auto [dB, dC] = sum<S::kChannelThreads>(&shared.by_state[porter.state_step][0][n], S::kStates + 2);
            atomicAdd(s.dB + row + n, dB);
            atomicAdd(s.dC + row + n, dC);
        }
    }

    CKPD_DEVICE void finish_parameters() {
        const int64_t part = s.deterministic ? tile.segment.index : 0;
        worker.each_in(s, tile, part, [&](int c, int n, int64_t at) { atomicAdd(s.dA + at, dA[c][n]); });
        __syncthreads();
        if (porter.step == 0) {
            const int64_t origin = (part * s.groups + tile.group) * s.channels + tile.first_channel;
            const int next_step = porter.channels_first ? 1 : S::kPorters;
            porter.each([&](int i) {
                if (!porter.exists(i)) return;
                const auto [dD, dbias] = sum<S::kSteps>(&shared.dD_dbias[i][threadIdx.x], next_step);
                if (!tile.first_state) atomicAdd(s.dD + origin + porter.channel(i), dD);
                atomicAdd(s.dbias + origin + porter.channel(i), dbias);
            });
        }
        __syncthreads();
    }
};

template <typename S, typename T>
CKPD_DEVICE void scan_backward(const ckpd_scan& s) {
    auto& shared = *reinterpret_cast<BackwardShared<S>*>(shared_memory());
    const unsigned tasks = count_tasks<S>(s);
    CKPD_ROLLED for (unsigned task = blockIdx.x; task < tasks; task += gridDim.x)
        Tile<S>::for_each(s, task, [&](const Tile<S>& tile) {
            if (!threadIdx.x) shared.tile = tile;
            __syncthreads();
            TileGradients<S, T>(s, shared.tile, shared).run();
        });
}

}  // namespace
