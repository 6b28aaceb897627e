// The C interface of attention and GELU in float32, under the rules of ckpd.h. They are what a transformer block spends
// its time on once its linear layers run in int8. ckpd_fast/ops/blocks/native.py mirrors the structs.
#pragma once

#include "../../common.h"

// out = softmax(scale q k^T) v for each image and head, or with `dout` its gradients. In these views a group is a
// head, and a head's channels are contiguous and a multiple of 16.
typedef struct {
    ckpd_place place;
    int64_t batch, heads, tokens, channels;
    double scale;
    ckpd_view q, k, v, out, dout, dq, dk, dv;

    int64_t workspace_floats;  // filled in by ckpd_attention_plan
    float* workspace;
} ckpd_attention;

// out = x Phi(x), or with `dout`, that times the derivative. All are dense.
typedef struct {
    ckpd_place place;
    int64_t count;
    const float *x, *dout;
    float* out;
} ckpd_gelu;

extern "C" {
CKPD_API const char* ckpd_attention_plan(ckpd_attention* call);
CKPD_API const char* ckpd_attention_run(const ckpd_attention* call);
CKPD_API const char* ckpd_gelu_run(const ckpd_gelu* call);
}

constexpr int kAttentionRows = 6;  // of a tile

namespace {

// A row length of an odd number of cache lines, so that a column's values fall into all cache sets.
inline int64_t odd_lines(int64_t floats) { return (ceil_div(floats, 16) | 1) * 16; }

// One thread's workspace, in floats: five operands; then one tile's scores, or all the weights and their gradients.
struct AttentionLayout {
    const int64_t rows, score_row, operand, weights, floats;

    explicit AttentionLayout(const ckpd_attention& c)
        : rows(c.tokens + kAttentionRows), score_row(odd_lines(c.tokens)), operand((score_row + 16) * (c.channels + 16)),
          weights(5 * operand), floats(weights + (c.dout.data ? 2 * rows : kAttentionRows) * score_row) {}
};

}  // namespace

#define CKPD_DECLARE_BLOCKS(isa)                                               \
    namespace isa {                                                            \
    void attention(const ckpd_attention& call, int64_t task, float* workspace); \
    void gelu(const ckpd_gelu& call, int64_t first, int64_t end);              \
    }

CKPD_DECLARE_BLOCKS(portable)
CKPD_DECLARE_BLOCKS(avx2)
CKPD_DECLARE_BLOCKS(avx512)
