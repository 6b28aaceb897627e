// What the CUDA scans of a grid, or of more than 16 states, share.
//
// A block takes a tile of channels by states through time, a chunk of steps at once. Each thread has two jobs. As a
// worker it keeps a small patch of the tile's states in registers, serial in time. As a porter it carries one step's
// values between global and shared memory, so that B and C are loaded once for all of the tile's channels, and
// softplus runs once for all of its states.
#pragma once

#include "device.cuh"

namespace {

template <int kPatchChannels_, int kPatchStates_, int kChannelThreads_, int kStateThreads_, int kSteps_>
struct Shape {
    static constexpr int kPatchChannels = kPatchChannels_, kPatchStates = kPatchStates_;
    static constexpr int kChannelThreads = kChannelThreads_, kStateThreads = kStateThreads_;
    static constexpr int kSteps = kSteps_;

    static constexpr int kThreads = kChannelThreads * kStateThreads;
    static constexpr int kChannels = kPatchChannels * kChannelThreads, kStates = kPatchStates * kStateThreads;
    static constexpr int kPorters = kThreads / kSteps;  // for each step
    static constexpr int kCarriedChannels = kChannels / kPorters, kCarriedPairs = kStates / 2 / kPorters;

    static_assert(kPatchChannels % 2 == 0 && kPatchStates % 2 == 0, "patches move in pairs");
    static_assert(kChannels % kPorters == 0 && kStates % (2 * kPorters) == 0, "porters share a step evenly");
};

// Two float2 that move in one instruction.
struct alignas(16) Pairs {
    float2 at[2];
};

CKPD_DEVICE Pairs& pairs(float2& first) { return reinterpret_cast<Pairs&>(first); }

// One chunk's operands in shared memory. Rows are padded so that a step's neighbours lie in other banks.
template <typename S>
struct alignas(16) Operands {
    float2 step_drive[S::kSteps][S::kChannels + 2];  // step = softplus(delta + bias), drive = step u
    float2 B_C[S::kSteps][S::kStates];
};

template <typename S>
using Patch = float[S::kPatchChannels][S::kPatchStates];

template <typename S>
CKPD_DEVICE int64_t count_tasks(const ckpd_scan& s) {
    return s.batch * s.segments * independent_groups(s) * ceil_div(s.channels, S::kChannels);
}

// A tile's place in the problem. One task takes all the tiles that add into the same outputs.
template <typename S>
struct Tile {
    Segment segment;
    int group, first_channel, first_state;

    template <typename Body>
    static CKPD_DEVICE void for_each(const ckpd_scan& s, unsigned task, Body body) {
        const unsigned tiles = ceil_div(s.channels, S::kChannels), groups = independent_groups(s);
        const int first_group = task / tiles % groups, first_channel = task % tiles * S::kChannels;
        CKPD_ROLLED for (int order = 0; order < groups_per_task(s); ++order)
            CKPD_ROLLED for (int first_state = 0; first_state < s.padded_states; first_state += S::kStates)
                body(Tile{Segment::at(s, task / tiles / groups), first_group + order, first_channel, first_state});
    }
};

template <typename S>
struct Worker {
    const int column = threadIdx.x % S::kChannelThreads, row = threadIdx.x / S::kChannelThreads;
    Patch<S> rate;  // A log2(e)

    CKPD_DEVICE Worker(const ckpd_scan& s, const Tile<S>& tile) {
        fill(rate, 0.f);
        each_in(s, tile, 0, [&](int c, int n, int64_t at) { rate[c][n] = s.A[at] * kLog2e; });
    }

    // Within the tile. Channels are dealt out in pairs, which keeps 16-byte accesses free of bank conflicts.
    CKPD_DEVICE int channel(int c) const { return c / 2 * 2 * S::kChannelThreads + 2 * column + c % 2; }
    CKPD_DEVICE int state(int n) const { return row * S::kPatchStates + n; }

    template <typename Body>
    static CKPD_DEVICE void each(Body body) {
        CKPD_UNROLL for (int c = 0; c < S::kPatchChannels; ++c)
            CKPD_UNROLL for (int n = 0; n < S::kPatchStates; ++n) body(c, n);
    }

    // As `each`, for the channels that exist, with their offsets in A, dA or the last state.
    template <typename Body>
    CKPD_DEVICE void each_in(const ckpd_scan& s, const Tile<S>& tile, int64_t slice, Body body) const {
        const int64_t origin = channel_row(s, slice, tile.group, tile.first_state + state(0)) + tile.first_channel;
        each([&](int c, int n) {
            if (tile.first_channel + channel(c) < s.channels) body(c, n, origin + n * s.channels + channel(c));
        });
    }

    static CKPD_DEVICE void fill(Patch<S>& patch, float value) {
        each([&](int c, int n) { patch[c][n] = value; });
    }

    // From a (segments, groups, states, channels) buffer; zeros if there is none.
    CKPD_DEVICE void read_state(const ckpd_scan& s, const Tile<S>& tile, const float* from, Patch<S>& to) const {
        fill(to, 0.f);
        if (from) each_in(s, tile, tile.segment.index, [&](int c, int n, int64_t at) { to[c][n] = from[at]; });
    }

    CKPD_DEVICE void write_state(const ckpd_scan& s, const Tile<S>& tile, float* to, const Patch<S>& from) const {
        if (to) each_in(s, tile, tile.segment.index, [&](int c, int n, int64_t at) { to[at] = from[c][n]; });
    }

    // One step's operands for this patch.
    struct Step {
        Pairs channels[S::kPatchChannels / 2], states[S::kPatchStates / 2];

        CKPD_DEVICE float step(int c) const { return channels[c / 2].at[c % 2].x; }
        CKPD_DEVICE float drive(int c) const { return channels[c / 2].at[c % 2].y; }
        CKPD_DEVICE float B(int n) const { return states[n / 2].at[n % 2].x; }
        CKPD_DEVICE float C(int n) const { return states[n / 2].at[n % 2].y; }
    };

    CKPD_DEVICE Step read(Operands<S>& operands, int t) const {
        Step x;
        CKPD_UNROLL for (int c = 0; c < S::kPatchChannels; c += 2)
            x.channels[c / 2] = pairs(operands.step_drive[t][channel(c)]);
        CKPD_UNROLL for (int n = 0; n < S::kPatchStates; n += 2) x.states[n / 2] = pairs(operands.B_C[t][state(n)]);
        return x;
    }

    CKPD_DEVICE float decay(const Step& x, int c, int n) const { return exp2f(x.step(c) * rate[c][n]); }

    CKPD_DEVICE void advance(const Step& x, const Patch<S>& from, Patch<S>& to) const {
        each([&](int c, int n) { to[c][n] = fmaf(decay(x, c, n), from[c][n], x.drive(c) * x.B(n)); });
    }
};

// `fetch` only starts the loads, and `stage` is their first use, so that other work can hide the wait between them.
template <typename S, typename T>
struct Porter {
    using Carried = T[S::kCarriedChannels];

    const ckpd_scan& s;
    const Tile<S>& tile;
    // Neighbouring threads follow the contiguous axis: always for B and C, and for u whichever that is.
    const int state_step = threadIdx.x / S::kPorters, state_lane = threadIdx.x % S::kPorters;
    const bool channels_first = s.u.token == 1 && !s.height;
    const int step = channels_first ? threadIdx.x % S::kSteps : state_step;
    const int lane = channels_first ? threadIdx.x / S::kSteps : state_lane;
    const int channels_left = s.channels - tile.first_channel - lane;

    // A chunk's tokens for this thread's channels and for its states; -1 past the end, where a step changes nothing.
    struct Tokens {
        int of_channels, of_states;
    };

    struct Fetched {
        Tokens tokens;
        Carried u, delta;
        float2 B[S::kCarriedPairs], C[S::kCarriedPairs];
    };

    float bias[S::kCarriedChannels], skip[S::kCarriedChannels];

    CKPD_DEVICE Porter(const ckpd_scan& s, const Tile<S>& tile) : s(s), tile(tile) {
        const int64_t origin = tile.group * s.channels + tile.first_channel;
        each([&](int i) {
            bias[i] = exists(i) ? s.bias[origin + channel(i)] : 0.f;
            skip[i] = exists(i) && !tile.first_state ? s.D[origin + channel(i)] : 0.f;
        });
    }

    // Within the tile.
    CKPD_DEVICE int channel(int i) const { return lane + i * S::kPorters; }
    CKPD_DEVICE int state_pair(int i) const { return 2 * (state_lane + i * S::kPorters); }
    CKPD_DEVICE bool exists(int i) const { return i * S::kPorters < channels_left; }

    template <typename Body>
    static CKPD_DEVICE void each(Body body) {
        CKPD_UNROLL for (int i = 0; i < S::kCarriedChannels; ++i) body(i);
    }

    CKPD_DEVICE void read(const ckpd_view& view, int token, Carried& to) const {
        const T* from = origin<T>(view, token);
        each([&](int i) { to[i] = token >= 0 && exists(i) ? from[i * S::kPorters * view.channel] : T{}; });
    }

    // Accumulating uses atomics only because they need not wait for a load: each address belongs to one thread.
    CKPD_DEVICE void write(const ckpd_view& view, int token, const float (&from)[S::kCarriedChannels]) const {
        if (token < 0) return;
        const int64_t stride = S::kPorters * view.channel;
        if (s.accumulate) {
            float* to = origin<float>(view, token);
            each([&](int i) { if (exists(i)) atomicAdd(to + i * stride, from[i]); });
        } else {
            T* to = origin<T>(view, token);
            each([&](int i) { if (exists(i)) to[i * stride] = T(from[i]); });
        }
    }

    CKPD_DEVICE void fetch(int chunk, Fetched& x) const {
        const int first = tile.segment.begin + chunk * S::kSteps, length = tile.segment.end;
        x.tokens.of_states = first + state_step < length ? token_at(s, tile.group, first + state_step) : -1;
        x.tokens.of_channels = !channels_first ? x.tokens.of_states : first + step < length ? first + step : -1;
        read(s.u, x.tokens.of_channels, x.u);
        read(s.delta, x.tokens.of_channels, x.delta);
        const bool live = x.tokens.of_states >= 0;
        const int64_t row = state_row(s, tile.segment.batch, x.tokens.of_states, tile.group) + tile.first_state;
        CKPD_UNROLL for (int i = 0; i < S::kCarriedPairs; ++i) {
            x.B[i] = live ? *reinterpret_cast<const float2*>(s.B + row + state_pair(i)) : float2{};
            x.C[i] = live ? *reinterpret_cast<const float2*>(s.C + row + state_pair(i)) : float2{};
        }
    }

    CKPD_DEVICE float logit(const Fetched& x, int i) const { return float(x.delta[i]) + bias[i]; }

    CKPD_DEVICE void stage(const Fetched& x, Operands<S>& to) const {
        each([&](int i) {
            const float size = x.tokens.of_channels < 0 ? 0.f : s.softplus ? softplus(logit(x, i)) : logit(x, i);
            to.step_drive[step][channel(i)] = {size, size * float(x.u[i])};
        });
        CKPD_UNROLL for (int i = 0; i < S::kCarriedPairs; ++i)
            pairs(to.B_C[state_step][state_pair(i)]) = {{{x.B[i].x, x.C[i].x}, {x.B[i].y, x.C[i].y}}};
    }

private:
    template <typename Element>
    CKPD_DEVICE Element* origin(const ckpd_view& view, int token) const {
        const int64_t at = offset(view, tile.segment.batch, token < 0 ? 0 : token, tile.group, tile.first_channel + lane);
        return static_cast<Element*>(view.data) + at;
    }
};

}  // namespace
