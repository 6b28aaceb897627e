// The gradient of an adapter's factor: a product over many rows into a few. Matmul libraries take it at half this rate.
#pragma once

#include "../simd.h"
#include "layout.h"

namespace {

constexpr int kFactorRows = 32, kFactorRanks = kLanes / 2;

// Each output sums its rows in order, so the result does not depend on the number of threads.
inline void factor(const ckpd_factor& call, Span columns) {
    const ckpd_factor c = call;  // a copy, which no store can change
    for (int64_t first = 0; first < c.rows; first += kFactorRows) {
        const int64_t rows = lesser(kFactorRows, c.rows - first);
        for (int64_t j = columns.first; j < lesser(columns.end, c.columns); j += 2 * kLanes) {
            // Copied, since rows of a width such as 1024 all fall into one cache set.
            Vec block[kFactorRows][2];
            const auto strip = [&](auto left) {
                for (int64_t i = 0; i < rows; ++i) {
                    const float* x = c.x + (first + i) * c.x_row + j;
                    for (int v = 0; v < 2; ++v) {
                        if (v * kLanes % 16 == 0) __builtin_prefetch(x + kFactorRows * c.x_row + v * kLanes, 0, 2);
                        block[i][v] = load(x + v * kLanes, left - v * kLanes);
                        if (c.keep) block[i][v] *= load(c.keep + (first + i) * c.columns + j + v * kLanes, left - v * kLanes);
                    }
                }
                for (int64_t k = 0; k < c.rank; k += kFactorRanks) {
                    Vec sums[kFactorRanks][2];
                    int64_t rank[kFactorRanks];  // those past the last repeat it
#pragma GCC unroll 8
                    for (int r = 0; r < kFactorRanks; ++r) {
                        rank[r] = lesser(k + r, c.rank - 1);
                        const float* out = c.out + rank[r] * c.columns + j;
                        for (int v = 0; v < 2; ++v) sums[r][v] = first ? load(out + v * kLanes, left - v * kLanes) : Vec{};
                    }
                    const float* low = c.low + first * c.rank;
#pragma GCC unroll 2
                    for (int64_t i = 0; i < rows; ++i, low += c.rank) {
#pragma GCC unroll 8
                        for (int r = 0; r < kFactorRanks; ++r) {
                            for (int v = 0; v < 2; ++v) sums[r][v] += low[rank[r]] * block[i][v];
                        }
                    }
#pragma GCC unroll 8
                    for (int r = 0; r < kFactorRanks; ++r) {
                        for (int v = 0; v < 2; ++v) store(c.out + rank[r] * c.columns + j + v * kLanes, sums[r][v], left - v * kLanes);
                    }
                }
            };
            if (j + 2 * kLanes <= c.columns) strip(std::integral_constant<int64_t, 2 * kLanes>{});
            else strip(c.columns - j);
        }
    }
}

}  // namespace
