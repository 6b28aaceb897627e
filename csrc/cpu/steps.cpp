// Decoding steps on CPUs. Compiled once for each instruction set, in namespace CKPD_ISA.
#include "kernels.h"
#include "simd.h"

namespace {

// Up to one vector of channels in one head of one sequence.
struct Lanes {
    int64_t batch, head, first, count;

    float* at(const ckpd_typed_view& v, int64_t token, int64_t lane = 0) const {
        return static_cast<float*>(v.view.data) + offset(v.view, batch, token, head, first + lane);
    }
    Vec read(const ckpd_typed_view& v, int64_t token = 0) const {
        return v.view.data ? load(at(v, token), count, v.view.channel) : Vec{};
    }
    void write(const ckpd_typed_view& v, int64_t token, Vec value) const {
        store(at(v, token), value, count, v.view.channel);
    }
};

template <typename Body>
void each_vector(int64_t task, int64_t heads, int64_t channels, Body body) {
    const int64_t tiles = ceil_div(channels, kStepChannels), begin = task % tiles * kStepChannels;
    for (int64_t first = begin; first < lesser(begin + kStepChannels, channels); first += kLanes)
        body(Lanes{task / tiles / heads, task / tiles % heads, first, lesser(kLanes, channels - first)});
}

}  // namespace

// A channel's states are adjacent in memory, so here they lie along the lanes.
void CKPD_ISA::scan_step(const ckpd_scan_step& s, int64_t task) {
    [[maybe_unused]] const FlushSubnormals flush;
    each_vector(task, s.heads, s.channels, [&](const Lanes& lanes) {
        const Lanes group{lanes.batch, lanes.head / s.heads_per_group, 0, 1};
        const Vec x = lanes.read(s.x), logit = lanes.read(s.delta) + lanes.read(s.bias);
        const Vec step = s.softplus ? softplus(logit) : logit, drive = step * x, exponent = step * kLog2e;
        Vec sums[kLanes]{};
        for (int64_t n = 0; n < s.states; n += kLanes) {
            const auto states = [&](const float* from, const ckpd_typed_view& v) {
                return load(from, s.states - n, v.view.token);
            };
            const Vec B = states(group.at(s.B, n), s.B), C = states(group.at(s.C, n), s.C);
            for (int i = 0; i < lanes.count; ++i) {
                float* state = lanes.at(s.state, n, i);
                const Vec decay = exp2(exponent[i] * states(lanes.at(s.A, n, i), s.A));
                const Vec h = decay * states(state, s.state) + drive[i] * B;
                store(state, h, s.states - n, s.state.view.token);
                sums[i] += h * C;
            }
        }
        const Vec y = row_sums(sums) + lanes.read(s.D) * x, z = lanes.read(s.z);
        lanes.write(s.out, 0, s.z.view.data ? y * z * sigmoid(z) : y);
    });
}

void CKPD_ISA::conv_step(const ckpd_conv_step& c, int64_t task) {
    each_vector(task, 1, c.channels, [&](const Lanes& lanes) {
        const auto input = [&](int64_t t) { return t < 0 ? lanes.read(c.state, c.kept + t) : lanes.read(c.x, t); };
        for (int64_t t = 0; t < c.length; ++t) {
            Vec sum = lanes.read(c.bias);
            for (int k = 0; k < c.width; ++k) sum += lanes.read(c.weight, k) * input(t + k + 1 - c.width);
            lanes.write(c.out, t, c.silu ? sum * sigmoid(sum) : sum);
        }
        for (int64_t t = 0; t < c.kept; ++t) lanes.write(c.state, t, input(t + c.length - c.kept));
    });
}
