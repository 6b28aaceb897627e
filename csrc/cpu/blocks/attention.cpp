// Attention over an image's few hundred tokens. One head's operands fit in a core's cache, so each product is a plain
// tiled one, and the backward pass recomputes the weights.
#include <math.h>

#include "../simd.h"
#include "blocks.h"

namespace {

constexpr int kRows = kAttentionRows;

struct Matrix {
    float* data;
    int64_t row, column;

    Matrix from(int64_t first_row) const { return {data + first_row * row, row, column}; }
    Matrix transposed() const { return {data, column, row}; }
};

// Rows past the last token are zero.
Matrix copy(float* to, Matrix x, int64_t tokens, int64_t channels) {
    for (int64_t t = 0; t < tokens + 16; ++t) {
        for (int64_t j = 0; j < channels; j += kLanes) {
            store(to + t * (channels + 16) + j, t < tokens ? load(x.data + t * x.row + j) : Vec{});
        }
    }
    return {to, channels + 16, 1};
}

Matrix transpose_of(float* to, Matrix x, int64_t tokens, int64_t channels, float factor) {
    const int64_t row = odd_lines(tokens);
    for (int64_t t = 0; t < tokens; t += kLanes) {
        for (int64_t j = 0; j < channels; j += kLanes) {
            Vec square[kLanes];
            for (int i = 0; i < kLanes; ++i) square[i] = factor * load(x.data + (t + i) * x.row + j);
            transpose(square);
            for (int i = 0; i < kLanes; ++i) store(to + (j + i) * row + t, square[i]);
        }
    }
    return {to, row, 1};
}

// Rows past the last repeat it.
template <int kVectors>
inline void tile(Matrix out, int64_t rows, Matrix left, const float* right, int64_t right_row, int64_t depth) {
    Vec sums[kRows][kVectors];
    const float* row[kRows];
#pragma GCC unroll 6
    for (int r = 0; r < kRows; ++r) {
        row[r] = left.data + lesser(r, rows - 1) * left.row;
        for (int v = 0; v < kVectors; ++v) sums[r][v] = Vec{};
    }
    int64_t at = 0;
    do {
#pragma GCC unroll 6
        for (int r = 0; r < kRows; ++r) {
            for (int v = 0; v < kVectors; ++v) sums[r][v] += row[r][at] * load(right + v * kLanes);
        }
        at += left.column, right += right_row;
    } while (--depth);
#pragma GCC unroll 6
    for (int r = 0; r < kRows; ++r) {
        for (int v = 0; v < kVectors; ++v) store(out.data + lesser(r, rows - 1) * out.row + v * kLanes, sums[r][v]);
    }
}

// out (rows, width) = left (rows, depth) right (depth, width), for at most kRows rows and whole vectors.
void multiply(Matrix out, int64_t rows, int64_t width, Matrix left, Matrix right, int64_t depth) {
    int64_t j = 0;
    for (; j + 2 * kLanes <= width; j += 2 * kLanes) {
        tile<2>({out.data + j, out.row, 1}, rows, left, right.data + j, right.row, depth);
    }
    if (j < width) tile<1>({out.data + j, out.row, 1}, rows, left, right.data + j, right.row, depth);
}

// Combines all lanes in log2(kLanes) steps, and leaves the result in each.
template <int kDistance = kLanes / 2, typename Combine>
inline Vec across_lanes(Vec v, Combine combine) {
    Vec swapped;
#pragma GCC unroll 16
    for (int i = 0; i < kLanes; ++i) swapped[i] = v[i ^ kDistance];
    if constexpr (kDistance == 1) return combine(v, swapped);
    else return across_lanes<kDistance / 2>(combine(v, swapped), combine);
}

constexpr auto kLarger = [](Vec a, Vec b) { return a > b ? a : b; };
constexpr auto kSum = [](Vec a, Vec b) { return a + b; };

// Of a tile's scores in base 2, in place. The lanes past the last token become zero. The rows go side by side, since
// each one's arithmetic is a single long chain.
void softmax(Matrix scores, int64_t tokens) {
    const int64_t last = (tokens - 1) / kLanes * kLanes;
    Vec peak[kRows], sum[kRows], place;
    for (int i = 0; i < kLanes; ++i) place[i] = last + i;
    for (int r = 0; r < kRows; ++r) {
        float* end = scores.from(r).data + last;
        store(end, peak[r] = place < splat(tokens) ? load(end) : splat(-INFINITY));
    }
    for (int64_t t = 0; t < last; t += kLanes) {
        for (int r = 0; r < kRows; ++r) peak[r] = kLarger(peak[r], load(scores.from(r).data + t));
    }
    for (int r = 0; r < kRows; ++r) peak[r] = across_lanes(peak[r], kLarger), sum[r] = Vec{};
    for (int64_t t = 0; t <= last; t += kLanes) {
#pragma GCC unroll 6
        for (int r = 0; r < kRows; ++r) {
            const Vec weights = exp2_in_range(at_least(-127.f, load(scores.from(r).data + t) - peak[r]));
            store(scores.from(r).data + t, weights);
            sum[r] += weights;
        }
    }
    for (int r = 0; r < kRows; ++r) sum[r] = 1.f / across_lanes(sum[r], kSum);
    for (int64_t t = 0; t <= last; t += kLanes) {
        for (int r = 0; r < kRows; ++r) store(scores.from(r).data + t, load(scores.from(r).data + t) * sum[r]);
    }
}

// From the weights' gradient to the scores', in place.
void softmax_backward(Matrix gradient, Matrix weights, int64_t tokens, float scale) {
    Vec mean[kRows] = {};
    for (int64_t t = 0; t < tokens; t += kLanes) {
        for (int r = 0; r < kRows; ++r) mean[r] += load(weights.from(r).data + t) * load(gradient.from(r).data + t);
    }
    for (int r = 0; r < kRows; ++r) mean[r] = across_lanes(mean[r], kSum);
    for (int64_t t = 0; t < tokens; t += kLanes) {
        for (int r = 0; r < kRows; ++r) {
            float* at = gradient.from(r).data + t;
            store(at, scale * load(weights.from(r).data + t) * (load(at) - mean[r]));
        }
    }
}

}  // namespace

// Every operand is first copied into the workspace, where its rows are close together and padded to whole tiles.
void CKPD_ISA::attention(const ckpd_attention& c, int64_t task, float* workspace) {
    const FlushSubnormals flush;
    const auto head = [&](const ckpd_view& view) {
        return Matrix{static_cast<float*>(view.data) + offset(view, task / c.heads, 0, task % c.heads, 0), view.token, 1};
    };
    const AttentionLayout l(c);
    const int64_t tokens = c.tokens, channels = c.channels;
    const Matrix weights{workspace + l.weights, l.score_row, 1}, q = copy(workspace, head(c.q), tokens, channels);
    const Matrix k = copy(workspace + l.operand, head(c.k), tokens, channels);
    const Matrix v = copy(workspace + 2 * l.operand, head(c.v), tokens, channels);
    const Matrix keys = transpose_of(workspace + 3 * l.operand, k, tokens, channels, c.scale * kLog2e);
    const int64_t width = ceil_div(tokens, kLanes) * kLanes;

    if (!c.dout.data) {
        for (int64_t i = 0; i < tokens; i += kRows) {
            multiply(weights, kRows, width, q.from(i), keys, channels);
            softmax(weights, tokens);
            multiply(head(c.out).from(i), lesser(kRows, tokens - i), channels, weights, v, tokens);
        }
        return;
    }
    const Matrix values = transpose_of(workspace + 4 * l.operand, v, tokens, channels, 1.f);
    const Matrix dout = copy(v.data, head(c.dout), tokens, channels), dscores = weights.from(l.rows);
    for (int64_t i = 0; i < tokens; i += kRows) {
        multiply(weights.from(i), kRows, width, q.from(i), keys, channels);
        multiply(dscores.from(i), kRows, width, dout.from(i), values, channels);
        softmax(weights.from(i), tokens);
        softmax_backward(dscores.from(i), weights.from(i), tokens, c.scale);
        multiply(head(c.dq).from(i), lesser(kRows, tokens - i), channels, dscores.from(i), k, tokens);
    }
    for (int64_t i = 0; i < tokens; i += kRows) {
        multiply(head(c.dv).from(i), lesser(kRows, tokens - i), channels, weights.transposed().from(i), dout, tokens);
    }
    for (int64_t i = 0; i < tokens; i += kRows) {
        multiply(head(c.dk).from(i), lesser(kRows, tokens - i), channels, dscores.transposed().from(i), q, tokens);
    }
}
