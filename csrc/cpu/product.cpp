// Sums of outer products of rows on CPUs. Compiled once for each instruction set, in namespace CKPD_ISA.
//
// Row-major rows are already what an outer-product kernel wants, so packing only gathers each panel's columns. With
// AVX-512 BF16, a lane holds one column of two bf16 rows, and one instruction adds both products in float32.
#include "kernels.h"
#include "simd.h"

namespace {

constexpr int kPanelVectors = 3, kPanel = kPanelVectors * kLanes;
constexpr int kSliver = kLanes == 16 ? 8 : 4;  // output rows in registers: 24 of 32 vectors, or 12 of 16
static_assert(kPanel == product_panel(kLanes == 16 ? CKPD_AVX512 : kLanes == 8 ? CKPD_AVX2 : CKPD_PORTABLE));

using Halves = uint16_t __attribute__((vector_size(2 * kLanes)));

// A vector's worth of one row as float32, zero outside the matrix.
Vec read(const ckpd_product& p, const ckpd_matrix& m, int64_t row, int64_t column) {
    const int64_t count = row < p.rows ? m.columns - column : 0, at = row * m.row + column * m.column;
    if (count <= 0) return Vec{};
    if (p.dtype == CKPD_FLOAT32) return load(static_cast<const float*>(m.data) + at, count, m.column);
    const uint16_t* from = static_cast<const uint16_t*>(m.data) + at;
    Halves halves{};
    if (count >= kLanes && m.column == 1)
        memcpy(&halves, from, sizeof halves);
    else
        for (int i = 0; i < lesser(count, kLanes); ++i) halves[i] = from[i * m.column];
    return Vec(__builtin_convertvector(halves, Bits) << 16);
}

// Packs one line of every panel, and returns the squares of its values.
Vec pack_line(const ckpd_product& p, const ckpd_matrix& m, int64_t row, float* line, int64_t panel_floats) {
    const float scale = p.scale && row < p.rows ? p.scale[row / p.rows_per_scale] : 1.f;
    Vec squares[kPanelVectors]{};
    int64_t first = 0;
    if (p.dtype == CKPD_FLOAT32 && m.column == 1 && row < p.rows)
        for (const float* from = static_cast<const float*>(m.data) + row * m.row; first + kPanel <= m.columns;
             first += kPanel, line += panel_floats)
            for (int v = 0; v < kPanelVectors; ++v) {
                const Vec value = load(from + first + v * kLanes) * scale;
                squares[v] += value * value;
                store(line + v * kLanes, value);
            }
    for (; first < m.columns; first += kPanel, line += panel_floats)
        for (int v = 0; v < kPanelVectors; ++v) {
            Vec value = read(p, m, row, first + v * kLanes) * scale;
            squares[v] += value * value;
            if (p.paired) {
                const Vec next = read(p, m, row + 1, first + v * kLanes);
                squares[v] += next * next;
                value = Vec(Bits(value) >> 16 | Bits(next));
            }
            store(line + v * kLanes, value);
        }
    return squares[0] + squares[1] + squares[2];
}

void prefetch(const float* line) { __builtin_prefetch(reinterpret_cast<void*>(uintptr_t(line) + 12 * kPanel * sizeof(float))); }

template <bool kPaired>
void multiply(const float* left, const float* right, int64_t lines, float* tile, int64_t stride, bool first) {
    for (int top = 0; top < kPanel; top += kSliver) {
        Vec sums[kSliver][kPanelVectors]{};
        for (int i = 0; i < kSliver; ++i)
            for (int v = 0; v < kPanel; v += 16) __builtin_prefetch(tile + (top + i) * stride + v, 1);
#pragma GCC unroll 4
        for (int64_t k = 0; k < lines; ++k) {
            // A panel of AVX-512 vectors is larger than the L1 cache. Past the last line this fetches the next panel.
            if constexpr (kLanes == 16) {
                for (int v = 0; v < kPanelVectors; ++v) prefetch(right + k * kPanel + v * kLanes);
                prefetch(left + k * kPanel + top);
            }
            Vec b[kPanelVectors];
            for (int v = 0; v < kPanelVectors; ++v) b[v] = load(right + k * kPanel + v * kLanes);
#pragma GCC unroll 8
            for (int i = 0; i < kSliver; ++i) {
                uint32_t bits;  // as an integer: a pair of bf16 values must not pass through float arithmetic
                memcpy(&bits, left + k * kPanel + top + i, sizeof bits);
                const Vec a = Vec(bits + Bits{});
                for (int v = 0; v < kPanelVectors; ++v) {
#ifdef __AVX512F__
                    if constexpr (kPaired) {
                        Vec sum = sums[i][v];
                        asm("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b[v]));
                        sums[i][v] = sum;
                        continue;
                    }
#endif
                    sums[i][v] += a * b[v];
                }
            }
        }
#pragma GCC unroll 8
        for (int i = 0; i < kSliver; ++i)
            for (int v = 0; v < kPanelVectors; ++v) {
                float* to = tile + (top + i) * stride + v * kLanes;
                store(to, first ? sums[i][v] : sums[i][v] + load(to));
            }
    }
}

// Adds a finished tile to the output at (top, left); `mirrored`, its transpose at (left, top).
void add_tile(const ckpd_product& p, const float* tile, int64_t top, int64_t left, bool mirrored) {
    const int64_t height = (p.y.data ? p.y : p.x).columns;
    for (int r = 0; r < kPanel; r += kLanes)
        for (int c = 0; c < kPanel; c += kLanes) {
            Vec block[kLanes];
            for (int i = 0; i < kLanes; ++i) block[i] = load(tile + (r + i) * kPanel + c);
            if (mirrored) transpose(block);
            const int64_t row = mirrored ? left + c : top + r, column = mirrored ? top + r : left + c;
            const int64_t count = p.x.columns - column;
            for (int i = 0; count > 0 && i < lesser(kLanes, height - row); ++i) {
                float* to = static_cast<float*>(p.out.data) + (row + i) * p.out.row + column * p.out.column;
                store(to, block[i] + load(to, count, p.out.column), count, p.out.column);
            }
        }
}

}  // namespace

void CKPD_ISA::product_pack(const ckpd_product& p, int64_t first_row, int64_t task) {
    const ProductLayout layout(p);
    Vec squares{};
    for (int64_t line = task * kPackLines; line < (task + 1) * kPackLines; ++line) {
        const int64_t row = first_row + line * layout.rows_per_line;
        squares += pack_line(p, p.x, row, p.workspace + layout.packed_x + line * kPanel, layout.panel_floats);
        if (p.y.data) pack_line(p, p.y, row, p.workspace + layout.packed_y + line * kPanel, layout.panel_floats);
    }
    for (int i = 0; i < kLanes; ++i) p.squares[task] += squares[i];
}

void CKPD_ISA::product_multiply(const ckpd_product& p, int64_t first_row, int64_t task) {
    const ProductLayout layout(p);
    constexpr int kSide = kSquare / kPanel;
    const int64_t top = task / layout.x_squares * kSide, left = task % layout.x_squares * kSide;
    const auto kernel = p.paired ? multiply<true> : multiply<false>;
    for (int64_t j = left; j < lesser(left + kSide, layout.x_panels); ++j)
        for (int64_t i = top; i < lesser(top + kSide, p.y.data ? layout.y_panels : j + 1); ++i) {
            const float* y = p.workspace + layout.packed_y + i * layout.panel_floats;
            const float* x = p.workspace + layout.packed_x + j * layout.panel_floats;
            if (layout.direct) {
                float* out = static_cast<float*>(p.out.data) + (i * p.out.row + j) * kPanel;
                kernel(y, x, layout.lines(first_row), out, p.out.row, false);
                continue;
            }
            const int64_t index = p.y.data ? j * layout.y_panels + i : j * (j + 1) / 2 + i;
            float* tile = p.workspace + layout.tiles + index * kPanel * kPanel;
            kernel(y, x, layout.lines(first_row), tile, kPanel, first_row == 0);
            if (first_row + layout.chunk_rows < p.rows) continue;
            add_tile(p, tile, i * kPanel, j * kPanel, false);
            if (!p.y.data && i != j) add_tile(p, tile, i * kPanel, j * kPanel, true);
        }
}
