// Householder's reduction, from the last row up. Compiled once for each instruction set, in namespace CKPD_ISA.
//
// A reflection I − u uᵀ changes A by −(v wᵀ + w vᵀ), where v = u, and w comes from the product A u. LAPACK reads the
// matrix once for that product and again for the change. Here one pass makes the last change and the next product.
#include <math.h>

#include "../simd.h"
#include "spectrum.h"

namespace {

constexpr int kWidth = kLanes / 2;
using Doubles = double __attribute__((vector_size(8 * kWidth), may_alias));

inline Doubles& at(double* place) { return *reinterpret_cast<Doubles*>(place); }

inline double total(Doubles x) {
    double sum = 0;
    for (int i = 0; i < kWidth; ++i) sum += x[i];
    return sum;
}

inline double dot(double* a, double* b, int64_t count) {
    Doubles sum{};
    for (int64_t j = 0; j < count; j += kWidth) sum += at(a + j) * at(b + j);
    return total(sum);
}

struct Vectors {
    double *v, *w, *u, *product;
};

// Changes kRows rows from `first` on, and adds their part of the product, and that of their mirror image.
template <int kRows>
inline void sweep(double* packed, int64_t first, const Vectors x) {
    const int64_t square = first / kBlock * kBlock, length = square + kBlock;
    double* const rows = packed + row_start(first);
    double v[kRows], w[kRows], u[kRows];
    Doubles sums[kRows]{};
    for (int i = 0; i < kRows; ++i) v[i] = x.v[first + i], w[i] = x.w[first + i], u[i] = x.u[first + i];
    const auto columns = [&](int64_t j) {
        const Doubles v_j = at(x.v + j), w_j = at(x.w + j), u_j = at(x.u + j);
        Doubles mirrored = at(x.product + j);
        for (int i = 0; i < kRows; ++i) {
            const Doubles entry = at(rows + i * length + j) - v[i] * w_j - w[i] * v_j;
            at(rows + i * length + j) = entry;
            sums[i] += entry * u_j;
            mirrored += entry * u[i];
        }
        return mirrored;
    };
    for (int64_t j = 0; j < square; j += kWidth) at(x.product + j) = columns(j);
    // The square on the diagonal is stored whole, so it has no mirror image.
    for (int64_t j = square; j < length; j += kWidth) columns(j);
    for (int i = 0; i < kRows; ++i) x.product[first + i] += total(sums[i]);
}

}  // namespace

void CKPD_ISA::tridiagonalise(double* packed, int64_t side, double* diagonal, double* squares, double* work) {
    [[maybe_unused]] const FlushSubnormals flush;
    constexpr int kRows = kWidth == 8 ? 4 : 2;  // what the registers hold
    const int64_t size = padded(side);
    Vectors x{work, work + size, work + 2 * size, work + 3 * size};
    for (int64_t k = side - 1; k >= 0; --k) {
        const double* row = packed + row_start(k);
        const int64_t length = padded(k + 1);
        const double v_k = x.v[k], w_k = x.w[k];
        diagonal[k] = row[k] - 2 * v_k * w_k;
        if (k == 0) break;
        for (int64_t j = 0; j < k; ++j) x.u[j] = row[j] - v_k * x.w[j] - w_k * x.v[j];
        for (int64_t j = k; j < length; ++j) x.u[j] = 0;
        const double square = squares[k] = dot(x.u, x.u, length), norm = sqrt(square), last = x.u[k - 1];
        const double scale = square > 0 ? 1 / sqrt(square + fabs(last) * norm) : 0;
        x.u[k - 1] += copysign(norm, last);
        for (int64_t j = 0; j < length; ++j) x.u[j] *= scale, x.product[j] = 0;

        // Passes go up and down in turn, so that each begins with the rows that are still in the cache. The last group
        // may take in finished rows, where u is zero.
        const int64_t groups = ceil_div(k, kRows);
        for (int64_t group = 0; group < groups; ++group)
            sweep<kRows>(packed, (k % 2 ? group : groups - 1 - group) * kRows, x);

        for (int64_t j = k; j < length; ++j) x.product[j] = 0;
        const double half = dot(x.product, x.u, length) / 2;
        for (int64_t j = 0; j < length; ++j) x.w[j] = x.product[j] - half * x.u[j];
        std::swap(x.u, x.v);
    }
}
