// The forward scan of a sequence with up to 16 states.
#pragma once

#include "scan_lane.cuh"

namespace {

template <typename T, bool kPacked>
CKPD_DEVICE void lane_forward(const ckpd_scan& s) {
    auto& shared = *static_cast<LaneOperands*>(shared_memory());
    const Lane<T, kPacked> lane(s);
    const int begin = lane.segment.begin;
    float h[kLaneStates];
    lane.read_state(s.first, h);

    const auto u_row = lane.row(s.u), delta_row = lane.row(s.delta), z_row = lane.row(s.z);
    const auto y_row = lane.row(s.y), out_row = lane.row(s.out);
    typename Lane<T, kPacked>::Chunk u, delta, z;
    Quad B{}, C{};
    const auto load = [&](int first) {
        u_row.read(first, lane.end - first, u), delta_row.read(first, lane.end - first, delta);
        lane.fetch(s.B, first, B), lane.fetch(s.C, first, C);
    };
    load(begin);
    CKPD_ROLLED for (int first = begin; first < lane.segment.end; first += kLaneSteps) {
        float step[kLaneSteps], drive[kLaneSteps], y[kLaneSteps];
        lane.steps(delta, first, step);
        lane.each_step([&](int t) { drive[t] = step[t] * u[t], y[t] = lane.skip * u[t]; });
        lane.stage(shared.B, B), lane.stage(shared.C, C);
        const int count = lane.end - first;
        if (s.z.data) z_row.read(first, count, z);
        load(first + kLaneSteps);
        __syncthreads();

        lane.each_step([&](int t) {
            lane.each_state([&](int n) {
                h[n] = fmaf(exp2f(step[t] * lane.rate[n]), h[n], drive[t] * shared.B[t][n / 4].at[n % 4]);
                y[t] = fmaf(h[n], shared.C[t][n / 4].at[n % 4], y[t]);
            });
        });
        __syncthreads();

        if (s.z.data) {
            y_row.write(first, count, y);
            lane.each_step([&](int t) { y[t] *= z[t] * sigmoid(z[t]); });
        }
        out_row.write(first, count, y);
    }
    lane.write_state(s.state, h);
}

}  // namespace
