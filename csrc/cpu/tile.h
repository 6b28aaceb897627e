// A tile is up to 64 channels of one sequence, with the channels along vector lanes. This file moves its chunks of
// 16 steps between strided tensors and dense buffers.
#pragma once

#include "kernels.h"
#include "simd.h"

namespace {

constexpr int kVectors = kTileChannels / kLanes;

using Chunk = Vec[kVectors][kChunkSteps];
using Row = Vec[kVectors];  // one value for each channel

class Tile {
public:
    const int64_t batch, group, first_channel, channels, length;
    const int vectors;

    // The current chunk.
    int steps;
    int tokens[kChunkSteps];

    Tile(int64_t batch, int64_t group, int64_t index, int64_t all_channels, int64_t length)
        : batch(batch), group(group), first_channel(index * kTileChannels),
          channels(lesser(kTileChannels, all_channels - first_channel)), length(length),
          vectors(ceil_div(channels, kLanes)) {}

    template <typename Order>
    void seek(int64_t chunk, Order token_at_step) {
        steps = lesser(kChunkSteps, length - chunk * kChunkSteps);
        whole_run = steps == kChunkSteps;
        for (int t = 0; t < steps; ++t) {
            tokens[t] = token_at_step(chunk * kChunkSteps + t);
            whole_run &= tokens[t] == tokens[0] + t;
        }
    }

    template <typename Body>
    void each(Body body) const {
        for (int v = 0, count = steps; v < vectors; ++v)
            for (int t = 0; t < count; ++t) body(v, t);
    }

    void read_row(const float* from, Row& to) const {
        for (int v = 0; v < vectors; ++v) to[v] = load(from + channel(v), lanes(v));
    }

    void write_row(float* to, const Row& from, bool add) const {
        for (int v = 0; v < vectors; ++v) put(to + channel(v), from[v], add, lanes(v));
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
                    for (int i = 0; i < kLanes; ++i) put(to + i * view.channel + tokens[t], from[v][t + i], add);
                }
            } else {
                for (int t = 0; t < steps; ++t)
                    put(to + tokens[t] * view.token, from[v][t], add, lanes(v), view.channel);
            }
        }
    }

private:
    bool whole_run;  // the chunk is kChunkSteps consecutive tokens

    int64_t channel(int v) const { return first_channel + v * kLanes; }
    int64_t lanes(int v) const { return channels - v * kLanes; }

    float* origin(const ckpd_view& view, int v) const {
        return static_cast<float*>(view.data) + offset(view, batch, 0, group, channel(v));
    }

    // Channels-first tensors move in whole squares.
    bool transposable(const ckpd_view& view, int v) const { return view.token == 1 && whole_run && lanes(v) >= kLanes; }

    static void put(float* to, Vec value, bool add, int64_t count = kLanes, int64_t stride = 1) {
        store(to, add ? load(to, count, stride) + value : value, count, stride);
    }
};

}  // namespace
