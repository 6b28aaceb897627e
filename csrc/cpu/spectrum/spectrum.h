// The eigenvalues of a symmetric float64 matrix, and some of its eigenvectors, on one thread; and the float64
// products that form it. ckpd_fast/ops/svd/native.py mirrors the structs.
#pragma once

#include "../../common.h"

struct ckpd_spectrum {
    int64_t isa, side;
    int64_t workspace_doubles;  // filled in by ckpd_spectrum_plan
    const double* matrix;       // (side, side), dense. Only its lower triangle is read
    double* values;             // (side), ascending
    double* workspace;          // zero at the start, and aligned to 64 bytes

    int64_t first, count;  // the places in `values` whose eigenvectors are wanted
    int64_t stride;        // filled in by ckpd_spectrum_plan
    double* vectors;       // (count, stride), zero at the start, and aligned to 64 bytes
};

// Entry k of line i is at i * line + k * step. A line is a row of the left operand, and a column of the right.
struct ckpd_operand {
    const void* data;
    int64_t single, line, step;  // `single` says float32, and not float64
};

struct ckpd_matmul {
    int64_t isa, threads, rows, inner, columns;
    int64_t lower_only;         // the result is symmetric, and above its diagonal anything may be left
    int64_t upper_left;         // the left operand is zero below its diagonal
    int64_t workspace_doubles;  // filled in by ckpd_matmul_plan
    ckpd_operand left, right;
    double* out;        // (rows, columns), dense. The product is added to it
    double* workspace;  // aligned to 64 bytes
};

extern "C" {
CKPD_API const char* ckpd_spectrum_plan(ckpd_spectrum* spectrum);
CKPD_API const char* ckpd_spectrum_run(const ckpd_spectrum* spectrum);
// Takes the workspace as ckpd_spectrum_run left it.
CKPD_API const char* ckpd_spectrum_vectors(const ckpd_spectrum* spectrum);
// The same. Each of `vectors` holds x, and gets c (A − λ)⁻¹ x, for its place's λ and A's largest entry c.
CKPD_API const char* ckpd_spectrum_solve(const ckpd_spectrum* spectrum);
CKPD_API const char* ckpd_matmul_plan(ckpd_matmul* matmul);
CKPD_API const char* ckpd_matmul_run(const ckpd_matmul* matmul);
}

namespace {

// A product takes kDepth terms of every sum at a time, and a task takes a band of its rows.
constexpr int64_t kDepth = 192, kBandRows = 96;

// The triangle is packed by rows. Each goes on to the end of the square of this side that holds its diagonal entry.
constexpr int64_t kBlock = 8;

constexpr int64_t padded(int64_t count) { return (count + kBlock - 1) / kBlock * kBlock; }

constexpr int64_t row_start(int64_t row) {
    const int64_t blocks = row / kBlock;
    return (blocks + 1) * kBlock * (blocks * kBlock / 2 + row % kBlock);
}

// The workspace. Everything in it is of the matrix scaled to a largest entry of 1.
struct Reduction {
    static constexpr int64_t kVectors = 8;
    const int64_t side, size;
    double *const diagonal, *const beside;  // the tridiagonal; beside[i] is its entry (i, i − 1)
    double *const values, *const work;      // `work` has five vectors
    double* const packed;                   // the matrix, and then in row k the reflection that cleared that row

    explicit Reduction(const ckpd_spectrum& s)
        : side(s.side), size(padded(side)), diagonal(s.workspace), beside(diagonal + size), values(beside + size),
          work(values + size), packed(s.workspace + kVectors * size) {}
};

}  // namespace

#define CKPD_DECLARE_SPECTRUM(isa)                                                            \
    namespace isa {                                                                           \
    void tridiagonalise(const ckpd_spectrum& spectrum);                                       \
    bool eigenvectors(const ckpd_spectrum& spectrum);                                         \
    void shifted_solve(const ckpd_spectrum& spectrum);                                        \
    void matmul_pack(const ckpd_matmul& matmul, int64_t start, int64_t band);                 \
    void matmul_band(const ckpd_matmul& matmul, int64_t start, int64_t band, double* panels); \
    }

CKPD_DECLARE_SPECTRUM(portable)
CKPD_DECLARE_SPECTRUM(avx2)
CKPD_DECLARE_SPECTRUM(avx512)
