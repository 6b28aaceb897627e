// A tile is up to 64 channels of one sequence. Channels lie along vector lanes, so that B and C are scalars and any
// number of states fills the vectors. This file moves a tile's chunks between strided tensors and dense buffers.
#pragma once

#include "kernels.h"
#include "simd.h"

namespace {

constexpr int kVectors = kTileChannels / kLanes;

using Chunk = Vec[kVectors][kChunkSteps];
using Row = Vec[kVectors];  // one value for each channel

class Tile {
public:
    const ckpd_scan& scan;
    const int64_t batch, group, first_channel, channels;
    const int vectors;
    Row skip, bias;

    // The current chunk.
    int steps;
    int tokens[kChunkSteps];
    const float *B[kChunkSteps], *C[kChunkSteps];
    Chunk u, logit, step, drive;  // step = softplus(logit), drive = step u

    Tile(const ckpd_scan& s, int64_t batch, int64_t group, int64_t index)
        : scan(s), batch(batch), group(group), first_channel(index * kTileChannels),
          channels(lesser(kTileChannels, s.channels - first_channel)), vectors(ceil_div(channels, kLanes)) {
        read_row(s.D + group * s.channels, skip);
        read_row(s.bias + group * s.channels, bias);
    }

    // Whether an earlier order of the grid has already written the outputs that the orders share.
    bool follows() const { return scan.height && group; }

    void read_row(const float* from, Row& to) const {
        for (int v = 0; v < vectors; ++v) to[v] = load(from + channel(v), lanes(v));
    }

    void write_row(float* to, const Row& from, bool add) const {
        for (int v = 0; v < vectors; ++v) put(to + channel(v), from[v], lanes(v), 1, add);
    }

    // A log2(e), one row for each state.
    void read_rates(Row* rates) const {
        for (int64_t n = 0; n < scan.padded_states; ++n) {
            read_row(scan.A + channel_row(scan, 0, group, n), rates[n]);
            for (int v = 0; v < vectors; ++v) rates[n][v] *= kLog2e;
        }
    }

    void enter_chunk(int64_t index) {
        steps = lesser(kChunkSteps, scan.length - index * kChunkSteps);
        for (int t = 0; t < steps; ++t) {
            tokens[t] = token_at(scan, group, index * kChunkSteps + t);
            B[t] = scan.B + state_row(scan, batch, tokens[t], group);
            C[t] = scan.C + state_row(scan, batch, tokens[t], group);
        }
        read(scan.u, u);
        read(scan.delta, logit);
        each([&](int v, int t) {
            logit[v][t] += bias[v];
            step[v][t] = scan.softplus ? softplus(logit[v][t]) : logit[v][t];
            drive[v][t] = step[v][t] * u[v][t];
        });
    }

    template <typename Body>
    void each(Body body) const {
        for (int v = 0, count = steps; v < vectors; ++v)
            for (int t = 0; t < count; ++t) body(v, t);
    }

    void read(const ckpd_view& view, Chunk& to) const {
        for (int v = 0; v < vectors; ++v) {
            const float* from = origin(view, v);
            if (transposable(view, v)) {
                for (int t = 0; t < kChunkSteps; t += kLanes) {
                    for (int i = 0; i < kLanes; ++i) to[v][t + i] = load(from + i * view.channel + tokens[t]);
                    transpose(to[v] + t);
                }
            } else {
                for (int t = 0; t < steps; ++t) to[v][t] = load(from + tokens[t] * view.token, lanes(v), view.channel);
            }
        }
    }

    // May leave `from` transposed.
    void write(const ckpd_view& view, Chunk& from, bool add = false) const {
        for (int v = 0; v < vectors; ++v) {
            float* to = origin(view, v);
            if (transposable(view, v)) {
                for (int t = 0; t < kChunkSteps; t += kLanes) {
                    transpose(from[v] + t);
                    for (int i = 0; i < kLanes; ++i) put(to + i * view.channel + tokens[t], from[v][t + i], kLanes, 1, add);
                }
            } else {
                for (int t = 0; t < steps; ++t) put(to + tokens[t] * view.token, from[v][t], lanes(v), view.channel, add);
            }
        }
    }

private:
    int64_t channel(int v) const { return first_channel + v * kLanes; }
    int64_t lanes(int v) const { return channels - v * kLanes; }

    float* origin(const ckpd_view& view, int v) const {
        return static_cast<float*>(view.data) + offset(view, batch, 0, group, channel(v));
    }

    // Channels-first tensors move in whole squares.
    bool transposable(const ckpd_view& view, int v) const {
        return view.token == 1 && !scan.height && steps == kChunkSteps && lanes(v) >= kLanes;
    }

    static void put(float* to, Vec value, int64_t count, int64_t stride, bool add) {
        add ? add_to(to, value, count, stride) : store(to, value, count, stride);
    }
};

// Takes states n to n + kStateBlock of one vector through the chunk, showing `visit` each (t, decays, new states).
template <typename Visit>
inline void advance(const Tile& tile, int v, int64_t n, const Row* rates, const Row* from, Row* to, Visit visit) {
    Vec rate[kStateBlock], h[kStateBlock];
    for (int i = 0; i < kStateBlock; ++i) rate[i] = rates[n + i][v], h[i] = from[n + i][v];
    for (int t = 0, steps = tile.steps; t < steps; ++t) {
        const Vec step = tile.step[v][t], drive = tile.drive[v][t];
        const float* B = tile.B[t] + n;
        Vec decay[kStateBlock];
        for (int i = 0; i < kStateBlock; ++i) {
            decay[i] = exp2(step * rate[i]);
            h[i] = decay[i] * h[i] + drive * B[i];
        }
        visit(t, decay, h);
    }
    if (to)
        for (int i = 0; i < kStateBlock; ++i) to[n + i][v] = h[i];
}

}  // namespace
