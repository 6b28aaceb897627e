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
Vec pack_line(const ckpd_product& p, const ckpd_matrix& m, int64_t row, float* line) {
    const float scale = p.scale && row < p.rows ? p.scale[row / p.rows_per_scale] : 1.f;
    Vec squares{};
    for (int64_t first = 0; first < m.columns; first += kPanel, line += kPanelLines * kPanel)
        for (int v = 0; v < kPanel; v += kLanes) {
            Vec value = read(p, m, row, first + v) * scale;
            squares += value * value;
            if (p.paired) {
                const Vec next = read(p, m, row + 1, first + v);
                squares += next * next;
                value = Vec(Bits(value) >> 16 | Bits(next));
            }
            store(line + v, value);
        }
    return squares;
}

template <bool kPaired>
void multiply(const float* left, const float* right, int64_t lines, float* tile, bool first) {
    for (int top = 0; top < kPanel; top += kSliver) {
        Vec sums[kSliver][kPanelVectors]{};
        for (int64_t k = 0; k < lines; ++k) {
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
                float* to = tile + (top + i) * kPanel + v * kLanes;
                store(to, first ? sums[i][v] : sums[i][v] + load(to));
            }
    }
}

}  // namespace

void CKPD_ISA::product_pack(const ckpd_product& p, int64_t first_row, int64_t task) {
    const ProductLayout layout(p);
    Vec squares{};
    for (int64_t line = task * kPackLines; line < (task + 1) * kPackLines; ++line) {
        const int64_t row = first_row + line * layout.rows_per_line;
        squares += pack_line(p, p.x, row, p.workspace + layout.packed_x + line * kPanel);
        if (p.y.data) pack_line(p, p.y, row, p.workspace + layout.packed_y + line * kPanel);
    }
    for (int i = 0; i < kLanes; ++i) p.squares[task] += squares[i];
}

void CKPD_ISA::product_multiply(const ckpd_product& p, int64_t first_row, int64_t task) {
    const ProductLayout layout(p);
    const int64_t i = task / layout.x_panels, j = task % layout.x_panels;
    if (!p.y.data && j < i) return;
    float* tile = p.workspace + layout.tiles + task * kPanel * kPanel;
    (p.paired ? multiply<true> : multiply<false>)(p.workspace + layout.packed_y + i * kPanelLines * kPanel,
                                                  p.workspace + layout.packed_x + j * kPanelLines * kPanel,
                                                  layout.lines(first_row), tile, first_row == 0);
    if (first_row + layout.chunk_rows < p.rows) return;

    const int64_t height = lesser(kPanel, (p.y.data ? p.y : p.x).columns - i * kPanel);
    const int64_t width = lesser(kPanel, p.x.columns - j * kPanel);
    float* out = static_cast<float*>(p.out.data);
    for (int64_t r = 0; r < height; ++r)
        for (int64_t c = 0; c < width; ++c)
            out[(i * kPanel + r) * p.out.row + (j * kPanel + c) * p.out.column] += tile[r * kPanel + c];
    if (p.y.data || i == j) return;
    for (int64_t c = 0; c < width; ++c)
        for (int64_t r = 0; r < height; ++r)
            out[(j * kPanel + c) * p.out.row + (i * kPanel + r) * p.out.column] += tile[r * kPanel + c];
}
