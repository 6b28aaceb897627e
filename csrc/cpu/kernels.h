// What each instruction set's build of the kernels gives to the dispatcher.
#pragma once

#include "../common.h"

// A chunk of 16 steps by 64 channels keeps the backward pass's operands within a 48 KB L1 cache.
constexpr int kChunkSteps = 16;
constexpr int kTileChannels = 64;
constexpr int kStateBlock = 4;

// Each runs one task: a channel tile of one sequence, but for scan_backward, a (batch part, channel part) pair.
#define CKPD_DECLARE_KERNELS(isa)                                              \
    namespace isa {                                                            \
    void scan_forward(const ckpd_scan& scan, int64_t task, float* workspace);  \
    void scan_backward(const ckpd_scan& scan, int64_t task, float* workspace); \
    void conv_forward(const ckpd_conv& conv, int64_t task);                    \
    void conv_backward(const ckpd_conv& conv, int64_t task);                   \
    }

CKPD_DECLARE_KERNELS(portable)
CKPD_DECLARE_KERNELS(avx2)
CKPD_DECLARE_KERNELS(avx512)
