/* The C interface of libckpd_cpu, and the arguments of the CUDA kernels, for which ckpd_fast/ops/cuda has the same
 * functions. ckpd_fast/ops/bridges/abi.py mirrors these structs.
 *
 * Native code allocates nothing and trusts its arguments: the caller checks shapes and owns every buffer.
 * A function that returns a string returns NULL on success and a static message on failure.
 */
#pragma once

#ifdef __CUDACC_RTC__ /* NVRTC has no system headers */
typedef unsigned short uint16_t;
typedef int int32_t;
typedef unsigned uint32_t;
typedef long long int64_t;
typedef unsigned long long uint64_t;
#else
#include <stdint.h>
#endif

#define CKPD_API __attribute__((visibility("default")))
#define CKPD_ABI_VERSION 6

enum { CKPD_FLOAT32, CKPD_FLOAT16, CKPD_BFLOAT16 };
enum { CKPD_PORTABLE, CKPD_AVX2, CKPD_AVX512 };

/* A (batch, token, group, channel) tensor with strides in elements. `data` is NULL for an absent one. */
typedef struct {
    void* data;
    int64_t batch, token, group, channel;
} ckpd_view;

/* For calls whose tensors each have a dtype of their own. The CPU takes float32 only. */
typedef struct {
    ckpd_view view;
    int64_t dtype;
} ckpd_typed_view;

/* Where a call runs. */
typedef struct {
    int64_t threads, isa; /* CPU */
    int64_t device;       /* CUDA */
    void* stream;
} ckpd_place;

/* One pass of the selective scan:
 *
 *   step = softplus(delta + bias),  h = exp(step A) h + step u B,  y = C . h + D u,  out = y silu(z)
 *
 * With `height` = 0 each group scans its own channels in token order. Otherwise the tokens are a row-major grid of
 * that height, the four groups are its four orders, and they share one u, out, dout and du (group stride 0).
 */
typedef struct {
    ckpd_place place;
    int64_t batch, length, groups, channels, states, height;
    int64_t dtype; /* of the views; the CPU takes float32 only */
    int64_t softplus, backward, deterministic;

    /* Filled in by ckpd_scan_plan. */
    int64_t padded_states;              /* N below; the extra states are zeros */
    int64_t batch_parts, channel_parts; /* P and Q below: partial sums, for the caller to add up */
    int64_t workspace_floats;
    int64_t accumulate; /* if set, the output views are float32 and start at zero */
    int64_t segments, segment_length; /* CUDA: how each sequence is cut, to be scanned side by side */

    ckpd_view u, delta, z;
    ckpd_view y; /* only with z: written by the forward pass and read by the backward pass */
    ckpd_view out, dout, du, ddelta, dz;

    /* Dense float32, aligned to 64 bytes. Gradients start at zero. */
    const float* A;        /* (groups, N, channels) */
    const float *B, *C;    /* (batch, length, groups, N) */
    const float *D, *bias; /* (groups, channels) */
    float* state;          /* (batch, groups, N, channels) or NULL: the last state; backward, its gradient */
    const float* first;    /* as `state`, or NULL for zeros: the state before the first step */
    float* dfirst;         /* its gradient, or NULL */
    float* dA;             /* (P, groups, N, channels) */
    float *dB, *dC;        /* (Q, batch, length, groups, N) */
    float *dD, *dbias;     /* (P, groups, channels) */
    float* workspace;

    /* CUDA, with more than one segment: parts of the workspace. */
    float *starts, *ends; /* (batch, segments, groups, N, channels): each one's first state, and its last one's gradient */
    float* spans;         /* (batch, segments, groups, channels): the sum of its steps */
} ckpd_scan;

#define CKPD_CONV_WIDTH 4

/* One pass of the causal depthwise convolution: out[t] = silu(bias + sum over k of weight[k] x[t - 3 + k]). */
typedef struct {
    ckpd_place place;
    int64_t batch, length, channels;
    int64_t dtype; /* of the views; the CPU takes float32 only */
    int64_t silu, backward;

    int64_t parts; /* filled in by ckpd_conv_plan: partial sums, for the caller to add up */

    ckpd_view x, out, dout, dx; /* with one group */
    const float* taps;          /* (5, channels): the weights, oldest first, then the bias */
    float* dtaps;               /* (parts, 5, channels) */
    const int32_t* sequences;   /* (batch, length) or NULL: a token sees its own sequence alone; below 0, padding */
} ckpd_conv;

/* One decoding step of the scan, in place:  state = exp(step A) state + step x B,  out = (C . state + D x) silu(z).
 * The views' token axis counts the states, and their group axis the heads; for B and C, the groups of heads. */
typedef struct {
    ckpd_place place;
    int64_t batch, heads, channels, states, heads_per_group, softplus;
    ckpd_typed_view state, x, delta, A, B, C, D, z, bias, out;
} ckpd_scan_step;

/* The convolution of a few tokens after those that `state` keeps, which then moves on in place. */
typedef struct {
    ckpd_place place;
    int64_t batch, channels, length, kept, width, silu;
    ckpd_typed_view state, x, weight, bias, out; /* the weight's token axis counts its taps */
} ckpd_conv_step;

typedef struct {
    void* data;
    int64_t columns, row, column; /* the last two are strides in elements */
} ckpd_matrix;

/* out += sum over rows of scale^2 y^T x, in float32. Only the CPU library has it: on a GPU, Triton does this. */
typedef struct {
    ckpd_place place;
    int64_t rows;
    int64_t dtype;      /* of x and y: float32 or bfloat16 */
    ckpd_matrix y, x;   /* without y.data, y is x and one triangle is computed */
    ckpd_matrix out;
    const float* scale; /* NULL, or one for every rows_per_scale rows */
    int64_t rows_per_scale;

    int64_t paired, square_parts, workspace_floats; /* filled in by ckpd_product_plan */

    float* squares; /* (square_parts), zero at the start: partial sums of scale^2 x^2 */
    float* workspace;
} ckpd_product;

#ifndef __CUDACC_RTC__
#ifdef __cplusplus
extern "C" {
#endif

CKPD_API int ckpd_abi_version(void);
CKPD_API const char* ckpd_check(const ckpd_place* place); /* can this library run there? */
CKPD_API const char* ckpd_scan_plan(ckpd_scan* scan);
CKPD_API const char* ckpd_scan_run(const ckpd_scan* scan);
CKPD_API const char* ckpd_conv_plan(ckpd_conv* conv);
CKPD_API const char* ckpd_conv_run(const ckpd_conv* conv);
CKPD_API const char* ckpd_scan_step_run(const ckpd_scan_step* step);
CKPD_API const char* ckpd_conv_step_run(const ckpd_conv_step* step);
CKPD_API const char* ckpd_product_plan(ckpd_product* product);
CKPD_API const char* ckpd_product_run(const ckpd_product* product);

#ifdef __cplusplus
}
#endif
#endif
