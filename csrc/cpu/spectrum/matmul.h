// A float64 product of float32 or float64 matrices, which skips what a triangle does not need. Part of reduction.cpp.
//
// Both operands are packed into panels, and widened as they are, so no float64 copy of a weight is ever made.
#pragma once

#include "doubles.h"
#include "spectrum.h"

namespace {

// A patch of the result stays in registers.
constexpr int kPatchRows = kWidth == 8 ? 8 : 4, kPatchVectors = 3, kPatchColumns = kPatchVectors * kWidth;
static_assert(kBandRows % kPatchRows == 0 && kBandRows % kPatchColumns == 0, "bands hold whole patches");

// Lines first..end of `from`, as panels of (depth, kSide), with zeros past its last line.
template <int kSide, typename T>
void pack_as(const ckpd_operand& from, int64_t first, int64_t end, int64_t start, int64_t depth, double* to) {
    for (int64_t line = first; line < end; line += kSide, to += kSide * depth) {
        const T* origin = static_cast<const T*>(from.data) + line * from.line + start * from.step;
        const int count = lesser(kSide, end - line);
        if (count == kSide && from.line == 1) {
            for (int64_t k = 0; k < depth; ++k)
                for (int i = 0; i < kSide; ++i) to[k * kSide + i] = origin[k * from.step + i];
        } else {
            for (int i = 0; i < kSide; ++i)
                for (int64_t k = 0; k < depth; ++k)
                    to[k * kSide + i] = i < count ? origin[i * from.line + k * from.step] : 0;
        }
    }
}

template <int kSide>
void pack_panels(const ckpd_operand& from, int64_t first, int64_t end, int64_t start, int64_t depth, double* to) {
    (from.single ? pack_as<kSide, float> : pack_as<kSide, double>)(from, first, end, start, depth, to);
}

inline void add_patch(double* left, double* right, int64_t depth, double* out, int64_t stride, int rows, int columns) {
    Doubles sums[kPatchRows][kPatchVectors]{};
    for (int i = 0; i < rows; ++i)
        for (int j = 0; j < columns; j += 8) __builtin_prefetch(out + i * stride + j, 1);
    for (int64_t k = 0; k < depth; ++k, left += kPatchRows, right += kPatchColumns)
#pragma GCC unroll 8
        for (int i = 0; i < kPatchRows; ++i)
#pragma GCC unroll 3
            for (int v = 0; v < kPatchVectors; ++v) sums[i][v] += left[i] * at(right + v * kWidth);
    alignas(64) double patch[kPatchRows][kPatchColumns];
#pragma GCC unroll 8
    for (int i = 0; i < kPatchRows; ++i)
#pragma GCC unroll 3
        for (int v = 0; v < kPatchVectors; ++v) at(patch[i] + v * kWidth) = sums[i][v];
    for (int i = 0; i < rows; ++i)
        if (columns == kPatchColumns) {
            for (int j = 0; j < kPatchColumns; ++j) out[i * stride + j] += patch[i][j];
        } else {
            for (int j = 0; j < columns; ++j) out[i * stride + j] += patch[i][j];
        }
}

}  // namespace

void CKPD_ISA::matmul_pack(const ckpd_matmul& m, int64_t start, int64_t band) {
    const int64_t first = band * kBandRows, depth = lesser(kDepth, m.inner - start);
    pack_panels<kPatchColumns>(m.right, first, lesser(first + kBandRows, m.columns), start, depth,
                               m.workspace + first * depth);
}

void CKPD_ISA::matmul_band(const ckpd_matmul& m, int64_t start, int64_t band, double* panels) {
    const int64_t first = band * kBandRows, end = lesser(first + kBandRows, m.rows);
    const int64_t depth = lesser(kDepth, m.inner - start);
    if (m.upper_left && first >= start + depth) return;
    pack_panels<kPatchRows>(m.left, first, end, start, depth, panels);
    for (int64_t column = 0; column < (m.lower_only ? end : m.columns); column += kPatchColumns)
        for (int64_t row = first; row < end; row += kPatchRows)
            if (!m.lower_only || column < row + kPatchRows)
                add_patch(panels + (row - first) * depth, m.workspace + column * depth, depth,
                          m.out + row * m.columns + column, m.columns, lesser(kPatchRows, end - row),
                          lesser(kPatchColumns, m.columns - column));
}
