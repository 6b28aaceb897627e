// Decoding steps on CUDA: one launch whatever the dtypes, and one thread for each channel of each sequence.
#pragma once

#include "device.cuh"

namespace {

constexpr int kStepThreads = 128;

struct Channel {
    int64_t batch, head, channel;

    static CKPD_DEVICE Channel of_thread(int64_t heads, int64_t channels) {
        const int64_t index = int64_t(blockIdx.x) * kStepThreads + threadIdx.x;
        return {index / channels / heads, index / channels % heads, index % channels};
    }

    template <typename T>
    CKPD_DEVICE T& at(const ckpd_typed_view& v, int64_t token) const {
        return static_cast<T*>(v.view.data)[offset(v.view, batch, token, head, channel)];
    }

    CKPD_DEVICE float read(const ckpd_typed_view& v, int64_t token = 0) const {
        if (!v.view.data) return 0.f;
        if (v.dtype == CKPD_FLOAT32) return at<float>(v, token);
        return v.dtype == CKPD_FLOAT16 ? float(at<Half>(v, token)) : float(at<Bfloat16>(v, token));
    }

    CKPD_DEVICE void write(const ckpd_typed_view& v, int64_t token, float value) const {
        if (v.dtype == CKPD_FLOAT32) at<float>(v, token) = value;
        else if (v.dtype == CKPD_FLOAT16) at<Half>(v, token) = Half(value);
        else at<Bfloat16>(v, token) = Bfloat16(value);
    }
};

CKPD_DEVICE void step_scan(const ckpd_scan_step& s) {
    const Channel mine = Channel::of_thread(s.heads, s.channels), group{mine.batch, mine.head / s.heads_per_group, 0};
    if (mine.batch >= s.batch) return;
    const float x = mine.read(s.x), logit = mine.read(s.delta) + mine.read(s.bias);
    const float step = s.softplus ? softplus(logit) : logit;
    float y = mine.read(s.D) * x;
    for (int64_t n = 0; n < s.states; ++n) {
        const float decay = exp2f(step * kLog2e * mine.read(s.A, n));
        const float h = fmaf(decay, mine.read(s.state, n), step * x * group.read(s.B, n));
        mine.write(s.state, n, h);
        y = fmaf(h, group.read(s.C, n), y);
    }
    const float z = mine.read(s.z);
    mine.write(s.out, 0, s.z.view.data ? y * z * sigmoid(z) : y);
}

CKPD_DEVICE void step_conv(const ckpd_conv_step& c) {
    const Channel mine = Channel::of_thread(1, c.channels);
    if (mine.batch >= c.batch) return;
    const auto input = [&](int64_t t) { return t < 0 ? mine.read(c.state, c.kept + t) : mine.read(c.x, t); };
    CKPD_ROLLED for (int64_t t = 0; t < c.length; ++t) {
        float sum = mine.read(c.bias);
        CKPD_ROLLED for (int k = 0; k < c.width; ++k)
            sum = fmaf(mine.read(c.weight, k), input(t + k + 1 - c.width), sum);
        mine.write(c.out, t, c.silu ? sum * sigmoid(sum) : sum);
    }
    CKPD_ROLLED for (int64_t t = 0; t < c.kept; ++t) mine.write(c.state, t, input(t + c.length - c.kept));
}

}  // namespace
