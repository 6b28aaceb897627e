#pragma once

#include <stdint.h>
#include <string.h>

struct __nv_bfloat16 {
    uint16_t bits;

    __nv_bfloat16() = default;

    explicit __nv_bfloat16(float value) {
        uint32_t wide;
        memcpy(&wide, &value, 4);
        bits = (wide + 0x7fff + (wide >> 16 & 1)) >> 16;  // to nearest, ties to even
    }

    explicit operator float() const {
        const uint32_t wide = uint32_t(bits) << 16;
        float value;
        memcpy(&value, &wide, 4);
        return value;
    }
};
