// The int8 linear layer's tasks, compiled once for each instruction set. Every row takes the same steps in the same
// order, so its result does not depend on the rows beside it or on the number of threads.
#include "checksum.h"
#include "factor.h"
#include "rounding.h"
#include "tiles.h"

namespace {

constexpr int kColumns = 2 * kLanes;
constexpr float kFlatShare = 0.9f;

float* scratch_of(const ckpd_int8& c, const Layout& l, int thread) {
    return at<float>(c.workspace, l.scratch + thread * l.scratch_bytes);
}

void pack(const ckpd_int8& c, int64_t number, int thread) {
    const Layout l(c);
    uint8_t* panel = c.packed + number * l.panel_bytes;
    float* values = scratch_of(c, l, thread);
    uint8_t* bytes = reinterpret_cast<uint8_t*>(values);
    memset(panel, 0, l.panel_bytes);
    for (int64_t column = 0; column < lesser(kPanel, c.outputs - number * kPanel); ++column) {
        const float* weights = c.x + (number * kPanel + column) * c.x_row;
        float coordinates[2] = {};
        at<float>(panel, l.scales)[column] = round_row<true>(c, weights, values, bytes, l.inputs, coordinates);
        for (int i = 0; c.basis && i < 2; ++i) c.shifts[i * c.outputs + number * kPanel + column] = coordinates[i];
        for (int64_t k = 0; k < l.inputs; k += 4) {
            const uint32_t signed_bytes = four_bytes(bytes + k) ^ 0x80808080u;
            memcpy(panel + k * kPanel + 4 * column, &signed_bytes, 4);
        }
    }
    // Inputs carry an offset of 128, so each sum starts at -128 times its weights.
    for (int half = 0; half < 2; ++half) {
        const __m256i* w = at<__m256i>(panel, 0) + half;
        __m256i total{};
        for (int64_t block = 0; block < l.inputs / kBlock; ++block) {
            __m256i sum{};
            for (int k = 0; k < kBlock; k += 4, w += 2) {
                sum = _mm256_sub_epi16(sum, _mm256_maddubs_epi16(_mm256_set1_epi8(1), *w));
            }
            at<__m256i>(panel, l.block_starts)[2 * block + half] = _mm256_slli_epi16(sum, 7);
            total = _mm256_add_epi32(total, _mm256_madd_epi16(sum, _mm256_set1_epi16(128)));
        }
        at<__m256i>(panel, l.sum_starts)[half] = total;
    }
}

// Copies a (rows, columns) matrix into dense rows of `width`, padded with zeros.
void gather(float* to, int64_t width, const float* from, int64_t rows, int64_t columns, int64_t row, int64_t column) {
    int64_t i = 0;
    for (; row == 1 && columns >= width && i + kLanes <= rows; i += kLanes) {
        for (int64_t j = 0; j < width; j += kLanes) {
            Vec square[kLanes];
            for (int k = 0; k < kLanes; ++k) square[k] = load(from + i + (j + k) * column);
            transpose(square);
            for (int k = 0; k < kLanes; ++k) store(to + (i + k) * width + j, square[k]);
        }
    }
    for (; i < rows; ++i) {
        for (int64_t j = 0; j < width; j += kLanes) {
            store(to + i * width + j, j < columns ? load(from + i * row + j * column, columns - j, column) : Vec{});
        }
    }
}

void arrange(const ckpd_int8& c) {
    const Layout l(c);
    float *a = at<float>(c.workspace, l.a), *b = at<float>(c.workspace, l.b), *bias = at<float>(c.workspace, l.bias);
    for (int64_t j = 0; j < l.rank; j += kColumns) {
        const int64_t width = lesser(kColumns, l.rank - j);
        gather(a + j * l.inputs, width, c.a + j * c.a_row, c.inputs, c.rank - j, c.a_column, c.a_row);
    }
    for (int64_t j = 0; j < c.outputs; j += kColumns) {
        float* panel = b + j * l.depth;
        if (c.rank) gather(panel, kColumns, c.b + j * c.b_row, c.rank, c.outputs - j, c.b_column, c.b_row);
        if (c.basis) gather(panel + c.rank * kColumns, kColumns, c.shifts + j, 2, c.outputs - j, c.outputs, 1);
    }
    for (int64_t j = 0; j < l.outputs; ++j) bias[j] = c.bias && j < c.outputs ? c.bias[j] : 0.f;
}

// sums += rows (kFloatRows, depth) times panel (depth, kVectors * kLanes).
template <int kVectors>
inline void add_float_tile(Vec (&sums)[kFloatRows][kVectors], const float* const* rows, const float* panel, int64_t depth) {
#pragma GCC unroll 2
    for (int64_t k = 0; k < depth; ++k, panel += kVectors * kLanes) {
#pragma GCC unroll 8
        for (int r = 0; r < kFloatRows; ++r) {
            for (int v = 0; v < kVectors; ++v) sums[r][v] += rows[r][k] * load(panel + v * kLanes);
        }
    }
}

template <int kVectors>
void project(const float* const* rows, const float* panel, int64_t depth, float* low, int64_t low_row) {
    Vec sums[kFloatRows][kVectors];
#pragma GCC unroll 8
    for (int r = 0; r < kFloatRows; ++r) {
        for (int v = 0; v < kVectors; ++v) sums[r][v] = Vec{};
    }
    add_float_tile(sums, rows, panel, depth);
#pragma GCC unroll 8
    for (int r = 0; r < kFloatRows; ++r) {
        for (int v = 0; v < kVectors; ++v) store(low + r * low_row + v * kLanes, sums[r][v]);
    }
}

// Rounds the rows, and takes x A^T while they are in the cache. Rows past the last repeat it.
void quantize(const ckpd_int8& c, Span span, int thread) {
    const Layout l(c);
    float* values = scratch_of(c, l, thread);
    for (int64_t first = span.first; first < span.end; first += kFloatRows) {
        const float* rows[kFloatRows];
        float coordinates[kFloatRows][2] = {};
        for (int r = 0; r < kFloatRows; ++r) {
            rows[r] = c.x + lesser(first + r, c.rows - 1) * c.x_row;
            uint8_t* bytes = c.workspace + (first + r) * l.row_bytes;
            at<float>(c.workspace, l.row_scales)[first + r] = round_row<false>(c, rows[r], values, bytes, l.inputs, coordinates[r]);
        }
        for (int r = 0; c.keep_x && r < kFloatRows; ++r) {
            const uint8_t* keep = c.keep_x + lesser(first + r, c.rows - 1) * c.inputs;
            for (int64_t k = 0, inputs = c.inputs; k < inputs; k += kLanes) {
                store(values + r * l.inputs + k, load(rows[r] + k, inputs - k) * load(keep + k, inputs - k));
            }
            rows[r] = values + r * l.inputs;
        }
        float* low = at<float>(c.workspace, l.low) + first * l.low_row;
        for (int64_t j = 0; j < l.rank; j += kColumns) {
            const float* panel = at<float>(c.workspace, l.a) + j * l.inputs;
            (l.rank - j < kColumns ? project<1> : project<2>)(rows, panel, c.inputs, low + j, l.low_row);
        }
        for (int r = 0; r < kFloatRows; ++r) memcpy(low + r * l.low_row + c.rank, coordinates[r], 8);
        for (int64_t r = 0; c.rank && r < lesser(kFloatRows, c.rows - first); ++r) {
            memcpy(c.low + (first + r) * c.rank, low + r * l.low_row, 4 * c.rank);
        }
    }
}

// Whether a few rows from all over the group differ little beside their size. Rounding would drown what tells them
// apart. ckpd_fast/ops/int8/reference.py has the same rule.
bool is_flat(const ckpd_int8& c, int64_t group) {
    const Layout l(c);
    const int64_t count = lesser(c.group, 8);
    const uint8_t* bytes[8];
    float scales[8], peak = 0.f;
    for (int64_t i = 0; i < count; ++i) {
        const int64_t row = group * c.group + i * c.group / count;
        bytes[i] = c.workspace + row * l.row_bytes, scales[i] = at<float>(c.workspace, l.row_scales)[row];
        peak = scales[i] > peak ? scales[i] : peak;
    }
    for (int64_t i = 0; i < count; ++i) scales[i] /= peak;
    Vec squares{}, common{};
    for (int64_t k = 0; k < l.inputs; k += kLanes) {
        Vec sum{};
        for (int64_t i = 0; i < count; ++i) {
            const Vec v = (load(bytes[i] + k) - 128.f) * scales[i];
            sum += v, squares += v * v;
        }
        common += sum * sum;
    }
    float excess = 0.f;
    for (int i = 0; i < kLanes; ++i) excess += common[i] - kFlatShare * count * squares[i];
    return excess > 0.f;
}

// From integer sums to outputs: both scales, the bias and the low-rank term.
template <bool kMasked>
inline void finish(const ckpd_int8& c, const Layout& l, const Ints (*sums)[2], const Vec* scales, int64_t row, int64_t column) {
    const float *row_scales = at<float>(c.workspace, l.row_scales) + row, *bias = at<float>(c.workspace, l.bias) + column;
    const auto frozen = [&](int r, int v) {
        return __builtin_convertvector(sums[r][v], Vec) * scales[v] * row_scales[r] + load(bias + v * kLanes);
    };
    Vec y[kFloatRows][2];
    const float* low[kFloatRows];
#pragma GCC unroll 8
    for (int r = 0; r < kFloatRows; ++r) {
        for (int v = 0; v < 2; ++v) y[r][v] = kMasked ? Vec{} : frozen(r, v);
        low[r] = at<float>(c.workspace, l.low) + (row + r) * l.low_row;
    }
    add_float_tile(y, low, at<float>(c.workspace, l.b) + column * l.depth, l.depth);
    if constexpr (kMasked) {
#pragma GCC unroll 8
        for (int r = 0; r < kFloatRows; ++r) {
            const uint8_t* keep = c.keep_y + lesser(row + r, c.rows - 1) * c.outputs + column;
#pragma GCC unroll 2
            for (int v = 0; v < 2; ++v) y[r][v] = y[r][v] * load(keep + v * kLanes, c.outputs - column - v * kLanes) + frozen(r, v);
        }
    }

    const int64_t outputs = c.outputs;
    const bool whole = row + kFloatRows <= c.rows && column + kColumns <= outputs;
    float edge[kFloatRows * kColumns], *out = c.y + row * outputs + column;
    float* to = whole ? out : edge;
#pragma GCC unroll 8
    for (int r = 0; r < kFloatRows; ++r, to += whole ? outputs : kColumns) store(to, y[r][0]), store(to + kLanes, y[r][1]);
    for (int64_t r = 0; !whole && r < lesser(kFloatRows, c.rows - row); ++r) {
        memcpy(out + r * outputs, edge + r * kColumns, 4 * lesser(kColumns, outputs - column));
    }
}

void multiply(const ckpd_int8& call, Span rows, Span columns) {
    const ckpd_int8 c = call;  // a copy, which no store can change
    const Layout l(c);
    [[maybe_unused]] const TileRegisters registers;
    const int64_t step_bytes = kColumns / kPanel * l.panel_bytes;
    const int64_t share = round_up(ceil_div(step_bytes * kTileRows, rows.end - rows.first), 64);
    for (int64_t column = columns.first; column < lesser(columns.end, c.outputs); column += kColumns) {
        uint8_t* panel = c.packed + column / kPanel * l.panel_bytes;
        const float* scale = at<float>(panel, l.scales);
        const Vec scales[2] = {load(scale), load(scale + (kLanes == kPanel ? l.panel_bytes / 4 : kLanes))};
        int64_t ahead = step_bytes;
        for (int64_t row = rows.first; row < rows.end; row += kTileRows) {
            // Each tile fetches its own outputs' lines and a share of the next panel, which is seldom in a near cache.
            for (int64_t r = row; r < lesser(row + kTileRows, c.rows); ++r) {
                for (int j = 0; j < kColumns; j += 16) __builtin_prefetch(c.y + r * c.outputs + column + j, 1);
            }
            for (const int64_t end = lesser(ahead + share, 2 * step_bytes); ahead < end; ahead += 64) {
                __builtin_prefetch(panel + ahead, 0, 2);
            }
            Ints sums[kTileRows][2];
            integer_tile(l, c.workspace + row * l.row_bytes, panel, sums);
            for (int r = 0; r < kTileRows && row + r < c.rows; r += kFloatRows) {
                if (c.keep_y) finish<true>(c, l, sums + r, scales, row + r, column);
                else finish<false>(c, l, sums + r, scales, row + r, column);
            }
        }
    }
}

}  // namespace

namespace CKPD_ISA {
extern const Int8Kernels int8_kernels = {pack, arrange, quantize, multiply, is_flat, factor, checksum};
}
