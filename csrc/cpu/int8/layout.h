// Where things lie in the packed weights and in the workspace, and the tasks of each instruction set.
#pragma once

#include "../../common.h"
#include "int8.h"

constexpr int kPanel = 16;      // output channels that are packed together, four inputs of each in a cache line
constexpr int kBlock = 32;      // inputs over which AVX2 sums in 16 bits
constexpr int kTaskRows = 96;   // a multiple of every tile's height; their bytes stay in the L2 cache
constexpr int kTaskColumns = 32;  // a task's output channels are a multiple of this

namespace {

inline int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }

struct Layout {
    const int64_t inputs, outputs, rank, tile_rows, rows;  // all padded
    // A row's two coordinates in the basis are applied as two more ranks.
    const int64_t depth, low_row;
    // A panel: its weights, then what undoes the inputs' offset in each block and in the whole sum, then its scales.
    const int64_t block_starts, sum_starts, scales, panel_bytes;
    // The workspace. The extra cache line keeps a tile's rows out of each other's cache sets.
    const int64_t row_bytes, row_scales, low, a, b, bias, scratch, scratch_bytes, bytes;

    explicit Layout(const ckpd_int8& c)
        : inputs(round_up(c.inputs, 64)), outputs(round_up(c.outputs, kTaskColumns)),
          rank(round_up(c.rank, c.isa >= CKPD_INT8_AVX512_VNNI ? 16 : 8)),
          tile_rows(c.isa == CKPD_INT8_AMX ? 32 : c.isa == CKPD_INT8_AVX512_VNNI ? 8 : 6),
          rows(round_up(c.rows, tile_rows)),
          depth(c.rank + (c.basis ? 2 : 0)), low_row(rank + 2),
          block_starts(inputs * kPanel), sum_starts(block_starts + inputs / kBlock * 64), scales(sum_starts + 64),
          panel_bytes(scales + 64),
          row_bytes(inputs | 64), row_scales(rows * row_bytes), low(row_scales + round_up(4 * rows, 64)),
          a(low + round_up(4 * rows * low_row, 64)), b(a + 4 * inputs * rank), bias(b + 4 * outputs * depth),
          scratch(bias + 4 * outputs), scratch_bytes(4 * inputs * (c.keep_x ? 8 : 1)), bytes(scratch + c.threads * scratch_bytes) {}
};

template <typename T>
inline T* at(uint8_t* base, int64_t bytes) {
    return reinterpret_cast<T*>(base + bytes);
}

}  // namespace

struct Span {
    int64_t first, end;
};

struct Int8Kernels {
    void (*pack)(const ckpd_int8& call, int64_t panel, int thread);
    void (*arrange)(const ckpd_int8& call);  // A, B and the bias, in the order that the tiles read them
    void (*quantize)(const ckpd_int8& call, Span rows, int thread);
    void (*multiply)(const ckpd_int8& call, Span rows, Span columns);
    bool (*is_flat)(const ckpd_int8& call, int64_t group);
    void (*factor)(const ckpd_factor& call, Span columns);
    uint64_t (*checksum)(const uint8_t* data, Span bytes);  // from a multiple of 32
};
