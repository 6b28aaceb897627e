// What the CUDA scans share in which a thread has one channel, and 16 of its states in registers.
//
// A block is one warp. Nothing but B and C passes through shared memory, so a token costs little beside its updates.
#pragma once

#include "device.cuh"

namespace {

constexpr int kLaneThreads = 32, kLaneStates = 16, kLaneSteps = 8;

struct alignas(16) Quad {
    float at[4];
};

// One channel of one sequence, moved a chunk at a time. With kPacked, its tokens are contiguous and in aligned fours.
template <typename T, bool kPacked>
struct Row {
    // Values as they came from memory, so that nothing waits for a load until one is used.
    struct Chunk {
        static constexpr bool kPairs = kPacked && sizeof(T) == 2;
        uint32_t words[kLaneSteps / (1 + kPairs)]{};

        CKPD_DEVICE float operator[](int t) const {
            if constexpr (sizeof(T) == 4) return __uint_as_float(words[t]);
            else return kPairs ? unpack<T>(words[t / 2], t % 2) : unpack<T>(words[t], false);
        }
    };

    // Four tokens.
    struct alignas(4 * sizeof(T)) Words {
        uint32_t at[sizeof(T)];
    };

    T* data;
    unsigned stride;  // in bytes

    CKPD_DEVICE T* after(T* from, unsigned tokens) const {
        if (kPacked) return from + tokens;
#ifdef __CUDACC__
        // Left to itself, the compiler takes more instructions for this.
        asm("mad.wide.u32 %0, %1, %2, %0;" : "+l"(from) : "r"(stride), "r"(tokens));
        __builtin_assume(__isGlobal(from));
        return from;
#else
        return reinterpret_cast<T*>(reinterpret_cast<char*>(from) + uint64_t(stride) * tokens);
#endif
    }

    // Past `count` the chunk keeps what it had.
    CKPD_DEVICE void read(int first, int count, Chunk& to) const {
        T* from = after(data, first);
        CKPD_UNROLL for (int t = 0; t < kLaneSteps; t += kPacked ? 4 : 1) {
            if (t >= count) continue;
            if constexpr (kPacked) {
                const Words words = *reinterpret_cast<Words*>(from + t);
                CKPD_UNROLL for (unsigned i = 0; i < sizeof(T); ++i) to.words[t / 4 * sizeof(T) + i] = words.at[i];
            } else if constexpr (sizeof(T) == 4) {
                to.words[t] = __float_as_uint(*after(from, t));
            } else {
                to.words[t] = *reinterpret_cast<uint16_t*>(after(from, t));
            }
        }
    }

    CKPD_DEVICE void write(int first, int count, const float (&x)[kLaneSteps]) const {
        T* to = after(data, first);
        CKPD_UNROLL for (int t = 0; t < kLaneSteps; t += kPacked ? 4 : 1) {
            if constexpr (kPacked) {
                Words words;
                CKPD_UNROLL for (unsigned i = 0; i < sizeof(T); ++i) {
                    if constexpr (sizeof(T) == 4) words.at[i] = __float_as_uint(x[t + i]);
                    else words.at[i] = pack<T>(x[t + 2 * i], x[t + 2 * i + 1]);
                }
                if (t < count) *reinterpret_cast<Words*>(to + t) = words;
            } else {
                const T value(x[t]);
                if (T* at = after(to, t); t < count) *at = value;
            }
        }
    }
};

// A chunk of B or of C: each thread carries one quad of it from global to shared memory.
using StateQuads = Quad[kLaneSteps][kLaneStates / 4];
static_assert(sizeof(StateQuads) == kLaneThreads * sizeof(Quad));

struct LaneOperands {
    StateQuads B, C;
};

template <typename T, bool kPacked>
struct Lane {
    using Tokens = Row<T, kPacked>;
    using Chunk = typename Tokens::Chunk;

    const ckpd_scan& s;
    const unsigned tiles = ceil_div(s.channels, kLaneThreads), groups = s.groups;
    const unsigned blocks = s.padded_states / kLaneStates;
    const int tile = blockIdx.x % tiles, first_state = blockIdx.x / tiles % blocks * kLaneStates;
    const int group = blockIdx.x / tiles / blocks % groups;
    const Segment segment = Segment::at(s, blockIdx.x / tiles / blocks / groups);
    const bool active = tile * kLaneThreads + threadIdx.x < s.channels;
    const int channel = active ? tile * kLaneThreads + threadIdx.x : 0;
    const int end = active ? segment.end : 0;  // past it a step is 0, and changes nothing
    const float bias = s.bias[group * s.channels + channel], skip = s.D[group * s.channels + channel];
    const int64_t quad_at = state_row(s, segment.batch, threadIdx.x / 4, group) + first_state + threadIdx.x % 4 * 4;
    const int quad_end = segment.end - threadIdx.x / 4;
    float rate[kLaneStates];  // A log2(e)

    CKPD_DEVICE explicit Lane(const ckpd_scan& s) : s(s) {
        each_state([&](int n) { rate[n] = s.A[state_at(0, n)] * kLog2e; });
    }

    template <typename Body>
    static CKPD_DEVICE void each_state(Body body) {
        CKPD_UNROLL for (int n = 0; n < kLaneStates; ++n) body(n);
    }

    template <typename Body>
    static CKPD_DEVICE void each_step(Body body) {
        CKPD_UNROLL for (int t = 0; t < kLaneSteps; ++t) body(t);
    }

    CKPD_DEVICE int64_t state_at(int64_t slice, int n) const {
        return channel_row(s, slice, group, first_state + n) + channel;
    }

    // Zeros if there is no such buffer.
    CKPD_DEVICE void read_state(const float* from, float (&to)[kLaneStates]) const {
        each_state([&](int n) { to[n] = from && active ? from[state_at(segment.index, n)] : 0.f; });
    }

    CKPD_DEVICE void write_state(float* to, const float (&from)[kLaneStates]) const {
        if (to && active) each_state([&](int n) { to[state_at(segment.index, n)] = from[n]; });
    }

    CKPD_DEVICE Tokens row(const ckpd_view& view) const {
        T* data = view.data ? static_cast<T*>(view.data) + offset(view, segment.batch, 0, group, channel) : nullptr;
        return {data, unsigned(view.token * sizeof(T))};
    }

    // This thread's part of a chunk of B or C. Past the end it keeps what it had.
    CKPD_DEVICE void fetch(const float* states, int first, Quad& to) const {
        const unsigned stride = s.groups * s.padded_states * sizeof(float);
        const char* from = reinterpret_cast<const char*>(states + quad_at) + uint64_t(stride) * unsigned(first);
        if (first < quad_end) to = *reinterpret_cast<const Quad*>(from);
    }

    static CKPD_DEVICE void stage(StateQuads& to, const Quad& part) { to[threadIdx.x / 4][threadIdx.x % 4] = part; }

    template <bool kWhole = false>
    CKPD_DEVICE void steps(const Chunk& delta, int first, float (&to)[kLaneSteps]) const {
        each_step([&](int t) { to[t] = delta[t] + bias; });
        if (s.softplus) each_step([&](int t) { to[t] = softplus(to[t]); });
        if (!kWhole) each_step([&](int t) { to[t] = (kPacked ? t / 4 * 4 : t) < end - first ? to[t] : 0.f; });
    }

    // Takes h through the chunks before `stop`. Calls before(first) at the start of each, and returns the steps' sum.
    // kWhole promises that none of them passes the end.
    template <bool kWhole, typename Before>
    CKPD_DEVICE float sweep(StateQuads& shared_B, int stop, float (&h)[kLaneStates], Before before) const {
        const Tokens u_row = row(s.u), delta_row = row(s.delta);
        Chunk u, delta;
        Quad B{};
        const auto load = [&](int first) {
            u_row.read(first, end - first, u), delta_row.read(first, end - first, delta), fetch(s.B, first, B);
        };
        load(segment.begin);
        float span = 0.f;
        CKPD_ROLLED for (int first = segment.begin; first < stop; first += kLaneSteps) {
            before(first);
            float step[kLaneSteps], drive[kLaneSteps];
            steps<kWhole>(delta, first, step);
            each_step([&](int t) { drive[t] = step[t] * u[t], span += step[t]; });
            stage(shared_B, B);
            load(first + kLaneSteps);
            __syncthreads();
            each_step([&](int t) {
                each_state([&](int n) {
                    h[n] = fmaf(exp2f(step[t] * rate[n]), h[n], drive[t] * shared_B[t][n / 4].at[n % 4]);
                });
            });
            __syncthreads();
        }
        return span;
    }
};

}  // namespace
