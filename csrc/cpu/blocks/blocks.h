// The C interface of attention, activations, the RMS norm and dropout's mask in float32, under the rules of ckpd.h. They
// are what a transformer block spends its time on once its linear layers run in int8. ckpd_fast/ops/blocks/native.py
// mirrors the structs.
#pragma once

#include "../../common.h"

// out = (softmax(scale q k^T + mask) keep gain) v for each sequence and head, or with `dout` its gradients. In these
// views a group is a head, and a head's channels are contiguous and a multiple of 16. `shared` neighbouring heads read
// one head of k and v, but dk and dv have every head, for the caller to add up.
typedef struct {
    ckpd_place place;
    int64_t batch, heads, queries, channels, keys, shared, causal;
    double scale, gain;
    ckpd_view q, k, v, out, dout, dq, dk, dv;
    ckpd_view mask;       // absent, or with the keys as its channels
    const uint8_t* keep;  // NULL, or dense (batch, heads, queries, keys)

    int64_t workspace_floats;  // filled in by ckpd_attention_plan
    float* workspace;
} ckpd_attention;

enum { CKPD_GELU, CKPD_GELU_TANH, CKPD_QUICK_GELU, CKPD_SILU };

// out = f(x) other, or with `dout`, the gradients of x in `out` and of `other` in `dother`. All are dense.
typedef struct {
    ckpd_place place;
    int64_t count, kind;
    const float *x, *other, *dout;  // `other` may be NULL
    float *out, *dother;
} ckpd_activation;

// out = weight x / sqrt(mean(x^2) + epsilon) for each dense row, or with `dout`, the gradient of x.
typedef struct {
    ckpd_place place;
    int64_t rows, columns;
    double epsilon;
    const float *x, *weight, *dout;
    float* out;
} ckpd_norm;

// Each byte of `out` is 1 with the probability `share` and else 0, as a function of the seed and of its index alone.
typedef struct {
    ckpd_place place;
    int64_t count, seed;
    double share;
    uint8_t* out;
} ckpd_mask;

extern "C" {
CKPD_API const char* ckpd_attention_plan(ckpd_attention* call);
CKPD_API const char* ckpd_attention_run(const ckpd_attention* call);
CKPD_API const char* ckpd_activation_run(const ckpd_activation* call);
CKPD_API const char* ckpd_norm_run(const ckpd_norm* call);
CKPD_API const char* ckpd_mask_run(const ckpd_mask* call);
}

constexpr int kAttentionRows = 6;     // of a tile
constexpr int kAttentionBlock = 72;  // queries whose weights the backward pass holds at once
constexpr int64_t kPointwiseTask = 1 << 15;

namespace {

// A row length of an odd number of cache lines, so that a column's values fall into all cache sets.
inline int64_t odd_lines(int64_t floats) { return (ceil_div(floats, 16) | 1) * 16; }

// One thread's workspace, in floats: operands that are as long as the keys, a block of queries and of their outputs'
// gradients, and the block's weights and their gradients.
struct AttentionLayout {
    const int64_t score_row, operand, block, queries, weights, floats;

    explicit AttentionLayout(const ckpd_attention& c)
        : score_row(odd_lines(c.keys)), operand((score_row + 16) * (c.channels + 16)),
          block((kAttentionBlock + 16) * (c.channels + 16)), queries((c.dout.data ? 5 : 2) * operand),
          weights(queries + 2 * block), floats(weights + (c.dout.data ? 2 * kAttentionBlock : kAttentionRows) * score_row) {}
};

}  // namespace

#define CKPD_DECLARE_BLOCKS(isa)                                                \
    namespace isa {                                                             \
    void attention(const ckpd_attention& call, int64_t task, float* workspace); \
    void activation(const ckpd_activation& call, int64_t first, int64_t end);   \
    void norm(const ckpd_norm& call, int64_t first, int64_t end);               \
    void mask(const ckpd_mask& call, int64_t first, int64_t end);               \
    }

CKPD_DECLARE_BLOCKS(portable)
CKPD_DECLARE_BLOCKS(avx2)
CKPD_DECLARE_BLOCKS(avx512)
