// The backward scan of a sequence with up to 16 states.
//
// As in scan_backward.cuh, a first sweep records the state at the start of each chunk, and the chunks are then taken
// last to first. Each is recomputed and reversed four states at a time, so that they fit the registers.
#pragma once

#include "scan_lane.cuh"

namespace {

enum Place { kU, kDelta, kZ, kY, kDout, kDu, kDdelta, kDz, kTerms, kPlaces };

struct LaneBackwardShared {
    LaneOperands operands;
    Quad dB_dC[kLaneThreads][2 * kLaneSteps + 1];  // each channel's terms for four states; padded
    // Each thread's own, kept out of the registers.
    Quad u_slope[kLaneSteps / 2][kLaneThreads];
    Quad rate[kLaneStates / 4][kLaneThreads], g[kLaneStates / 4][kLaneThreads], dA[kLaneStates / 4][kLaneThreads];
    void* places[kPlaces][kLaneThreads];
};

template <typename T, bool kPacked>
class LaneGradients {
public:
    CKPD_DEVICE explicit LaneGradients(const ckpd_scan& s) : s(s), lane(s) {}

    CKPD_DEVICE void run() {
        const int begin = lane.segment.begin, last = (lane.segment.end - 1) / kLaneSteps * kLaneSteps;
        float h[kLaneStates];
        lane.read_state(s.first, h);
        const auto record = [&](int first) {
            CKPD_UNROLL for (int n = 0; n < kLaneStates; n += 4) checkpoint(first, n / 4) = {{h[n], h[n + 1], h[n + 2], h[n + 3]}};
        };
        lane.template sweep<true>(shared.operands.B, last, h, record);
        record(last);
        start = checkpoint(last, 0);

        lane.each_state([&](int n) {
            shared.rate[n / 4][threadIdx.x].at[n % 4] = lane.rate[n];
            shared.dA[n / 4][threadIdx.x].at[n % 4] = 0.f;
        });
        const ckpd_view* views[] = {&s.u, &s.delta, &s.z, &s.y, &s.dout, &s.du, &s.ddelta, &s.dz};
        CKPD_UNROLL for (int i = 0; i < kTerms; ++i) shared.places[i][threadIdx.x] = lane.row(*views[i]).data;
        const int64_t batch = (s.deterministic ? lane.tile * s.batch : 0) + lane.segment.batch;
        shared.places[kTerms][threadIdx.x] =
            (threadIdx.x / 2 % 2 ? s.dC : s.dB) + state_row(s, batch, threadIdx.x / 4, lane.group) + threadIdx.x % 2 * 2;
        __syncthreads();

        lane.read_state(s.state, h);
        lane.each_state([&](int n) { shared.g[n / 4][threadIdx.x].at[n % 4] = h[n]; });
        fetch(last);
        CKPD_ROLLED for (int first = last; first >= begin; first -= kLaneSteps) {
            stage(first);
            if (first > begin) fetch(first - kLaneSteps);
            __syncthreads();
            const Quad* held = &checkpoint(first, 0);
            CKPD_ROLLED for (int quad = 0; quad < kLaneStates / 4; ++quad) {
                reverse_steps(quad);
                const bool more = quad + 1 < kLaneStates / 4;
                if (more || first > begin) start = *(more ? held + kLaneThreads : held - kRewind);
                held += kLaneThreads;
                __syncthreads();
                finish_states(first, quad);
                __syncthreads();
            }
            finish_channel(first);
        }

        if (!lane.active) return;
        const int64_t part = s.deterministic ? lane.segment.index : 0;
        CKPD_ROLLED for (int n = 0; n < kLaneStates; ++n) {
            atomicAdd(s.dA + lane.state_at(part, n), shared.dA[n / 4][threadIdx.x].at[n % 4]);
            if (s.dfirst) s.dfirst[lane.state_at(lane.segment.index, n)] = shared.g[n / 4][threadIdx.x].at[n % 4];
        }
        const int64_t at = (part * s.groups + lane.group) * s.channels + lane.channel;
        atomicAdd(s.dD + at, dD);
        atomicAdd(s.dbias + at, dbias);
    }

private:
    using Chunk = typename Lane<T, kPacked>::Chunk;

    // From a chunk's last checkpoint to the first of the chunk before it.
    static constexpr int kRewind = (2 * kLaneStates / 4 - 1) * kLaneThreads;

    const ckpd_scan& s;
    const Lane<T, kPacked> lane;
    LaneBackwardShared& shared = *static_cast<LaneBackwardShared*>(shared_memory());
    float dD = 0.f, dbias = 0.f;
    Quad start;
    // The last chunk comes first, so what lies past the end is still zero.
    struct {
        Chunk u, delta, dout;
        Quad B{}, C{};
    } fetched;
    // Of the chunk in hand. dexponent is dstep by the decays, over ln 2.
    float step[kLaneSteps], drive[kLaneSteps], dy[kLaneSteps], ddrive[kLaneSteps], dexponent[kLaneSteps];

    CKPD_DEVICE Quad& checkpoint(int first, int quad) const {
        const int64_t origin = blockIdx.x * s.segment_length - lane.segment.begin;
        Quad* chunk = reinterpret_cast<Quad*>(s.workspace) + (origin + first) * (kLaneStates / 4 * kLaneThreads / kLaneSteps);
        return chunk[quad * kLaneThreads + threadIdx.x];
    }

    template <typename Element>
    CKPD_DEVICE Element* place(Place which) const {
        void* data = shared.places[which][threadIdx.x];
        __builtin_assume(__isGlobal(data));
        return static_cast<Element*>(data);
    }

    CKPD_DEVICE Row<T, kPacked> row(Place which, const ckpd_view& view) const {
        return {place<T>(which), unsigned(view.token * sizeof(T))};
    }

    CKPD_DEVICE void fetch(int first) {
        const int count = lane.end - first;
        row(kU, s.u).read(first, count, fetched.u), row(kDelta, s.delta).read(first, count, fetched.delta);
        row(kDout, s.dout).read(first, count, fetched.dout);
        lane.fetch(s.B, first, fetched.B), lane.fetch(s.C, first, fetched.C);
    }

    CKPD_DEVICE void stage(int first) {
        const int count = lane.end - first;
        lane.stage(shared.operands.B, fetched.B), lane.stage(shared.operands.C, fetched.C);
        lane.steps(fetched.delta, first, step);
        float slope[kLaneSteps];  // d step / d delta
        lane.each_step([&](int t) { slope[t] = 1.f; });
        if (s.softplus) lane.each_step([&](int t) { slope[t] = sigmoid(fetched.delta[t] + lane.bias); });
        Quad u_slope;
        lane.each_step([&](int t) {
            drive[t] = step[t] * fetched.u[t], dy[t] = fetched.dout[t], ddrive[t] = dexponent[t] = 0.f;
            u_slope.at[t % 2 * 2] = fetched.u[t];
            u_slope.at[t % 2 * 2 + 1] = (kPacked ? t / 4 * 4 : t) >= count ? 0.f : slope[t];
            if (t % 2) shared.u_slope[t / 2][threadIdx.x] = u_slope;
        });
        if (!s.z.data) return;
        Chunk z, y;
        row(kZ, s.z).read(first, count, z), row(kY, s.y).read(first, count, y);
        float dz[kLaneSteps];
        lane.each_step([&](int t) {
            const float gate = sigmoid(z[t]);
            dz[t] = dy[t] * y[t] * silu_slope(z[t], gate);
            dy[t] *= z[t] * gate;
        });
        row(kDz, s.dz).write(first, count, dz);
    }

    CKPD_DEVICE void reverse_steps(int quad) {
        const auto& [B, C] = shared.operands;
        const Quad rate = shared.rate[quad][threadIdx.x];
        Quad g = shared.g[quad][threadIdx.x], dA = shared.dA[quad][threadIdx.x];
        float h[kLaneSteps + 1][4];
        CKPD_UNROLL for (int i = 0; i < 4; ++i) h[0][i] = start.at[i];
        lane.each_step([&](int t) {
            CKPD_UNROLL for (int i = 0; i < 4; ++i)
                h[t + 1][i] = fmaf(exp2f(step[t] * rate.at[i]), h[t][i],
                                   drive[t] * shared.operands.B[t][quad].at[i]);
        });
        CKPD_UNROLL for (int t = kLaneSteps - 1; t >= 0; --t) {
            Quad dB, dC;
            CKPD_UNROLL for (int i = 0; i < 4; ++i) {
                const float dh = fmaf(dy[t], C[t][quad].at[i], g.at[i]);
                g.at[i] = dh * exp2f(step[t] * rate.at[i]);
                const float dlog_decay = g.at[i] * h[t][i];
                dA.at[i] = fmaf(dlog_decay, step[t], dA.at[i]);
                dexponent[t] = fmaf(dlog_decay, rate.at[i], dexponent[t]);
                ddrive[t] = fmaf(dh, B[t][quad].at[i], ddrive[t]);
                dB.at[i] = dh * drive[t];
                dC.at[i] = dy[t] * h[t + 1][i];
            }
            shared.dB_dC[threadIdx.x][2 * t] = dB, shared.dB_dC[threadIdx.x][2 * t + 1] = dC;
        }
        shared.g[quad][threadIdx.x] = g, shared.dA[quad][threadIdx.x] = dA;
    }

    // Each thread sums two of the 64 terms over the block's channels.
    CKPD_DEVICE void finish_states(int first, int quad) {
        const int term = threadIdx.x / 2, i = threadIdx.x % 2 * 2;
        float2 total = *reinterpret_cast<float2*>(shared.dB_dC[0][term].at + i);
        CKPD_UNROLL for (int channel = 1; channel < kLaneThreads; ++channel) {
            const float2 next = *reinterpret_cast<float2*>(shared.dB_dC[channel][term].at + i);
            total = {total.x + next.x, total.y + next.y};
        }
        const bool live = first < lane.quad_end;
        float* to = place<float>(kTerms) + uint64_t(unsigned(first)) * unsigned(s.groups * kLaneStates) + 4 * quad;
        if (live) atomicAdd(to, total.x), atomicAdd(to + 1, total.y);
    }

    CKPD_DEVICE void finish_channel(int first) {
        float du[kLaneSteps], ddelta[kLaneSteps];
        lane.each_step([&](int t) {
            du[t] = ddrive[t] * step[t] + dy[t] * lane.skip;
            const Quad pair = shared.u_slope[t / 2][threadIdx.x];
            const float u = pair.at[t % 2 * 2], slope = pair.at[t % 2 * 2 + 1];
            ddelta[t] = (dexponent[t] * kLn2 + ddrive[t] * u) * slope;
            dD += dy[t] * u, dbias += ddelta[t];
        });
        row(kDu, s.du).write(first, lane.end - first, du);
        row(kDdelta, s.ddelta).write(first, lane.end - first, ddelta);
    }
};

template <typename T, bool kPacked>
CKPD_DEVICE void lane_backward(const ckpd_scan& s) {
    LaneGradients<T, kPacked>(s).run();
}

}  // namespace
