// Householder's reduction, from the last row up, and eigenvectors from its result. Compiled once for each instruction
// set, in namespace CKPD_ISA.
//
// A reflection I − u uᵀ changes A by −(v wᵀ + w vᵀ), where v = u, and w comes from the product A u. LAPACK reads the
// matrix once for that product and again for the change. Here one pass makes the last change and the next product.
#include <math.h>

#include "doubles.h"
#include "matmul.h"
#include "spectrum.h"

namespace {

inline double total(Doubles x) {
    double sum = 0;
    for (int i = 0; i < kWidth; ++i) sum += x[i];
    return sum;
}

inline double dot(double* a, double* b, int64_t count) {
    Doubles sums[kBlock / kWidth]{};
    for (int64_t j = 0; j < count; j += kBlock)
        for (int part = 0; part < kBlock / kWidth; ++part)
            sums[part] += at(a + j + part * kWidth) * at(b + j + part * kWidth);
    for (int part = 1; part < kBlock / kWidth; ++part) sums[0] += sums[part];
    return total(sums[0]);
}

// x −= (x · u) u, which clears x of a unit vector, and reflects it in one of length √2.
inline void subtract_along(double* x, double* u, int64_t count) {
    const double part = dot(x, u, count);
    for (int64_t j = 0; j < count; j += kWidth) at(x + j) -= part * at(u + j);
}

// The same for several vectors, `stride` apart. Eight at a time keep eight sums in flight.
inline void subtract_from_each(double* x, int64_t vectors, int64_t stride, double* u, int64_t count) {
    constexpr int kGroup = 8;
    for (; vectors >= kGroup; vectors -= kGroup, x += kGroup * stride) {
        Doubles sums[kGroup]{};
        double parts[kGroup];
        for (int64_t j = 0; j < count; j += kWidth)
            for (int i = 0; i < kGroup; ++i) sums[i] += at(x + i * stride + j) * at(u + j);
        for (int i = 0; i < kGroup; ++i) parts[i] = total(sums[i]);
        for (int64_t j = 0; j < count; j += kWidth) {
            const Doubles along = at(u + j);
            for (int i = 0; i < kGroup; ++i) at(x + i * stride + j) -= parts[i] * along;
        }
    }
    for (; vectors > 0; --vectors, x += stride) subtract_along(x, u, count);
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

// x becomes (T − shift)⁻¹ x, by elimination with row swaps. A pivot that vanishes gets the size of a rounding.
void solve(const Reduction& r, double shift, double rounding, double* x) {
    double *inverses = r.work, *second = inverses + r.size, *third = second + r.size;
    const auto beside = [&](int64_t i) { return i < r.side ? r.beside[i] : 0; };
    const auto inverse = [&](double pivot) { return 1 / (fabs(pivot) < rounding ? rounding : pivot); };
    double lead = r.diagonal[0] - shift, next = beside(1);
    for (int64_t i = 0; i + 1 < r.side; ++i) {
        const double below = r.beside[i + 1], diagonal = r.diagonal[i + 1] - shift, above = beside(i + 2);
        if (fabs(below) > fabs(lead)) {
            const double factor = lead * (inverses[i] = inverse(below));
            second[i] = diagonal, third[i] = above;
            lead = next - factor * diagonal, next = -factor * above;
            std::swap(x[i], x[i + 1]);
            x[i + 1] -= factor * x[i];
        } else {
            const double factor = below * (inverses[i] = inverse(lead));
            second[i] = next, third[i] = 0;
            lead = diagonal - factor * next, next = above;
            x[i + 1] -= factor * x[i];
        }
    }
    double newer = x[r.side - 1] *= inverse(lead), older = 0;
    for (int64_t i = r.side - 2; i >= 0; --i) {
        x[i] = (x[i] - second[i] * newer - third[i] * older) * inverses[i];
        older = newer, newer = x[i];
    }
}

// Scales x to length 1, and returns the length that it had.
double normalise(double* x, int64_t count) {
    const double length = sqrt(dot(x, x, count)), scale = 1 / length;
    for (int64_t j = 0; j < count; j += kWidth) at(x + j) *= scale;
    return length;
}

double residual(const Reduction& r, double value, const double* x) {
    double sum = 0;
    for (int64_t i = 0; i < r.side; ++i) {
        const double before = i > 0 ? r.beside[i] * x[i - 1] : 0;
        const double after = i + 1 < r.side ? r.beside[i + 1] * x[i + 1] : 0;
        const double entry = (r.diagonal[i] - value) * x[i] + before + after;
        sum += entry * entry;
    }
    return sqrt(sum);
}

double norm_of(const Reduction& r) { return fmax(fabs(r.values[0]), fabs(r.values[r.side - 1])); }

// Takes the vectors from the tridiagonal's basis to the matrix's, or the other way.
void reflect(const ckpd_spectrum& s, const Reduction& r, bool to_the_matrix) {
    // A few vectors at a time stay in the cache while the reflections pass by.
    constexpr int64_t kAtOnce = 8;
    for (int64_t start = 0; start < s.count; start += kAtOnce)
        for (int64_t step = 1; step < r.side; ++step) {
            const int64_t k = to_the_matrix ? step : r.side - step;
            subtract_from_each(s.vectors + start * r.size, lesser(kAtOnce, s.count - start), r.size,
                               r.packed + row_start(k), padded(k));
        }
}

// The tridiagonal's eigenvector number `index` of those wanted, by inverse iteration clear of the earlier ones.
bool iterate(const ckpd_spectrum& s, const Reduction& r, int64_t index) {
    constexpr int kMostSteps = 5;
    const double norm = norm_of(r), value = r.values[s.first + index];
    double* x = s.vectors + index * r.size;
    uint64_t random = index + 1;
    for (int64_t j = 0; j < r.side; ++j) {
        random = random * 6364136223846793005u + 1;
        x[j] = double(random >> 40) / (1 << 23) - 1;
    }
    for (int step = 1; step <= kMostSteps; ++step) {
        solve(r, value, 1e-16 * norm, x);
        normalise(x, r.size);
        if (step == 1) continue;
        for (int64_t other = 0; other < index; ++other) subtract_along(x, s.vectors + other * r.size, r.size);
        // Where clearing took nearly all of it, what is left is not yet orthogonal.
        if (normalise(x, r.size) > 1e-2 && residual(r, value, x) <= 3e-14 * norm) return true;
    }
    return false;
}

}  // namespace

bool CKPD_ISA::eigenvectors(const ckpd_spectrum& s) {
    [[maybe_unused]] const FlushSubnormals flush;
    const Reduction r(s);
    for (int64_t index = 0; index < s.count; ++index)
        if (!iterate(s, r, index)) return false;
    reflect(s, r, true);
    return true;
}

void CKPD_ISA::shifted_solve(const ckpd_spectrum& s) {
    [[maybe_unused]] const FlushSubnormals flush;
    const Reduction r(s);
    reflect(s, r, false);
    for (int64_t index = 0; index < s.count; ++index)
        solve(r, r.values[s.first + index], 1e-16 * norm_of(r), s.vectors + index * r.size);
    reflect(s, r, true);
}

void CKPD_ISA::tridiagonalise(const ckpd_spectrum& s) {
    [[maybe_unused]] const FlushSubnormals flush;
    constexpr int kRows = kWidth == 8 ? 4 : 2;  // what the registers hold
    const Reduction r(s);
    Vectors x{r.work, r.work + r.size, r.work + 2 * r.size, r.work + 3 * r.size};
    for (int64_t k = r.side - 1; k >= 0; --k) {
        double* row = r.packed + row_start(k);
        const int64_t length = padded(k + 1);
        const double v_k = x.v[k], w_k = x.w[k];
        r.diagonal[k] = row[k] - 2 * v_k * w_k;
        if (k == 0) break;
        for (int64_t j = 0; j < k; ++j) x.u[j] = row[j] - v_k * x.w[j] - w_k * x.v[j];
        for (int64_t j = k; j < length; ++j) x.u[j] = 0;
        const double square = dot(x.u, x.u, length), norm = sqrt(square), last = x.u[k - 1];
        const double scale = square > 0 ? 1 / sqrt(square + fabs(last) * norm) : 0;
        r.beside[k] = -copysign(norm, last);
        x.u[k - 1] -= r.beside[k];
        for (int64_t j = 0; j < length; ++j) x.u[j] *= scale, x.product[j] = 0;

        // Passes go up and down in turn, so that each begins with the rows that are still in the cache. The last group
        // may take in finished rows, where u is zero.
        const int64_t groups = ceil_div(k, kRows);
        for (int64_t group = 0; group < groups; ++group)
            sweep<kRows>(r.packed, (k % 2 ? group : groups - 1 - group) * kRows, x);

        for (int64_t j = k; j < length; ++j) x.product[j] = 0;
        const double half = dot(x.product, x.u, length) / 2;
        for (int64_t j = 0; j < length; ++j) x.w[j] = x.product[j] - half * x.u[j], row[j] = x.u[j];
        std::swap(x.u, x.v);
    }
}
