// Small helpers for every CUDA kernel. ckpd_fast/ops/cuda wraps each kernel's body in a __global__ function, compiles
// it with NVRTC and launches it. The sources use no CUB or shuffles, so that the tests can also build them for the host.
#pragma once

#include "half.cuh"

#define CKPD_DEVICE __device__ __forceinline__
#define CKPD_UNROLL _Pragma("unroll")
#define CKPD_ROLLED _Pragma("unroll 1")

// The block's dynamic shared memory. The host build supplies its own.
#ifdef __CUDACC__
CKPD_DEVICE void* shared_memory() {
    extern __shared__ float4 aligned_bytes[];
    return aligned_bytes;
}
#endif

namespace {

// With --ftz=true, exp2f is one instruction. Where it overflows, the quotient is 0.
CKPD_DEVICE float sigmoid(float x) { return __fdividef(1.f, 1.f + exp2f(x * -kLog2e)); }

// log(1 + e) / e is a polynomial on [0, 1], to a relative 3e-7. It spares the unit that the decays keep busy.
CKPD_DEVICE float softplus(float x) {
    const float e = exp2f(fabsf(x) * -kLog2e);
    const float tail = 0.178472049f + e * (-0.109022858f + e * (0.0449866008f + e * -0.00877894297f));
    return fmaf(e, 1.f + e * (-0.499981803f + e * (0.332840637f + e * (-0.245368651f + e * tail))), fmaxf(x, 0.f));
}

// The steps of one sequence that a block scans. `index` counts the segments of all sequences.
struct Segment {
    int64_t index, batch;
    int begin, end;

    static CKPD_DEVICE Segment at(const ckpd_scan& s, unsigned index) {
        const unsigned segments = s.segments;
        const int begin = index % segments * s.segment_length;
        return {index, index / segments, begin, int(lesser(begin + s.segment_length, s.length))};
    }
};

}  // namespace
