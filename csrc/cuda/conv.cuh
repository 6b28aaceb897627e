// The causal convolution on CUDA. A block takes a span of tokens for a few channels, and a thread one element at a
// time, with a warp along whichever axis is contiguous. The L1 cache serves the overlap between windows.
#pragma once

#include "device.cuh"

namespace {

constexpr int kWidth = CKPD_CONV_WIDTH, kLag = kWidth - 1;
constexpr int kThreads = 256, kWarp = 32, kSpan = 512;

CKPD_INLINE bool channels_first(const ckpd_conv& c) { return c.x.token == 1; }
CKPD_INLINE int block_channels(const ckpd_conv& c) { return channels_first(c) ? kThreads / kWarp : kWarp; }

template <typename T>
struct Thread {
    const ckpd_conv& c;
    const int token_threads = kThreads / block_channels(c);
    const int token_lane = channels_first(c) ? threadIdx.x % kWarp : threadIdx.x / kWarp;
    const unsigned tiles = ceil_div(c.channels, block_channels(c)), spans = ceil_div(c.length, kSpan);
    const int64_t part = blockIdx.x / tiles, batch = blockIdx.x / tiles / spans;
    const int channel =
        blockIdx.x % tiles * block_channels(c) + (channels_first(c) ? threadIdx.x / kWarp : threadIdx.x % kWarp);
    const bool active = channel < c.channels;
    const int span = blockIdx.x / tiles % spans * kSpan;
    const int begin = span + token_lane, end = active ? lesser(span + kSpan, c.length) : 0;
    float taps[kWidth + 1];

    CKPD_DEVICE explicit Thread(const ckpd_conv& c) : c(c) {
        CKPD_UNROLL for (int k = 0; k <= kWidth; ++k) taps[k] = active ? c.taps[k * c.channels + channel] : 0.f;
    }

    CKPD_DEVICE T& at(const ckpd_view& view, int token) const {
        return static_cast<T*>(view.data)[offset(view, batch, token, 0, channel)];
    }

    // kCount tokens from `first` on, with zeros outside the sequence.
    template <int kCount>
    CKPD_DEVICE void read(const ckpd_view& view, int first, float (&to)[kCount]) const {
        CKPD_UNROLL for (int i = 0; i < kCount; ++i)
            to[i] = float(first + i >= 0 && first + i < c.length ? at(view, first + i) : T{});
    }

    // `value`, if `token` counts the input `back` steps earlier; otherwise zero.
    CKPD_DEVICE float seen(int token, int back, float value) const {
        return !c.sequences || sees(c, batch, token, back) ? value : 0.f;
    }

    CKPD_DEVICE float sum(int token, const float* window) const {
        float total = taps[kWidth];
        CKPD_UNROLL for (int k = 0; k < kWidth; ++k) total = fmaf(taps[k], seen(token, kLag - k, window[k]), total);
        return seen(token, 0, total);
    }
};

template <typename T>
CKPD_DEVICE void conv_forward(const ckpd_conv& c) {
    const Thread<T> thread(c);
    for (int t = thread.begin; t < thread.end; t += thread.token_threads) {
        float x[kWidth];
        thread.read(c.x, t - kLag, x);
        const float sum = thread.sum(t, x);
        thread.at(c.out, t) = T(c.silu ? sum * sigmoid(sum) : sum);
    }
}

using TapSums = float[kWidth + 1][kThreads];

template <typename T>
CKPD_DEVICE void conv_backward(const ckpd_conv& c) {
    const Thread<T> thread(c);
    float dtaps[kWidth + 1]{};
    for (int t = thread.begin; t < thread.end; t += thread.token_threads) {
        float x[kWidth + kLag], dsum[kWidth], dx = 0.f;
        thread.read(c.x, t - kLag, x);
        thread.read(c.dout, t, dsum);
        CKPD_UNROLL for (int k = 0; k < kWidth; ++k) {
            const float sum = thread.sum(t + k, x + k);
            dsum[k] = thread.seen(t + k, k, c.silu ? dsum[k] * silu_slope(sum, sigmoid(sum)) : dsum[k]);
            dx = fmaf(thread.taps[kLag - k], dsum[k], dx);
            dtaps[k] = fmaf(dsum[0], thread.seen(t, kLag - k, x[k]), dtaps[k]);
        }
        dtaps[kWidth] += dsum[0];
        thread.at(c.dx, t) = T(dx);
    }

    auto& sums = *reinterpret_cast<TapSums*>(shared_memory());
    CKPD_UNROLL for (int k = 0; k <= kWidth; ++k) sums[k][threadIdx.x] = dtaps[k];
    __syncthreads();
    // The first five threads of each channel add up one tap each.
    if (const int k = thread.token_lane; thread.active && k <= kWidth) {
        const int stride = channels_first(c) ? 1 : kWarp, first = threadIdx.x - k * stride;
        float total = 0.f;
        for (int i = 0; i < thread.token_threads; ++i) total += sums[k][first + i * stride];
        c.dtaps[(thread.part * (kWidth + 1) + k) * c.channels + thread.channel] = total;
    }
}

}  // namespace
