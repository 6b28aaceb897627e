// Half-precision storage. CUDA's own headers are not always installed beside NVRTC.
#pragma once

#include "../common.h"

namespace {

#ifdef __CUDACC__
struct Half {
    uint16_t bits;

    Half() = default;
    __device__ explicit Half(float value) { asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value)); }

    __device__ explicit operator float() const {
        float value;
        asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
        return value;
    }
};
#else
using Half = _Float16;
#endif

struct Bfloat16 {
    uint16_t bits;

    Bfloat16() = default;

    __device__ explicit Bfloat16(float value) {
#if __CUDA_ARCH__ >= 800
        uint32_t pair;
        asm("cvt.rn.bf16x2.f32 %0, %1, %1;" : "=r"(pair) : "f"(value));
        bits = pair;
#else
        const uint32_t wide = __float_as_uint(value);
        bits = value != value ? 0x7fff : (wide + 0x7fff + (wide >> 16 & 1)) >> 16;  // to nearest, ties to even
#endif
    }

    __device__ explicit operator float() const { return __uint_as_float(uint32_t(bits) << 16); }
};

// Two values in one word, the first in its low half.
template <typename T>
__device__ __forceinline__ uint32_t pack(float low, float high) {
    const T values[2] = {T(low), T(high)};
    uint32_t word;
    memcpy(&word, values, sizeof word);
    return word;
}

#if __CUDA_ARCH__ >= 800
template <>
__device__ __forceinline__ uint32_t pack<Half>(float low, float high) {
    uint32_t word;
    asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(word) : "f"(low), "f"(high));
    return word;
}

template <>
__device__ __forceinline__ uint32_t pack<Bfloat16>(float low, float high) {
    uint32_t word;
    asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(word) : "f"(low), "f"(high));
    return word;
}
#endif

template <typename T>
__device__ __forceinline__ float unpack(uint32_t word, bool high) {
    T values[2];
    memcpy(values, &word, sizeof word);
    return float(values[high]);
}

template <>
__device__ __forceinline__ float unpack<Bfloat16>(uint32_t word, bool high) {
    return __uint_as_float(high ? word & 0xffff0000u : word << 16);
}

}  // namespace
