// Float vectors as wide as the instruction set this file is compiled for, and their elementary functions.
#pragma once

#include <string.h>

#include <utility>

#include "../common.h"

#ifdef __SSE__
#include <immintrin.h>
#endif

namespace {

#if defined(__AVX512F__)
constexpr int kLanes = 16;
#elif defined(__AVX2__)
constexpr int kLanes = 8;
#else
constexpr int kLanes = 4;
#endif

using Vec = float __attribute__((vector_size(4 * kLanes)));
using Bits = uint32_t __attribute__((vector_size(4 * kLanes)));

inline Vec splat(float x) { return x - Vec{}; }

// The first `count` lanes, `stride` apart; the rest are zero.
inline Vec load(const float* from, int64_t count = kLanes, int64_t stride = 1) {
    if (count >= kLanes && stride == 1) {
        Vec whole;
        memcpy(&whole, from, sizeof whole);
        return whole;
    }
    Vec v{};
    for (int i = 0; i < kLanes; ++i) v[i] = i < count ? from[i * stride] : 0.f;
    return v;
}

// Of a mask's bytes, as floats.
inline Vec load(const uint8_t* from, int64_t count = kLanes) {
    using Whole = int32_t __attribute__((vector_size(4 * kLanes)));
    Whole v{};
#if defined(__AVX512F__)
    if (count >= kLanes) return __builtin_convertvector(Whole(_mm512_maskz_cvtepu8_epi32(0xffff, _mm_loadu_si128((const __m128i*)from))), Vec);
#elif defined(__AVX2__)
    if (count >= kLanes) return __builtin_convertvector(Whole(_mm256_cvtepu8_epi32(_mm_loadl_epi64((const __m128i*)from))), Vec);
#endif
    for (int i = 0; i < lesser(count, kLanes); ++i) v[i] = from[i];
    return __builtin_convertvector(v, Vec);
}

inline void store(float* to, Vec v, int64_t count = kLanes, int64_t stride = 1) {
    if (count >= kLanes && stride == 1) {
        memcpy(to, &v, sizeof v);
        return;
    }
    for (int i = 0; i < lesser(count, kLanes); ++i) to[i * stride] = v[i];
}

template <int kFirst, int... kLane>
inline Vec alternate(Vec a, Vec b, std::integer_sequence<int, kLane...>) {
#ifdef __clang__
    return __builtin_shufflevector(a, b, (2 * kLane + kFirst)...);
#else
    return __builtin_shuffle(a, b, Bits{(2 * kLane + kFirst)...});
#endif
}

// The even and the odd lanes of `a` followed by `b`.
inline Vec evens(Vec a, Vec b) { return alternate<0>(a, b, std::make_integer_sequence<int, kLanes>{}); }
inline Vec odds(Vec a, Vec b) { return alternate<1>(a, b, std::make_integer_sequence<int, kLanes>{}); }

// Transposes kLanes vectors in place.
inline void transpose(Vec* rows) {
    for (int round = 1; round < kLanes; round *= 2) {
        Vec next[kLanes];
        for (int i = 0; i < kLanes / 2; ++i) {
            next[i] = evens(rows[2 * i], rows[2 * i + 1]);
            next[kLanes / 2 + i] = odds(rows[2 * i], rows[2 * i + 1]);
        }
        for (int i = 0; i < kLanes; ++i) rows[i] = next[i];
    }
}

// Lane i of the result is the sum of the lanes of rows[i].
template <int kRows = kLanes>
inline Vec row_sums(const Vec* rows) {
    if constexpr (kRows == 1) {
        return rows[0];
    } else {
        const Vec a = row_sums<kRows / 2>(rows), b = row_sums<kRows / 2>(rows + kRows / 2);
        return evens(a, b) + odds(a, b);
    }
}

// Combines all lanes in log2(kLanes) steps, and leaves the result in each.
template <int kDistance = kLanes / 2, typename Combine>
inline Vec across_lanes(Vec v, Combine combine) {
    Vec swapped;
#pragma GCC unroll 16
    for (int i = 0; i < kLanes; ++i) swapped[i] = v[i ^ kDistance];
    if constexpr (kDistance == 1) return combine(v, swapped);
    else return across_lanes<kDistance / 2>(combine(v, swapped), combine);
}

[[maybe_unused]] constexpr auto kLarger = [](Vec a, Vec b) { return a > b ? a : b; };
[[maybe_unused]] constexpr auto kSum = [](Vec a, Vec b) { return a + b; };

// 2^f on [-1/2, 1/2] to 2e-7. It is exact at 0, where a decay's error would compound over many steps.
inline Vec exp2_fraction(Vec f) {
    return 1.f + f * (0.69314700f + f * (0.24022242f + f * (0.05550733f + f * (0.00967151f + f * 0.00132647f))));
}

// max(least, x) and min(most, x), each as one instruction that lets NaN in x through.
inline Vec at_least(float least, Vec x) {
#if defined(__AVX2__) && !defined(__AVX512F__)
    return _mm256_max_ps(splat(least), x);
#else
    return x < least ? splat(least) : x;
#endif
}

inline Vec at_most(float most, Vec x) {
#if defined(__AVX2__) && !defined(__AVX512F__)
    return _mm256_min_ps(splat(most), x);
#else
    return x > most ? splat(most) : x;
#endif
}

// 2^x for x in [-127, 128].
inline Vec exp2_in_range(Vec x) {
    constexpr float kRound = 12582912.f + 127.f;  // adding it leaves the biased exponent in the low bits
    const Vec rounded = x + kRound;
    return exp2_fraction(x - (rounded - kRound)) * Vec(Bits(rounded) << 23);
}

inline Vec exp2(Vec x) {
#ifdef __AVX512F__
    const Vec fraction = _mm512_reduce_ps(x, _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC);
    return _mm512_maskz_scalef_ps(0xffff, exp2_fraction(fraction), x - fraction);
#else
    return exp2_in_range(at_most(128.f, at_least(-127.f, x)));
#endif
}

inline Vec exp_minus_abs(Vec x) { return exp2(Vec(Bits(x) & 0x7fffffffu) * -kLog2e); }

inline Vec sigmoid(Vec x) {
    const Vec e = exp_minus_abs(x);
    return (x > 0.f ? splat(1.f) : e) / (1.f + e);
}

inline Vec softplus(Vec x) {
    const Vec e = exp_minus_abs(x);
    // log(1 + e) by the series of 2 atanh(s), to a relative 2e-8.
    const Vec s = e / (2.f + e), q = s * s, tail = 2.f / 7 + q * (2.f / 9 + q * (2.f / 11 + q * (2.f / 13)));
    return (x > 0.f ? x : Vec{}) + s * (2.f + q * (2.f / 3 + q * (2.f / 5 + q * tail)));
}

// Decays underflow all the time, and x86 takes about a hundred cycles for each subnormal result.
class FlushSubnormals {
#ifdef __SSE__
    const unsigned saved_ = _mm_getcsr();

public:
    FlushSubnormals() { _mm_setcsr(saved_ | 0x8040); }
    ~FlushSubnormals() { _mm_setcsr(saved_); }
#endif
};

}  // namespace
