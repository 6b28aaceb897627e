// Attention over an image's few hundred tokens. One head's operands fit in a core's cache, so each product is a plain
// tiled one, and the backward pass recomputes the weights.
#include <math.h>

#include "../simd.h"
#include "blocks.h"

namespace {

constexpr int kRows = kAttentionRows, kPanel = 2 * kLanes;

struct Matrix {
    float* data;
    int64_t row, column;

    Matrix from(int64_t first_row) const { return {data + first_row * row, row, column}; }
    Matrix transposed() const { return {data, column, row}; }
};

// The right operand of a product, (depth, width), as panels of kPanel columns. `width` is a multiple of kLanes.
struct Panels {
    float* data;
    int64_t depth, width;

    float* at(int64_t k, int64_t column) const { return data + (column / kPanel * depth + k) * kPanel + column % kPanel; }
};

Panels pack(float* to, Matrix x, int64_t tokens, int64_t channels) {
    const Panels panels{to, tokens, channels};
    for (int64_t t = 0; t < tokens; ++t) {
        for (int64_t j = 0; j < channels; j += kLanes) store(panels.at(t, j), load(x.data + t * x.row + j));
    }
    return panels;
}

// Tokens past the last are zero.
Panels pack_transposed(float* to, Matrix x, int64_t tokens, int64_t channels, float factor) {
    const Panels panels{to, channels, ceil_div(tokens, kLanes) * kLanes};
    for (int64_t t = 0; t < tokens; t += kLanes) {
        for (int64_t j = 0; j < channels; j += kLanes) {
            Vec square[kLanes];
            for (int i = 0; i < kLanes; ++i) square[i] = t + i < tokens ? factor * load(x.data + (t + i) * x.row + j) : Vec{};
            transpose(square);
            for (int i = 0; i < kLanes; ++i) store(panels.at(j + i, t), square[i]);
        }
    }
    return panels;
}

// Rows past the last repeat it.
template <int kVectors>
void tile(Matrix out, Matrix left, int64_t rows, const float* panel, int64_t depth) {
    Vec sums[kRows][kVectors];
    const float* row[kRows];
#pragma GCC unroll 6
    for (int r = 0; r < kRows; ++r) {
        row[r] = left.data + lesser(r, rows - 1) * left.row;
        for (int v = 0; v < kVectors; ++v) sums[r][v] = Vec{};
    }
    for (int64_t k = 0, at = 0; k < depth; ++k, at += left.column, panel += kPanel) {
#pragma GCC unroll 6
        for (int r = 0; r < kRows; ++r) {
            for (int v = 0; v < kVectors; ++v) sums[r][v] += row[r][at] * load(panel + v * kLanes);
        }
    }
#pragma GCC unroll 6
    for (int r = 0; r < kRows; ++r) {
        for (int v = 0; v < kVectors; ++v) store(out.data + lesser(r, rows - 1) * out.row + v * kLanes, sums[r][v]);
    }
}

void multiply(Matrix out, Matrix left, int64_t rows, Panels right) {
    for (int64_t i = 0; i < rows; i += kRows) {
        for (int64_t j = 0; j < right.width; j += kPanel) {
            const Matrix part{out.data + i * out.row + j, out.row, 1};
            (right.width - j < kPanel ? tile<1> : tile<2>)(part, left.from(i), rows - i, right.at(0, j), right.depth);
        }
    }
}

float sum_of(Vec v) {
    float sum = 0;
    for (int i = 0; i < kLanes; ++i) sum += v[i];
    return sum;
}

// Of scores in base 2, in place. The lanes past the last token become zero.
void softmax(float* scores, int64_t tokens) {
    const int64_t padded = ceil_div(tokens, kLanes) * kLanes;
    for (int64_t t = tokens; t < padded; ++t) scores[t] = -INFINITY;
    Vec peaks = load(scores), sums{};
    for (int64_t t = kLanes; t < padded; t += kLanes) peaks = load(scores + t) > peaks ? load(scores + t) : peaks;
    float peak = peaks[0];
    for (int i = 1; i < kLanes; ++i) peak = peaks[i] > peak ? peaks[i] : peak;
    for (int64_t t = 0; t < padded; t += kLanes) {
        const Vec shifted = load(scores + t) - peak, weights = exp2(shifted < -200.f ? splat(-200.f) : shifted);
        store(scores + t, weights);
        sums += weights;
    }
    const float inverse = 1.f / sum_of(sums);
    for (int64_t t = 0; t < padded; t += kLanes) store(scores + t, load(scores + t) * inverse);
}

// From the weights' gradient to the scores', in place.
void softmax_backward(float* gradient, const float* weights, int64_t tokens, float scale) {
    Vec sums{};
    for (int64_t t = 0; t < tokens; t += kLanes) sums += load(weights + t) * load(gradient + t);
    const float mean = sum_of(sums);
    for (int64_t t = 0; t < tokens; t += kLanes) store(gradient + t, scale * load(weights + t) * (load(gradient + t) - mean));
}

}  // namespace

void CKPD_ISA::attention(const ckpd_attention& c, int64_t task, float* workspace) {
    const FlushSubnormals flush;
    const auto head = [&](const ckpd_view& view) {
        return Matrix{static_cast<float*>(view.data) + offset(view, task / c.heads, 0, task % c.heads, 0), view.token, 1};
    };
    const int64_t tokens = c.tokens, channels = c.channels, padded = ceil_div(tokens, 32) * 32;
    const int64_t operand = padded * ceil_div(channels, 32) * 32;
    const Matrix q = head(c.q), weights{workspace + 3 * operand, padded + 16, 1};
    const Panels keys = pack_transposed(workspace, head(c.k), tokens, channels, c.scale * kLog2e);

    if (!c.dout.data) {
        const Panels values = pack(workspace + operand, head(c.v), tokens, channels);
        for (int64_t i = 0; i < tokens; i += kRows) {
            const int64_t rows = lesser(kRows, tokens - i);
            multiply(weights, q.from(i), rows, keys);
            for (int64_t r = 0; r < rows; ++r) softmax(weights.from(r).data, tokens);
            multiply(head(c.out).from(i), weights, rows, values);
        }
        return;
    }
    const Matrix dout = head(c.dout), dscores = weights.from(tokens);
    const Panels values = pack_transposed(workspace + operand, head(c.v), tokens, channels, 1.f);
    const Panels key_rows = pack(workspace + 2 * operand, head(c.k), tokens, channels);
    for (int64_t i = 0; i < tokens; i += kRows) {
        const int64_t rows = lesser(kRows, tokens - i);
        multiply(weights.from(i), q.from(i), rows, keys);
        multiply(dscores.from(i), dout.from(i), rows, values);
        for (int64_t r = i; r < i + rows; ++r) {
            softmax(weights.from(r).data, tokens);
            softmax_backward(dscores.from(r).data, weights.from(r).data, tokens, c.scale);
        }
        multiply(head(c.dq).from(i), dscores.from(i), rows, key_rows);
    }
    multiply(head(c.dv), weights.transposed(), tokens, pack(workspace, dout, tokens, channels));
    multiply(head(c.dk), dscores.transposed(), tokens, pack(workspace, q, tokens, channels));
}
