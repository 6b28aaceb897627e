// AVX-512, VNNI and AMX in plain C++, so that their kernels can be tested on any processor with AVX2.
// It is included before each source file. EMULATE_* name the instruction sets of that build.
#pragma once

#include <cpuid.h>
#include <immintrin.h>
#include <math.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include <algorithm>
#include <utility>

#ifdef EMULATE_AVX512
#define __AVX512F__ 1
#define asm(...)  // no register holds these vectors
#endif
#ifdef EMULATE_AVX_VNNI
#define __AVXVNNI__ 1
#endif
#ifdef EMULATE_AVX512_VNNI
#define __AVX512VNNI__ 1
#endif
#ifdef EMULATE_AMX
#define __AMX_INT8__ 1
#endif

namespace emulated {

static inline int32_t dot(const void* unsigned_bytes, const void* signed_bytes) {
    int32_t sum = 0;
    for (int i = 0; i < 4; ++i) sum += ((const uint8_t*)unsigned_bytes)[i] * ((const int8_t*)signed_bytes)[i];
    return sum;
}

template <typename Vector>
static Vector dpbusd(Vector sums, Vector x, Vector w) {
    int32_t lanes[sizeof sums / 4];
    memcpy(lanes, &sums, sizeof sums);
    for (size_t i = 0; i < sizeof sums / 4; ++i) lanes[i] += dot((char*)&x + 4 * i, (char*)&w + 4 * i);
    memcpy(&sums, lanes, sizeof sums);
    return sums;
}

template <typename Function>
static __m512 by_lane(Function function) {
    __m512 result;
    for (int i = 0; i < 16; ++i) result[i] = function(i);
    return result;
}

static thread_local int32_t tiles[8][16][16];
static thread_local bool configured;

static inline void configure(const void* shape) {
    const uint8_t* bytes = (const uint8_t*)shape;
    configured = bytes[0] == 1;
    for (int t = 0; t < 8; ++t) configured &= bytes[16 + 2 * t] == 64 && bytes[48 + t] == 16;
}

static inline void tile_product(int sums, int x, int w) {
    if (!configured) abort();
    for (int m = 0; m < 16; ++m) {
        for (int n = 0; n < 16; ++n) {
            for (int k = 0; k < 16; ++k) tiles[sums][m][n] += dot(&tiles[x][m][k], &tiles[w][k][n]);
        }
    }
}

}  // namespace emulated

#undef _mm512_reduce_ps
#undef _mm512_maskz_scalef_ps
#undef _tile_loadd
#undef _tile_stored
#undef _tile_dpbusd
#define _mm256_dpbusd_avx_epi32 emulated::dpbusd
#define _mm512_dpbusd_epi32 emulated::dpbusd
#define _mm512_set1_epi32(x) __m512i(__v16si{} + (x))
#define _mm512_maskz_cvtepu8_epi32(_, bytes) __builtin_convertvector(__v16qu(bytes), __v16si)
#define _mm512_reduce_ps(x, _) emulated::by_lane([&](int i) { return isinf((x)[i]) ? 0.f : (x)[i] - rintf((x)[i]); })
#define _mm512_maskz_scalef_ps(_, x, n) emulated::by_lane([&](int i) { return (x)[i] * exp2f((n)[i]); })
#define _tile_loadconfig emulated::configure
#define _tile_release() (emulated::configured = false)
#define _tile_dpbusd emulated::tile_product
#define _tile_loadd(t, from, stride) \
    for (int row = 0; row < 16; ++row) memcpy(emulated::tiles[t][row], (const char*)(from) + row * (stride), 64)
#define _tile_stored(t, to, stride) \
    for (int row = 0; row < 16; ++row) memcpy((char*)(to) + row * (stride), emulated::tiles[t][row], 64)

#define __get_cpuid_count(leaf, part, a, b, c, d) (*(a) = *(b) = *(c) = *(d) = ~0u)
#define syscall(...) 0
