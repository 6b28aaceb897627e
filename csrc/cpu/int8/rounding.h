// Rounds a row to 8 bits, on a scale under which no integer sum can overflow.
//
// AVX2 multiplies bytes at four times its float32 rate if it may add the products in 16 bits. Each 16-bit lane sums a
// group: the 16 inputs of a block of 32 whose index modulo 4 is 0 or 1, or else 2 or 3. By Cauchy-Schwarz, that sum is
// at most the group's norm in the input times its norm in the weight, and the scales keep these to 240 and 136.
// Partial sums may wrap around, since only the total has to fit. vpmaddubsw saturates instead, but it adds just two
// products, and neighbouring weights are kept to a sum of 128.
#pragma once

#include <immintrin.h>
#include <math.h>
#include <string.h>

#include "layout.h"

namespace {

// Rounding adds up to 2 to a group's norm and 1 to a pair's sum. ckpd_fast/ops/int8/reference.py has the same limits.
constexpr float kPeak = 127.f, kInputNorm = 238.f, kWeightNorm = 134.f, kSmallestPeak = 1e-30f;
static_assert((kInputNorm + 2.1f) * (kWeightNorm + 2.1f) < 32767.f);

inline __m256i magnitude(__m256 v) { return _mm256_and_si256(_mm256_castps_si256(v), _mm256_set1_epi32(0x7fffffff)); }

// Magnitudes are compared as integers, under which NaN is the largest.
inline float largest(__m256i v) {
    v = _mm256_max_epi32(v, _mm256_permute2x128_si256(v, v, 1));
    v = _mm256_max_epi32(v, _mm256_shuffle_epi32(v, 0x4e));
    return _mm256_cvtss_f32(_mm256_castsi256_ps(_mm256_max_epi32(v, _mm256_shuffle_epi32(v, 0xb1))));
}

inline float total(__m256 v) {
    v += _mm256_permute2f128_ps(v, v, 1);
    v += _mm256_permute_ps(v, 0x4e);
    return v[0] + v[1];
}

// Writes x gain to `values`, padded with zeros, less its part along the basis. Returns its largest magnitude.
// A fixed mean would drown an input that is much fainter than usual, so each row gives up as much of it as it has.
inline float centre(const ckpd_int8& c, const float* x, float* values, int64_t padded, float* coordinates) {
    const float* gain = c.gain;
    const int64_t inputs = c.inputs, whole = inputs / 16 * 16;
    const auto scaled = [&](int64_t k) { return _mm256_loadu_ps(x + k) * _mm256_loadu_ps(gain + k); };
    __m256i peak{};
    if (!c.basis) {
        for (int64_t k = 0; k < whole; k += 8) {
            const __m256 v = scaled(k);
            _mm256_store_ps(values + k, v);
            peak = _mm256_max_epi32(peak, magnitude(v));
        }
        for (int64_t k = whole; k < inputs; ++k) values[k] = x[k] * gain[k];
    } else {
        const float *u = c.basis, *w = u + inputs;
        __m256 sums[2][2] = {};
        for (int64_t k = 0; k < whole; k += 16) {
            for (int i = 0; i < 2; ++i) {
                const __m256 v = scaled(k + 8 * i);
                _mm256_store_ps(values + k + 8 * i, v);
                sums[0][i] += v * _mm256_loadu_ps(u + k + 8 * i);
                sums[1][i] += v * _mm256_loadu_ps(w + k + 8 * i);
            }
        }
        float along_u = total(sums[0][0] + sums[0][1]), along_w = total(sums[1][0] + sums[1][1]);
        for (int64_t k = whole; k < inputs; ++k) along_u += x[k] * gain[k] * u[k], along_w += x[k] * gain[k] * w[k];
        for (int64_t k = 0; k < whole; k += 8) {
            const __m256 v = _mm256_load_ps(values + k) - along_u * _mm256_loadu_ps(u + k) - along_w * _mm256_loadu_ps(w + k);
            _mm256_store_ps(values + k, v);
            peak = _mm256_max_epi32(peak, magnitude(v));
        }
        for (int64_t k = whole; k < inputs; ++k) values[k] = x[k] * gain[k] - along_u * u[k] - along_w * w[k];
        coordinates[0] = along_u, coordinates[1] = along_w;
    }
    for (int64_t k = inputs; k < padded; ++k) values[k] = 0.f;
    for (int64_t k = whole; k < inputs; k += 8) peak = _mm256_max_epi32(peak, magnitude(_mm256_load_ps(values + k)));
    return largest(peak);
}

// Writes each value's integer plus 128 to `bytes`, and returns the scale: NaN if the row is not finite.
// `bytes` may be `values` itself.
template <bool kWeights>
inline float round_row(const ckpd_int8& c, const float* x, float* values, uint8_t* bytes, int64_t padded, float* coordinates) {
    float peak = centre(c, x, values, padded, coordinates);
    if (!(peak < INFINITY)) {
        memset(bytes, 128, padded);
        return NAN;
    }
    peak = peak < kSmallestPeak ? kSmallestPeak : peak;
    // Relative to the peak, no square overflows.
    const float unit = kPeak / peak;
    __m256i squares{}, pairs{};
    for (int64_t k = 0; k < padded; k += kBlock) {
        __m256 sum{};
        for (int i = 0; i < kBlock; i += 8) {
            const __m256 v = _mm256_load_ps(values + k + i) * unit;
            sum = _mm256_fmadd_ps(v, v, sum);
            if (kWeights) pairs = _mm256_max_epi32(pairs, magnitude(v + _mm256_permute_ps(v, 0xb1)));
        }
        sum += _mm256_permute_ps(sum, 0xb1);
        squares = _mm256_max_epi32(squares, _mm256_castps_si256(sum + _mm256_permute2f128_ps(sum, sum, 1)));
    }
    const float by_norm = sqrtf(largest(squares)) / (kWeights ? kWeightNorm : kInputNorm);
    const float by_pair = largest(pairs) / kPeak, excess = by_norm > by_pair ? by_norm : by_pair;
    const float inverse = excess > 1.f ? unit / excess : unit;

    for (int64_t k = 0; k < padded; k += kBlock) {
        __m256i q[4];
        for (int i = 0; i < 4; ++i) q[i] = _mm256_cvtps_epi32(_mm256_load_ps(values + k + 8 * i) * inverse);
        const __m256i mixed = _mm256_packs_epi16(_mm256_packs_epi32(q[0], q[1]), _mm256_packs_epi32(q[2], q[3]));
        const __m256i ordered = _mm256_permutevar8x32_epi32(mixed, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7));
        _mm256_store_si256(reinterpret_cast<__m256i*>(bytes + k), _mm256_xor_si256(ordered, _mm256_set1_epi8(-128)));
    }
    return 1.f / inverse;
}

}  // namespace
