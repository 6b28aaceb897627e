// The checksum by which a packed weight is known to be current. It runs at the speed of memory.
#pragma once

#include <immintrin.h>
#include <string.h>

#include "layout.h"

namespace {

// The NH hash of UMAC: each pair of 32-bit words, offset by keys that depend on its place, is multiplied into 64 bits.
// Adding the pair itself covers a factor of zero.
inline uint64_t checksum(const uint8_t* data, Span bytes) {
    using Words = uint32_t __attribute__((vector_size(32)));
    using Sums = uint64_t __attribute__((vector_size(32)));
    const Words step = {0x9e3779b1, 0x85ebca77, 0xc2b2ae3d, 0x27d4eb2f, 0x165667b1, 0xcc9e2d51, 0x1b873593, 0xe6546b65};
    Words key = step * uint32_t(bytes.first / 32 + 1);
    Sums sums{};
    const auto add = [&](const uint8_t* from, int64_t count) {
        Words words{};
        memcpy(&words, from, count);
        const Sums keyed = Sums(words + key);
        sums += Sums(_mm256_mul_epu32(__m256i(keyed), __m256i(keyed >> 32))) + Sums(words);
        key += step;
    };
    int64_t at = bytes.first;
    for (; at + 64 <= bytes.end; at += 64) {
        __builtin_prefetch(data + at + 2048);
        add(data + at, 32), add(data + at + 32, 32);
    }
    for (; at < bytes.end; at += 32) add(data + at, lesser(32, bytes.end - at));
    return sums[0] + sums[1] + sums[2] + sums[3];
}

}  // namespace
