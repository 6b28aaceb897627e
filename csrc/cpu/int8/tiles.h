// The integer product of kTileRows rows and two vectors of output channels, on the instruction set of this build.
#pragma once

#include "../simd.h"
#include "layout.h"

namespace {

using Ints = int32_t __attribute__((vector_size(4 * kLanes), may_alias));

inline int32_t four_bytes(const uint8_t* from) {
    int32_t value;
    memcpy(&value, from, 4);
    return value;
}

#if defined(__AMX_INT8__)

constexpr int kTileRows = 32, kFloatRows = 8;

// All eight tile registers hold 16 rows of 64 bytes while this lives.
struct TileRegisters {
    TileRegisters() {
        alignas(64) static const struct {
            uint8_t palette[16];
            uint16_t bytes[16];
            uint8_t rows[16];
        } shape = {{1}, {64, 64, 64, 64, 64, 64, 64, 64}, {16, 16, 16, 16, 16, 16, 16, 16}};
        _tile_loadconfig(&shape);
    }
    ~TileRegisters() { _tile_release(); }
};

inline void integer_tile(const Layout& l, const uint8_t* x, const uint8_t* panel, Ints (*sums)[2]) {
    const uint8_t* second = panel + l.panel_bytes;
    // GCC's tile intrinsics do not tell it which memory they touch.
    asm volatile("" ::"r"(sums) : "memory");
    _tile_loadd(0, panel + l.sum_starts, 0);
    _tile_loadd(1, second + l.sum_starts, 0);
    _tile_loadd(2, panel + l.sum_starts, 0);
    _tile_loadd(3, second + l.sum_starts, 0);
    for (int64_t k = 0; k < l.inputs; k += 64) {
        _tile_loadd(4, x + k, l.row_bytes);
        _tile_loadd(6, panel + k * kPanel, 64);
        _tile_dpbusd(0, 4, 6);
        _tile_loadd(7, second + k * kPanel, 64);
        _tile_dpbusd(1, 4, 7);
        _tile_loadd(5, x + 16 * l.row_bytes + k, l.row_bytes);
        _tile_dpbusd(2, 5, 6);
        _tile_dpbusd(3, 5, 7);
    }
    _tile_stored(0, &sums[0][0], sizeof *sums);
    _tile_stored(1, &sums[0][1], sizeof *sums);
    _tile_stored(2, &sums[16][0], sizeof *sums);
    _tile_stored(3, &sums[16][1], sizeof *sums);
    asm volatile("" ::"r"(sums) : "memory");
}

#else

constexpr int kTileRows = kLanes == 16 ? 8 : 6, kFloatRows = kTileRows;

struct TileRegisters {};

#if defined(__AVX512VNNI__) || defined(__AVXVNNI__)

inline Ints add_products(Ints sums, int32_t x, Ints w) {
#ifdef __AVX512VNNI__
    return Ints(_mm512_dpbusd_epi32(__m512i(sums), _mm512_set1_epi32(x), __m512i(w)));
#else
    return Ints(_mm256_dpbusd_avx_epi32(__m256i(sums), _mm256_set1_epi32(x), __m256i(w)));
#endif
}

// Inlined into a large function, the sums end up on the stack, at half the speed.
__attribute__((noinline, flatten)) void integer_tile(const Layout& l, const uint8_t* x, const uint8_t* panel, Ints (*sums)[2]) {
    const int64_t second = kLanes == kPanel ? l.panel_bytes : sizeof(Ints), row_bytes = l.row_bytes;
    const auto vector = [&](int64_t byte, int v) { return *reinterpret_cast<const Ints*>(panel + byte + v * second); };
    Ints total[kTileRows][2];
#pragma GCC unroll 8
    for (int r = 0; r < kTileRows; ++r) total[r][0] = vector(l.sum_starts, 0), total[r][1] = vector(l.sum_starts, 1);
    for (int64_t k = 0, inputs = l.inputs; k < inputs; k += 4) {
        const Ints w0 = vector(k * kPanel, 0), w1 = vector(k * kPanel, 1);
#pragma GCC unroll 8
        for (int r = 0; r < kTileRows; ++r) {
            const int32_t four = four_bytes(x + r * row_bytes + k);
            total[r][0] = add_products(total[r][0], four, w0);
            total[r][1] = add_products(total[r][1], four, w1);
            asm("" : "+v"(total[r][0]), "+v"(total[r][1]));  // or GCC copies each sum to another register and back
        }
    }
#pragma GCC unroll 8
    for (int r = 0; r < kTileRows; ++r) sums[r][0] = total[r][0], sums[r][1] = total[r][1];
}

#else

// Adds four inputs of one row to its 16-bit sums. In assembly, since the tile leaves no register spare: compilers
// reorder the intrinsics and then spill, which costs a quarter of the speed.
inline void add_products(__m256i* to, const __m256i* from, const uint8_t* x, __m256i w0, __m256i w1) {
    __m256i four, product;
    asm volatile(
        "vpbroadcastd %[x], %[four]\n\t"
        "vpmaddubsw %[w0], %[four], %[product]\n\t"
        "vpmaddubsw %[w1], %[four], %[four]"
        : [four] "=&x"(four), [product] "=&x"(product)
        : [x] "m"(*reinterpret_cast<const uint8_t(*)[4]>(x)), [w0] "x"(w0), [w1] "x"(w1));
    to[0] = _mm256_add_epi16(product, from[0]);
    to[1] = _mm256_add_epi16(four, from[1]);
    asm volatile("" : "+x"(to[0]), "+x"(to[1]));
}

// Sums each block in 16 bits, which rounding.h makes safe, and only then widens.
__attribute__((noinline, flatten)) void integer_tile(const Layout& l, const uint8_t* x, const uint8_t* panel, Ints (*sums)[2]) {
    const __m256i* w = reinterpret_cast<const __m256i*>(panel);
    const __m256i* starts = reinterpret_cast<const __m256i*>(panel + l.block_starts);
    const int64_t row_bytes = l.row_bytes;
#pragma GCC unroll 8
    for (int r = 0; r < kTileRows; ++r) {
        for (int v = 0; v < 2; ++v) *const_cast<volatile Ints*>(&sums[r][v]) = Ints{};
    }
    for (const uint8_t* end = x + l.inputs; x < end; x += kBlock, starts += 2) {
        __m256i part[kTileRows][2];
        // Hidden from the optimiser, which would otherwise keep the offset of each of the 48 loads on the stack.
        const uint8_t* rows[kTileRows];
#pragma GCC unroll 8
        for (int r = 0; r < kTileRows; ++r) {
            rows[r] = x + r * row_bytes;
            asm("" : "+r"(rows[r]));
        }
#pragma GCC unroll 8
        for (int k = 0; k < kBlock; k += 4, w += 2) {
            const __m256i w0 = w[0], w1 = w[1];
#pragma GCC unroll 8
            for (int r = 0; r < kTileRows; ++r) add_products(part[r], k ? part[r] : starts, rows[r] + k, w0, w1);
        }
#pragma GCC unroll 8
        for (int r = 0; r < kTileRows; ++r) {
#pragma GCC unroll 2
            for (int v = 0; v < 2; ++v) {
                asm volatile("vpmaddwd %2, %1, %1\n\tvpaddd %0, %1, %1\n\tvmovdqa %1, %0"
                             : "+m"(sums[r][v]), "+x"(part[r][v])
                             : "x"(_mm256_set1_epi16(1)));
            }
        }
    }
}

#endif
#endif

}  // namespace
