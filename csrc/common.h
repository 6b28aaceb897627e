// Arithmetic that the CPU and CUDA kernels share.
#pragma once

#include "ckpd.h"

#ifdef __CUDACC__
#define CKPD_INLINE __device__ __forceinline__
#else
#define CKPD_INLINE inline
#endif

// Internal linkage: the linker must not swap one instruction set's copy of a function for another's.
namespace {

constexpr float kLog2e = 1.44269504088896341f;
constexpr float kLn2 = 0.693147180559945309f;

CKPD_INLINE int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
CKPD_INLINE int64_t lesser(int64_t a, int64_t b) { return a < b ? a : b; }

// The derivative of x sigmoid(x).
template <typename Real>
CKPD_INLINE Real silu_slope(Real x, Real sigmoid) {
    return sigmoid * (1.f + x * (1.f - sigmoid));
}

// The token that `group` visits at `step`. A grid's orders: rows, columns, rows reversed, columns reversed.
CKPD_INLINE int token_at(const ckpd_scan& s, int group, int step) {
    if (!s.height) return step;
    const unsigned length = s.length, height = s.height;
    const unsigned at = group & 2 ? length - 1 - step : step;
    return group & 1 ? at % height * (length / height) + at / height : at;
}

// A grid's four groups add into one output, so one worker takes them in turn. Other groups are independent.
CKPD_INLINE int groups_per_task(const ckpd_scan& s) { return s.height ? s.groups : 1; }
CKPD_INLINE int64_t independent_groups(const ckpd_scan& s) { return s.height ? 1 : s.groups; }

CKPD_INLINE int64_t offset(const ckpd_view& v, int64_t batch, int64_t token, int64_t group, int64_t channel) {
    return batch * v.batch + token * v.token + group * v.group + channel * v.channel;
}

// Where a token's states start in B and C; in dB and dC, `batch` counts on through the partial sums.
CKPD_INLINE int64_t state_row(const ckpd_scan& s, int64_t batch, int64_t token, int64_t group) {
    return ((batch * s.length + token) * s.groups + group) * s.padded_states;
}

// Where a state's channels start in A (`slice` = 0), in dA (a partial sum) and in the last state (a batch index).
CKPD_INLINE int64_t channel_row(const ckpd_scan& s, int64_t slice, int64_t group, int64_t state) {
    return ((slice * s.groups + group) * s.padded_states + state) * s.channels;
}

// With packed sequences: whether the convolution at `token` counts the input `back` steps earlier.
CKPD_INLINE bool sees(const ckpd_conv& c, int64_t batch, int64_t token, int back) {
    if (token < back || token >= c.length) return false;
    const int32_t* own = c.sequences + batch * c.length + token;
    return *own >= 0 && own[-back] == *own;
}

}  // namespace
