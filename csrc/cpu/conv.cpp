// The causal convolution on CPUs. Compiled once for each instruction set, in namespace CKPD_ISA.
#include "tile.h"

namespace {

constexpr int kWidth = CKPD_CONV_WIDTH, kLag = kWidth - 1;

template <bool kPacked>
struct ConvTile : Tile {
    const ckpd_conv& conv;
    Row taps[kWidth + 1];

    ConvTile(const ckpd_conv& c, int64_t task)
        : Tile(task / ceil_div(c.channels, kTileChannels), 0, task % ceil_div(c.channels, kTileChannels), c.channels,
               c.length),
          conv(c) {
        for (int k = 0; k <= kWidth; ++k) read_row(c.taps + k * c.channels, taps[k]);
    }

    void enter_chunk(int64_t chunk) {
        seek(chunk, [](int at) { return at; });
    }

    // `value`, if step t of this chunk counts the input `back` steps earlier; otherwise zero.
    Vec seen(int t, int back, Vec value) const {
        return !kPacked || sees(conv, batch, tokens[0] + t, back) ? value : Vec{};
    }

    // Shows `visit` each step of one vector, with its inputs, oldest first, and its sum before the activation.
    template <typename Visit>
    void slide(int v, const Chunk& previous, const Chunk& x, Visit visit) const {
        Vec window[kWidth];
        for (int k = 1; k < kWidth; ++k) window[k] = previous[v][kChunkSteps - kWidth + k];
        for (int t = 0, count = steps; t < count; ++t) {
            Vec sum = taps[kWidth][v];
            for (int k = 0; k < kWidth; ++k) {
                window[k] = k < kLag ? window[k + 1] : x[v][t];
                sum += seen(t, kLag - k, taps[k][v] * window[k]);
            }
            visit(t, window, seen(t, 0, sum));
        }
    }
};

template <bool kPacked>
void forward(const ckpd_conv& c, int64_t task) {
    ConvTile<kPacked> tile(c, task);
    Chunk x[2], out;  // x alternates between this chunk and the one before
    memset(x[1], 0, sizeof(Chunk));
    for (int64_t chunk = 0; chunk * kChunkSteps < c.length; ++chunk) {
        tile.enter_chunk(chunk);
        tile.read(c.x, x[chunk & 1]);
        for (int v = 0; v < tile.vectors; ++v)
            tile.slide(v, x[~chunk & 1], x[chunk & 1],
                       [&](int t, const Vec*, Vec sum) { out[v][t] = c.silu ? sum * sigmoid(sum) : sum; });
        tile.write(c.out, out);
    }
}

// Chunks go last to first, since an input's gradient comes from the steps after it.
template <bool kPacked>
void backward(const ckpd_conv& c, int64_t task) {
    ConvTile<kPacked> tile(c, task);
    Chunk x[2], gradient;
    Row dtaps[kWidth + 1]{};
    Vec later[kVectors][kLag]{};  // the gradients of the next sums, nearest first
    const int64_t last = (c.length - 1) / kChunkSteps;
    tile.enter_chunk(last);
    tile.read(c.x, x[last & 1]);

    for (int64_t chunk = last; chunk >= 0; --chunk) {
        if (chunk) {
            tile.enter_chunk(chunk - 1);
            tile.read(c.x, x[~chunk & 1]);
        } else {
            memset(x[1], 0, sizeof(Chunk));
        }
        tile.enter_chunk(chunk);
        tile.read(c.dout, gradient);
        for (int v = 0; v < tile.vectors; ++v) {
            Vec sums[kWidth + 1]{}, dsum[kChunkSteps + kLag];
            tile.slide(v, x[~chunk & 1], x[chunk & 1], [&](int t, const Vec* window, Vec sum) {
                dsum[t] = c.silu ? gradient[v][t] * silu_slope(sum, sigmoid(sum)) : gradient[v][t];
                for (int k = 0; k < kWidth; ++k) sums[k] += tile.seen(t, kLag - k, dsum[t] * window[k]);
                sums[kWidth] += tile.seen(t, 0, dsum[t]);
            });
            for (int k = 0; k <= kWidth; ++k) dtaps[k][v] += sums[k];
            for (int k = 0; k < kLag; ++k) dsum[tile.steps + k] = later[v][k];
            for (int k = 0; k < kLag; ++k) later[v][k] = dsum[k];
            for (int t = 0; t < tile.steps; ++t) {
                Vec dx{};
                for (int k = 0; k < kWidth; ++k) dx += tile.seen(t + k, k, tile.taps[kLag - k][v] * dsum[t + k]);
                gradient[v][t] = dx;
            }
        }
        tile.write(c.dx, gradient);
    }
    for (int k = 0; k <= kWidth; ++k)
        tile.write_row(c.dtaps + (tile.batch * (kWidth + 1) + k) * c.channels, dtaps[k], false);
}

}  // namespace

void CKPD_ISA::conv_forward(const ckpd_conv& c, int64_t task) {
    (c.sequences ? forward<true> : forward<false>)(c, task);
}

void CKPD_ISA::conv_backward(const ckpd_conv& c, int64_t task) {
    (c.sequences ? backward<true> : backward<false>)(c, task);
}
