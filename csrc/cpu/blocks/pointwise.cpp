// Activations and their derivatives to 3e-7, the RMS norm, and dropout's mask: one pass over memory each.
#include <math.h>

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

struct Point {
    Vec value, slope;
};

template <int kKind>
inline Point activate(Vec x) {
    if constexpr (kKind == CKPD_GELU) {
        const Vec size = capped_magnitude(x), tail = normal_tail(size);
        const Vec left = tail - size * exp2_in_range(size * size * (-0.5f * kLog2e) - 1.32574806f);  // log2 sqrt(2 pi)
        return {at_least(0.f, x) - size * tail, x > 0.f ? 1.f - left : left};
    } else {
        // The others are x sigmoid(a x + b x^3). The cap keeps the cube finite where the sigmoid is 0 or 1.
        constexpr float a = kKind == CKPD_SILU ? 1.f : kKind == CKPD_QUICK_GELU ? 1.702f : 1.59576912f;
        constexpr float b = kKind == CKPD_GELU_TANH ? 0.044715f * a : 0.f;
        const Vec square = b ? at_most(1e4f, x * x) : Vec{};
        const Vec e = exp_minus_abs(x * (a + b * square)), inverse = 1.f / (1.f + e);
        const Vec gate = x > 0.f ? inverse : e * inverse;
        return {x * gate, gate + x * (e * inverse * inverse) * (a + 3 * b * square)};
    }
}

// Four vectors at a time, since each one's arithmetic is a single long chain. The last values take the same steps.
template <int kKind, bool kBackward>
void apply(const ckpd_activation& call, int64_t first, int64_t end) {
    const ckpd_activation c = call;  // a copy, which no store can change
    const auto step = [&](auto left) {
        Point y[4];
#pragma GCC unroll 4
        for (int i = 0; i < 4; ++i) y[i] = activate<kKind>(load(c.x + first + i * kLanes, left - i * kLanes));
#pragma GCC unroll 4
        for (int i = 0; i < 4; ++i) {
            const int64_t at = first + i * kLanes, count = left - i * kLanes;
            const Vec out = kBackward ? y[i].slope * load(c.dout + at, count) : y[i].value;
            store(c.out + at, c.other ? out * load(c.other + at, count) : out, count);
            if (kBackward && c.other) store(c.dother + at, y[i].value * load(c.dout + at, count), count);
        }
    };
    for (; first + 4 * kLanes <= end; first += 4 * kLanes) step(std::integral_constant<int64_t, 4 * kLanes>{});
    if (first < end) step(end - first);
}

template <int kKind>
void apply(const ckpd_activation& c, int64_t first, int64_t end) {
    if (c.dout) apply<kKind, true>(c, first, end);
    else apply<kKind, false>(c, first, end);
}

// The finaliser of MurmurHash3.
template <typename Words>
inline Words mixed(Words v) {
    v = (v ^ v >> 16) * 0x85ebca6bu;
    v = (v ^ v >> 13) * 0xc2b2ae35u;
    return v ^ v >> 16;
}

}  // namespace

void CKPD_ISA::activation(const ckpd_activation& c, int64_t first, int64_t end) {
    [[maybe_unused]] const FlushSubnormals flush;
    if (c.kind == CKPD_GELU) apply<CKPD_GELU>(c, first, end);
    if (c.kind == CKPD_GELU_TANH) apply<CKPD_GELU_TANH>(c, first, end);
    if (c.kind == CKPD_QUICK_GELU) apply<CKPD_QUICK_GELU>(c, first, end);
    if (c.kind == CKPD_SILU) apply<CKPD_SILU>(c, first, end);
}

void CKPD_ISA::norm(const ckpd_norm& call, int64_t first, int64_t end) {
    const ckpd_norm c = call;
    const int64_t n = c.columns;
    for (int64_t at = first * n; at < end * n; at += n) {
        const auto x = [&](int64_t k) { return load(c.x + at + k, n - k); };
        const auto weighted = [&](int64_t k) { return load((c.dout ? c.dout : c.x) + at + k, n - k) * load(c.weight + k, n - k); };
        Vec squares{}, products{};
        for (int64_t k = 0; k < n; k += kLanes) {
            squares += x(k) * x(k);
            if (c.dout) products += x(k) * weighted(k);
        }
        const float scale = 1.f / sqrtf(across_lanes(squares, kSum)[0] / n + float(c.epsilon));
        const float along = across_lanes(products, kSum)[0] * scale * scale / n;
        for (int64_t k = 0; k < n; k += kLanes) store(c.out + at + k, scale * (c.dout ? weighted(k) - along * x(k) : weighted(k)), n - k);
    }
}

// Each range has keys of its own, so that no two are shifted copies of one sequence.
void CKPD_ISA::mask(const ckpd_mask& c, int64_t first, int64_t end) {
    const uint32_t range = mixed(uint32_t(first / kPointwiseTask + 1)), count = end - first;
    const uint32_t start = mixed(uint32_t(c.seed) ^ range), stride = mixed(uint32_t(c.seed >> 32) + range) | 1;
    const int32_t limit = int32_t(c.share * (1 << 30));
    uint8_t* out = c.out + first;
    for (uint32_t i = 0; i < count; ++i) out[i] = int32_t(mixed(start + i * stride) >> 2) < limit;
}
