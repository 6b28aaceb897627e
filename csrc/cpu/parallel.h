// Runs a call's tasks on PyTorch's OpenMP threads, or else on our own, with the kernel of its instruction set.
#pragma once

#include <stdint.h>

#ifdef _OPENMP
#include <omp.h>
#else
#include "pool.h"
#endif

#ifdef CKPD_X86
#define CKPD_KERNEL(isa, name) ((isa) == CKPD_AVX512 ? avx512::name : (isa) == CKPD_AVX2 ? avx2::name : portable::name)
#else
#define CKPD_KERNEL(isa, name) portable::name
#endif

namespace {

// Calls body(task, thread) for every task, with thread < threads.
template <typename Body>
void parallel_for(int64_t tasks, int64_t threads, Body body) {
#ifndef _OPENMP
    if (threads > 1 && tasks > 1 && Pool::run(tasks, threads, body)) return;
#else
    // One thread stays out of the OpenMP runtime, which can hang in a forked child.
    if (threads > 1) {
#pragma omp parallel for num_threads(threads) schedule(dynamic)
        for (int64_t task = 0; task < tasks; ++task) body(task, omp_get_thread_num());
        return;
    }
#endif
    for (int64_t task = 0; task < tasks; ++task) body(task, 0);
}

}  // namespace
