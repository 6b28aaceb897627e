// The entry points for eigenproblems: pack the matrix, reduce it, and iterate on the tridiagonal.
#include <math.h>

#include <algorithm>

#include "../parallel.h"
#include "spectrum.h"

namespace {

// The matrix is scaled to a largest entry of 1, and the reduction has rounded it by more than this.
constexpr double kNegligible = 1e-18;
constexpr int kMostSweeps = 60;

// Returns the largest entry, by which the packed ones are divided.
double pack(const double* matrix, int64_t side, double* packed) {
    double largest = 0;
    for (int64_t i = 0; i < side; ++i)
        for (int64_t j = 0; j <= i; ++j) {
            const double size = fabs(matrix[i * side + j]);
            largest = size > largest ? size : largest;
        }
    const double scale = largest > 0 ? 1 / largest : 0;
    for (int64_t i = 0; i < side; ++i) {
        double* row = packed + row_start(i);
        for (int64_t j = 0; j <= i; ++j) row[j] = scale * matrix[i * side + j];
        for (int64_t j = i + 1; j < lesser(padded(i + 1), side); ++j) row[j] = scale * matrix[j * side + i];
    }
    return largest;
}

// One shifted QL step on rows first..last, in Pal, Walker and Kahan's form, which needs no square roots in its loop.
void ql_step(double* diagonal, double* squares, int64_t first, int64_t last) {
    const double beside = sqrt(squares[first + 1]), slope = (diagonal[first + 1] - diagonal[first]) / (2 * beside);
    const double shift = diagonal[first] - beside / (slope + copysign(hypot(slope, 1.0), slope));
    double cosine2 = 1, sine2 = 0, gamma = diagonal[last] - shift, pivot2 = gamma * gamma;
    for (int64_t i = last; i > first; --i) {
        const double square = squares[i], radius2 = pivot2 + square, old_cosine2 = cosine2, old_gamma = gamma;
        // Taken apart from the cosine, this division runs beside it.
        const double secant2 = pivot2 > 1e-200 ? radius2 / pivot2 : 0;
        if (i < last) squares[i + 1] = sine2 * radius2;
        cosine2 = pivot2 / radius2, sine2 = square / radius2;
        gamma = cosine2 * (diagonal[i - 1] - shift) - sine2 * old_gamma;
        diagonal[i] = old_gamma + (diagonal[i - 1] - gamma);
        pivot2 = secant2 > 0 ? gamma * gamma * secant2 : old_cosine2 * square;
    }
    squares[first + 1] = sine2 * pivot2;
    diagonal[first] = shift + gamma;
}

// Leaves the eigenvalues on the diagonal, unless one of them does not converge.
bool diagonalise(double* diagonal, double* squares, int64_t side) {
    const auto splits = [&](int64_t i) {
        return squares[i] <= kNegligible * kNegligible + 1e-32 * fabs(diagonal[i - 1] * diagonal[i]);
    };
    for (int64_t first = 0; first < side; ++first)
        for (int sweeps = 0;; ++sweeps) {
            int64_t last = first;
            while (last + 1 < side && !splits(last + 1)) ++last;
            if (last == first) break;
            if (sweeps == kMostSweeps) return false;
            ql_step(diagonal, squares, first, last);
        }
    return true;
}

}  // namespace

const char* ckpd_spectrum_plan(ckpd_spectrum* spectrum) {
    spectrum->stride = padded(spectrum->side);
    spectrum->workspace_doubles = Reduction::kVectors * spectrum->stride + row_start(spectrum->stride);
    return nullptr;
}

const char* ckpd_spectrum_run(const ckpd_spectrum* spectrum) {
    const ckpd_spectrum& s = *spectrum;
    const Reduction r(s);
    const double largest = pack(s.matrix, s.side, r.packed);
    CKPD_KERNEL(s.isa, tridiagonalise)(s);
    for (int64_t i = 0; i < s.side; ++i) r.values[i] = r.diagonal[i], r.work[i] = r.beside[i] * r.beside[i];
    if (!diagonalise(r.values, r.work, s.side)) return "the eigenvalues did not converge";
    std::sort(r.values, r.values + s.side);
    for (int64_t i = 0; i < s.side; ++i) s.values[i] = r.values[i] * largest;
    return nullptr;
}

const char* ckpd_spectrum_vectors(const ckpd_spectrum* spectrum) {
    return CKPD_KERNEL(spectrum->isa, eigenvectors)(*spectrum) ? nullptr : "an eigenvector did not converge";
}

const char* ckpd_spectrum_solve(const ckpd_spectrum* spectrum) {
    CKPD_KERNEL(spectrum->isa, shifted_solve)(*spectrum);
    return nullptr;
}

// The workspace holds the panels of the whole right operand, and then those of one band for each thread.
const char* ckpd_matmul_plan(ckpd_matmul* matmul) {
    matmul->workspace_doubles = (ceil_div(matmul->columns, kBandRows) + matmul->threads) * kBandRows * kDepth;
    return nullptr;
}

const char* ckpd_matmul_run(const ckpd_matmul* matmul) {
    const ckpd_matmul& m = *matmul;
    const auto pack_right = CKPD_KERNEL(m.isa, matmul_pack);
    const auto multiply = CKPD_KERNEL(m.isa, matmul_band);
    const int64_t across = ceil_div(m.columns, kBandRows), down = ceil_div(m.rows, kBandRows);
    for (int64_t start = 0; start < m.inner; start += kDepth) {
        parallel_for(across, m.threads, [&](int64_t band, int) { pack_right(m, start, band); });
        // The last bands of a triangle are the longest, so they go first.
        parallel_for(down, m.threads, [&](int64_t task, int thread) {
            multiply(m, start, down - 1 - task, m.workspace + (across + thread) * kBandRows * kDepth);
        });
    }
    return nullptr;
}
