// Lets the segments of a sequence be scanned side by side, when sequences and channels are too few to fill the GPU.
//
// The scan is linear in its state, and a whole segment decays it by exp(A span), where span is the sum of its steps.
// So each segment is first run from zero, and a short scan over those results gives each its true first state.
// The gradient of the state passes the other way in the same manner.
#pragma once

#include "scan_lane.cuh"

namespace {

// What a segment's own outputs give the state before it: the sum over t of exp(A (step_0 + ... + step_t)) dy_t C_t.
template <typename T, bool kPacked>
CKPD_DEVICE void own_gradient(const Lane<T, kPacked>& lane, StateQuads& C, float (&g)[kLaneStates]) {
    const ckpd_scan& s = lane.s;
    float span = 0.f;
    CKPD_ROLLED for (int first = lane.segment.begin; first < lane.segment.end; first += kLaneSteps) {
        typename Lane<T, kPacked>::Chunk delta, dout, z;
        Quad part{};
        lane.row(s.delta).read(first, lane.end - first, delta), lane.row(s.dout).read(first, lane.end - first, dout);
        if (s.z.data) lane.row(s.z).read(first, lane.end - first, z);
        lane.fetch(s.C, first, part), lane.stage(C, part);
        float step[kLaneSteps];
        lane.steps(delta, first, step);
        __syncthreads();
        lane.each_step([&](int t) {
            const float dy = s.z.data ? dout[t] * z[t] * sigmoid(z[t]) : dout[t];
            span += step[t];
            lane.each_state([&](int n) { g[n] = fmaf(exp2f(span * lane.rate[n]), dy * C[t][n / 4].at[n % 4], g[n]); });
        });
        __syncthreads();
    }
}

template <typename T, bool kPacked>
CKPD_DEVICE void segments_from_zero(const ckpd_scan& s) {
    auto& shared = *static_cast<LaneOperands*>(shared_memory());
    const Lane<T, kPacked> lane(s);
    float h[kLaneStates]{}, g[kLaneStates]{};
    const float span = lane.template sweep<false>(shared.B, lane.segment.end, h, [](int) {});
    lane.write_state(s.starts, h);
    if (lane.active && !lane.first_state)
        s.spans[(lane.segment.index * s.groups + lane.group) * s.channels + lane.channel] = span;
    if (!s.backward) return;
    own_gradient(lane, shared.C, g);
    lane.write_state(s.ends, g);
}

constexpr int kChainThreads = 128;

// A thread has one state of one channel.
CKPD_DEVICE void chain_segments(const ckpd_scan& s) {
    const int64_t at = int64_t(blockIdx.x) * kChainThreads + threadIdx.x, size = channel_row(s, 1, 0, 0);
    const int64_t batch = at / size, within = at % size, group = within / (s.padded_states * s.channels);
    if (batch >= s.batch) return;
    const float rate = s.A[within] * kLog2e;
    const auto pass = [&](float* __restrict__ values, int64_t segment, float carried) {
        const int64_t index = batch * s.segments + segment;
        const float own = values[index * size + within];
        const float span = s.spans[(index * s.groups + group) * s.channels + within % s.channels];
        values[index * size + within] = carried;
        return fmaf(exp2f(span * rate), carried, own);
    };

    float h = s.first ? s.first[at] : 0.f;
    CKPD_ROLLED for (int segment = 0; segment < s.segments; ++segment) h = pass(s.starts, segment, h);
    if (!s.backward) {
        if (s.state) s.state[at] = h;
        return;
    }
    float g = s.state ? s.state[at] : 0.f;
    CKPD_ROLLED for (int segment = s.segments - 1; segment >= 0; --segment) g = pass(s.ends, segment, g);
    if (s.dfirst) s.dfirst[at] = g;
}

}  // namespace
