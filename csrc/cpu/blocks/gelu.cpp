// GELU and its derivative, to 3e-7.
#include "../simd.h"
#include "blocks.h"

namespace {

// |x|, capped where the normal distribution's tail is 1e-9. NaN passes through.
inline Vec capped_magnitude(Vec x) { return at_most(6.f, Vec(Bits(x) & 0x7fffffffu)); }

// Phi(-x) for x in [0, 6]. Its logarithm is nearly a parabola, so a short polynomial fits it.
inline Vec normal_tail(Vec x) {
    const Vec high = 0.00788685662f + x * (-0.000711147059f + x * 2.65827606e-05f);
    return exp2_in_range(-1.f + x * (-1.15112952f + x * (-0.458997014f + x * (-0.053109103f + x * high))));
}

inline Vec value(Vec x) {
    const Vec size = capped_magnitude(x);
    return at_least(0.f, x) - size * normal_tail(size);
}

inline Vec slope(Vec x) {
    const Vec size = capped_magnitude(x);
    const Vec left = normal_tail(size) - size * exp2_in_range(size * size * (-0.5f * kLog2e) - 1.32574806f);  // log2 sqrt(2 pi)
    return x > 0.f ? 1.f - left : left;
}

// Four vectors at a time, since each one's arithmetic is a single long chain. The last values take the same steps.
template <bool kBackward>
void apply(const ckpd_gelu& c, int64_t first, int64_t end) {
    constexpr int kStep = 4 * kLanes;
    const auto step = [](const float* x, const float* dout, float* out) {
        Vec y[4];
#pragma GCC unroll 4
        for (int i = 0; i < 4; ++i) y[i] = kBackward ? slope(load(x + i * kLanes)) : value(load(x + i * kLanes));
#pragma GCC unroll 4
        for (int i = 0; i < 4; ++i) store(out + i * kLanes, kBackward ? y[i] * load(dout + i * kLanes) : y[i]);
    };
    const float *x = c.x, *dout = kBackward ? c.dout : c.x;
    float* out = c.out;
    for (; first + kStep <= end; first += kStep) step(x + first, dout + first, out + first);
    if (first == end) return;
    float rest[3][kStep] = {};
    memcpy(rest[0], x + first, 4 * (end - first));
    memcpy(rest[1], dout + first, 4 * (end - first));
    step(rest[0], rest[1], rest[2]);
    memcpy(out + first, rest[2], 4 * (end - first));
}

}  // namespace

void CKPD_ISA::gelu(const ckpd_gelu& call, int64_t first, int64_t end) {
    (call.dout ? apply<true> : apply<false>)(call, first, end);
}
