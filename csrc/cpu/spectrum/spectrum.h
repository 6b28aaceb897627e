// The eigenvalues of a symmetric float64 matrix, on one thread. ckpd_fast/ops/svd/native.py mirrors the struct.
#pragma once

#include "../../common.h"

struct ckpd_spectrum {
    int64_t isa, side;
    int64_t workspace_doubles;  // filled in by ckpd_spectrum_plan
    const double* matrix;       // (side, side), dense. Only its lower triangle is read
    double* values;             // (side), in no order
    double* workspace;          // zero at the start, and aligned to 64 bytes
};

extern "C" {
CKPD_API const char* ckpd_spectrum_plan(ckpd_spectrum* spectrum);
CKPD_API const char* ckpd_spectrum_run(const ckpd_spectrum* spectrum);
}

namespace {

// The triangle is packed by rows. Each goes on to the end of the square of this side that holds its diagonal entry.
constexpr int64_t kBlock = 8;
// The workspace starts with this many vectors: the squares beside the diagonal, and four for the reduction.
constexpr int64_t kVectors = 5;

constexpr int64_t padded(int64_t count) { return (count + kBlock - 1) / kBlock * kBlock; }

constexpr int64_t row_start(int64_t row) {
    const int64_t blocks = row / kBlock;
    return (blocks + 1) * kBlock * (blocks * kBlock / 2 + row % kBlock);
}

}  // namespace

// Reflects the packed triangle to a tridiagonal matrix: its diagonal, and in squares[i] the square of entry (i, i − 1).
#define CKPD_DECLARE_REDUCTION(isa)                                                                     \
    namespace isa {                                                                                     \
    void tridiagonalise(double* packed, int64_t side, double* diagonal, double* squares, double* work); \
    }

CKPD_DECLARE_REDUCTION(portable)
CKPD_DECLARE_REDUCTION(avx2)
CKPD_DECLARE_REDUCTION(avx512)
