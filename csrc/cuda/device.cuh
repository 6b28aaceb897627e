// Small helpers for every CUDA kernel. The sources use no inline PTX, CUB or <<< >>>, so that the tests can also
// build them for the host.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include "../common.h"

#define CKPD_DEVICE __device__ __forceinline__
#define CKPD_UNROLL _Pragma("unroll")
#define CKPD_ROLLED _Pragma("unroll 1")

// Returns from a ckpd.h function with the message of a failed CUDA call.
#define CKPD_TRY(call)                                                                             \
    do {                                                                                           \
        if (const cudaError_t code = (call); code != cudaSuccess) return cudaGetErrorString(code); \
    } while (false)

// The block's dynamic shared memory. The host build supplies its own.
#ifdef __CUDACC__
CKPD_DEVICE void* shared_memory() {
    extern __shared__ float4 aligned_bytes[];
    return aligned_bytes;
}
#endif

namespace {

constexpr int64_t kMaxBlocks = 0x7fffffff;

// With -ftz=true, exp2f is one instruction.
CKPD_DEVICE float exp_minus_abs(float x) { return exp2f(fabsf(x) * -kLog2e); }

CKPD_DEVICE float sigmoid(float x) {
    const float e = exp_minus_abs(x);
    return __fdividef(x > 0.f ? 1.f : e, 1.f + e);
}

CKPD_DEVICE float softplus(float x) {
    const float e = exp_minus_abs(x);
    return fmaxf(x, 0.f) + log1p_series(__fdividef(e, 2.f + e));
}

// Calls body with a value of the element type that `dtype` stands for.
template <typename Body>
const char* with_dtype(int64_t dtype, Body body) {
    switch (dtype) {
        case CKPD_FLOAT32: return body(float{});
        case CKPD_FLOAT16: return body(__half{});
        case CKPD_BFLOAT16: return body(__nv_bfloat16{});
        default: return "unknown dtype";
    }
}

template <typename Call>
const char* launch(void (*kernel)(Call), Call call, int64_t blocks, int threads, size_t shared_bytes) {
    if (blocks > kMaxBlocks) return "too many blocks for one launch";
    void* arguments[] = {&call};
    const auto stream = static_cast<cudaStream_t>(call.place.stream);
    CKPD_TRY(cudaSetDevice(call.place.device));
    CKPD_TRY(cudaLaunchKernel(kernel, dim3(blocks), dim3(threads), arguments, shared_bytes, stream));
    return nullptr;
}

}  // namespace
