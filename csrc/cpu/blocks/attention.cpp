// Attention over up to a few thousand tokens. One head's operands fit in a core's cache, so each product is a plain
// tiled one, and the backward pass recomputes the weights.
#include <float.h>
#include <math.h>

#include <initializer_list>

#include "../simd.h"
#include "blocks.h"

namespace {

constexpr int kRows = kAttentionRows;

struct Matrix {
    float* data;
    int64_t row, column;

    Matrix from(int64_t first_row, int64_t first_column = 0) const {
        return {data + first_row * row + first_column * column, row, column};
    }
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
            for (int i = 0; i < kLanes; ++i) square[i] = t + i < tokens ? factor * load(x.data + (t + i) * x.row + j) : Vec{};
            transpose(square);
            for (int i = 0; i < kLanes; ++i) store(to + (j + i) * row + t, square[i]);
        }
    }
    return {to, row, 1};
}

// Rows past the last repeat it.
template <int kVectors, bool kAdd>
inline void tile(Matrix out, int64_t rows, Matrix left, const float* right, int64_t right_row, int64_t depth) {
    Vec sums[kRows][kVectors];
    const float* row[kRows];
#pragma GCC unroll 6
    for (int r = 0; r < kRows; ++r) {
        row[r] = left.data + lesser(r, rows - 1) * left.row;
#pragma GCC unroll 4
        for (int v = 0; v < kVectors; ++v) sums[r][v] = kAdd ? load(out.data + lesser(r, rows - 1) * out.row + v * kLanes) : Vec{};
    }
    int64_t at = 0;
    do {
#pragma GCC unroll 6
        for (int r = 0; r < kRows; ++r) {
#pragma GCC unroll 4
            for (int v = 0; v < kVectors; ++v) sums[r][v] += row[r][at] * load(right + v * kLanes);
        }
        at += left.column, right += right_row;
    } while (--depth);
#pragma GCC unroll 6
    for (int r = 0; r < kRows; ++r) {
#pragma GCC unroll 4
        for (int v = 0; v < kVectors; ++v) store(out.data + lesser(r, rows - 1) * out.row + v * kLanes, sums[r][v]);
    }
}

// out (rows, width) = left (rows, depth) right (depth, width), or with kAdd +=, for at most kRows rows and whole vectors.
template <bool kAdd = false>
void multiply(Matrix out, int64_t rows, int64_t width, Matrix left, Matrix right, int64_t depth) {
    int64_t j = 0;
    if constexpr (kLanes == 16) {
        for (; j + 4 * kLanes <= width; j += 4 * kLanes) tile<4, kAdd>(out.from(0, j), rows, left, right.data + j, right.row, depth);
    }
    for (; j + 2 * kLanes <= width; j += 2 * kLanes) tile<2, kAdd>(out.from(0, j), rows, left, right.data + j, right.row, depth);
    if (j < width) tile<1, kAdd>(out.from(0, j), rows, left, right.data + j, right.row, depth);
}

int64_t whole_vectors(int64_t floats) { return ceil_div(floats, kLanes) * kLanes; }

// Of a tile's scores, in place. A row of -infinity gives zeros, as in PyTorch. The rows go side by side, since each
// one's arithmetic is a single long chain.
void softmax(Matrix scores, int64_t width) {
    Vec peak[kRows], sum[kRows];
    for (int r = 0; r < kRows; ++r) peak[r] = splat(-FLT_MAX);
    for (int64_t t = 0; t < width; t += kLanes) {
#pragma GCC unroll 6
        for (int r = 0; r < kRows; ++r) peak[r] = kLarger(peak[r], load(scores.from(r).data + t));
    }
    for (int r = 0; r < kRows; ++r) peak[r] = across_lanes(peak[r], kLarger), sum[r] = Vec{};
    for (int64_t t = 0; t < width; t += kLanes) {
#pragma GCC unroll 6
        for (int r = 0; r < kRows; ++r) {
            const Vec weights = exp2_in_range(at_least(-127.f, (load(scores.from(r).data + t) - peak[r]) * kLog2e));
            store(scores.from(r).data + t, weights);
            sum[r] += weights;
        }
    }
    for (int r = 0; r < kRows; ++r) sum[r] = 1.f / at_least(0.5f, across_lanes(sum[r], kSum));
    for (int64_t t = 0; t < width; t += kLanes) {
#pragma GCC unroll 6
        for (int r = 0; r < kRows; ++r) store(scores.from(r).data + t, load(scores.from(r).data + t) * sum[r]);
    }
}

// From the weights' gradient to the scores', in place.
void softmax_backward(Matrix gradient, Matrix weights, int64_t width, float scale) {
    Vec mean[kRows] = {};
    for (int64_t t = 0; t < width; t += kLanes) {
#pragma GCC unroll 6
        for (int r = 0; r < kRows; ++r) mean[r] += load(weights.from(r).data + t) * load(gradient.from(r).data + t);
    }
    for (int r = 0; r < kRows; ++r) mean[r] = across_lanes(mean[r], kSum);
    for (int64_t t = 0; t < width; t += kLanes) {
#pragma GCC unroll 6
        for (int r = 0; r < kRows; ++r) {
            float* at = gradient.from(r).data + t;
            store(at, scale * load(weights.from(r).data + t) * (load(at) - mean[r]));
        }
    }
}

// One head of one sequence. Each method takes the tile of queries that starts at `first`.
struct Head {
    const ckpd_attention& c;
    const int64_t task;

    Matrix of(const ckpd_view& view, int64_t shared = 1) const {
        return {static_cast<float*>(view.data) + offset(view, task / c.heads, 0, task % c.heads / shared, 0), view.token, 1};
    }

    int64_t rows(int64_t first) const { return lesser(kRows, c.queries - first); }

    // How many leading keys hold all that the tile may see. The others are skipped, which halves causal attention.
    int64_t visible(int64_t first) const {
        const int64_t most = c.causal ? lesser(c.keys, first + rows(first)) : c.keys;
        if (!c.mask.data) return most;
        int64_t count = 1;
        for (int64_t r = rows(first) - 1; r >= 0; --r) {
            const float* mask = of(c.mask).from(first + r).data;
            int64_t end = most;
            while (end > count && mask[end - 1] == -INFINITY) --end;
            count = end;
        }
        return count;
    }

    void weigh(Matrix weights, Matrix q, Matrix keys, int64_t first, int64_t count) const {
        const int64_t width = whole_vectors(count);
        multiply(weights, kRows, width, q, keys, c.channels);
        Vec lane;
        for (int i = 0; i < kLanes; ++i) lane[i] = i;
        for (int r = 0; r < kRows; ++r) {
            float* scores = weights.from(r).data;
            if (c.mask.data && r < rows(first)) {
                const float* mask = of(c.mask).from(first + r).data;
                for (int64_t t = 0; t < width; t += kLanes) store(scores + t, load(scores + t) + load(mask + t, count - t));
            }
            const int64_t end = c.causal ? lesser(count, first + r + 1) : count;
            for (int64_t t = end / kLanes * kLanes; t < width; t += kLanes) {
                store(scores + t, lane < splat(end - t) ? load(scores + t) : splat(-INFINITY));
            }
        }
        softmax(weights, width);
    }

    void drop(Matrix weights, int64_t first, int64_t count) const {
        const float gain = c.gain;
        for (int64_t r = 0; c.keep && r < rows(first); ++r) {
            const uint8_t* keep = c.keep + (task * c.queries + first + r) * c.keys;
            float* row = weights.from(r).data;
            for (int64_t t = 0; t < count; t += kLanes) store(row + t, load(row + t) * load(keep + t, count - t) * gain);
        }
    }
};

void forward(const Head& h, const AttentionLayout& l, float* workspace) {
    const ckpd_attention& c = h.c;
    const Matrix keys = transpose_of(workspace, h.of(c.k, c.shared), c.keys, c.channels, c.scale);
    const Matrix v = copy(workspace + l.operand, h.of(c.v, c.shared), c.keys, c.channels);
    const Matrix weights{workspace + l.weights, l.score_row, 1};
    for (int64_t block = 0; block < c.queries; block += kAttentionBlock) {
        const int64_t rows = lesser(kAttentionBlock, c.queries - block);
        const Matrix q = copy(workspace + l.queries, h.of(c.q).from(block), rows, c.channels);
        for (int64_t i = 0, first = block; i < rows; i += kRows, first += kRows) {
            const int64_t count = h.visible(first);
            h.weigh(weights, q.from(i), keys, first, count);
            h.drop(weights, first, count);
            multiply(h.of(c.out).from(first), h.rows(first), c.channels, weights, v, count);
        }
    }
}

void backward(const Head& h, const AttentionLayout& l, float* workspace) {
    const ckpd_attention& c = h.c;
    const int64_t channels = c.channels;
    const Matrix k = copy(workspace, h.of(c.k, c.shared), c.keys, channels);
    const Matrix keys = transpose_of(workspace + l.operand, k, c.keys, channels, c.scale);
    const Matrix values = transpose_of(workspace + 2 * l.operand, h.of(c.v, c.shared), c.keys, channels, 1.f);
    const Matrix dk{workspace + 3 * l.operand, channels, 1}, dv{workspace + 4 * l.operand, channels, 1};
    const Matrix weights{workspace + l.weights, l.score_row, 1}, dscores = weights.from(kAttentionBlock);
    for (const Matrix& sums : {dk, dv}) memset(sums.data, 0, 4 * c.keys * channels);
    for (int64_t block = 0; block < c.queries; block += kAttentionBlock) {
        const int64_t rows = lesser(kAttentionBlock, c.queries - block);
        const Matrix q = copy(workspace + l.queries, h.of(c.q).from(block), rows, channels);
        const Matrix dout = copy(workspace + l.queries + l.block, h.of(c.dout).from(block), rows, channels);
        int64_t counts[kAttentionBlock / kRows], most = 0;
        for (int64_t i = 0; i < rows; i += kRows) {
            counts[i / kRows] = h.visible(block + i);
            most = counts[i / kRows] > most ? counts[i / kRows] : most;
        }
        for (int64_t i = 0, first = block; i < rows; i += kRows, first += kRows) {
            const int64_t count = counts[i / kRows], width = whole_vectors(count);
            h.weigh(weights.from(i), q.from(i), keys, first, count);
            multiply(dscores.from(i), kRows, width, dout.from(i), values, channels);
            h.drop(dscores.from(i), first, count);
            softmax_backward(dscores.from(i), weights.from(i), width, c.scale);
            h.drop(weights.from(i), first, count);
            multiply(h.of(c.dq).from(first), h.rows(first), channels, dscores.from(i), k, count);
            for (int r = 0; width < most && r < kRows; ++r) {
                for (const Matrix& m : {weights, dscores}) memset(m.from(i + r, width).data, 0, 4 * (most - width));
            }
        }
        const auto add = [&](Matrix sums, Matrix left, Matrix right) {
            // Leading tiles that see none of these keys add nothing.
            for (int64_t t = 0, i = 0; t < most; t += kRows) {
                while (counts[i / kRows] <= t) i += kRows;
                multiply<true>(sums.from(t), lesser(kRows, most - t), channels, left.transposed().from(t, i), right.from(i), rows - i);
            }
        };
        add(dv, weights, dout), add(dk, dscores, q);
    }
    for (int64_t t = 0; t < c.keys; ++t) {
        memcpy(h.of(c.dk).from(t).data, dk.from(t).data, 4 * channels);
        memcpy(h.of(c.dv).from(t).data, dv.from(t).data, 4 * channels);
    }
}

}  // namespace

// Every operand is first copied into the workspace, where its rows are close together and padded to whole tiles.
void CKPD_ISA::attention(const ckpd_attention& call, int64_t task, float* workspace) {
    [[maybe_unused]] const FlushSubnormals flush;
    const ckpd_attention c = call;  // a copy, which no store can change
    (c.dout.data ? backward : forward)(Head{c, task}, AttentionLayout(c), workspace);
}
