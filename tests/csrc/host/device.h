// As much of CUDA C++ as csrc/cuda uses, on the host. Blocks run one after another, and each thread is a fiber that runs
// alone from one barrier to the next. Odd blocks take their threads in reverse, so a missing barrier shows either way.
#pragma once

#include <math.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <ucontext.h>

#include <functional>
#include <string>
#include <vector>

#define __device__
#define __global__
#define __grid_constant__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __builtin_assume(...)

struct alignas(8) float2 {
    float x, y;
};

struct dim3 {
    unsigned x;
    dim3(unsigned x = 0) : x(x) {}
};

inline dim3 threadIdx, blockIdx, gridDim;

namespace host {
constexpr size_t kStack = 256 << 10;

struct Fiber {
    ucontext_t context;
    bool done;
};

inline ucontext_t scheduler;
inline std::vector<Fiber> fibers;
inline std::vector<char> stacks;
inline std::function<void()> body;
inline void* shared;

inline void enter() {
    body();
    fibers[threadIdx.x].done = true;
}

// False if some threads left while others waited at a barrier.
inline bool run_block(unsigned threads) {
    fibers.assign(threads, {});
    if (stacks.size() < threads * kStack) stacks.resize(threads * kStack);
    for (unsigned i = 0; i < threads; ++i) {
        ucontext_t& context = fibers[i].context;
        getcontext(&context);
        context.uc_stack = {&stacks[i * kStack], 0, kStack};
        context.uc_link = &scheduler;
        makecontext(&context, enter, 0);
        context.uc_stack.ss_size = 0;  // or ASan would clear the stack's red zones at each switch
    }
    for (unsigned done = 0; done < threads;) {
        for (unsigned i = 0; i < threads; ++i) {
            threadIdx.x = blockIdx.x % 2 ? threads - 1 - i : i;
            swapcontext(&scheduler, &fibers[threadIdx.x].context);
            done += fibers[threadIdx.x].done;
        }
        if (done % threads) return false;
    }
    return true;
}
}  // namespace host

inline void* shared_memory() { return host::shared; }
inline void __syncthreads() { swapcontext(&host::fibers[threadIdx.x].context, &host::scheduler); }
inline void atomicAdd(float* to, float value) { *to += value; }
inline float __fdividef(float a, float b) { return a / b; }
inline float __uint_as_float(uint32_t bits) { return __builtin_bit_cast(float, bits); }
inline uint32_t __float_as_uint(float value) { return __builtin_bit_cast(uint32_t, value); }
