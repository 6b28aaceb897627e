// The C interface of the int8 linear layer, under the rules of ckpd.h. ckpd_fast/ops/int8/native.py mirrors the struct.
#pragma once

#include "../../ckpd.h"

enum { CKPD_INT8_AVX2, CKPD_INT8_AVX_VNNI, CKPD_INT8_AVX512_VNNI, CKPD_INT8_AMX };

// y = round((x - mean) gain) round(W / gain)^T + shift + bias + (x A^T) B^T, where each row is rounded on a scale of
// its own. The caller supplies shift = W mean. Everything is float32.
typedef struct {
    int64_t threads, isa;
    int64_t rows, inputs, outputs, rank;

    int64_t packed_bytes, workspace_bytes;  // filled in by ckpd_int8_plan

    const float* x;  // (rows, inputs); for ckpd_int8_pack it is W, (outputs, inputs)
    int64_t x_row;
    const float *mean, *gain;   // (inputs); ckpd_int8_pack takes zeros and 1 / gain
    const float *shift, *bias;  // (outputs); bias may be NULL
    const float *a, *b;         // (rank, inputs) and (outputs, rank)
    int64_t a_row, a_column, b_row, b_column;
    float *y, *low;  // (rows, outputs) and x A^T, (rows, rank); both dense
    uint8_t *packed, *workspace;
} ckpd_int8;

extern "C" {
CKPD_API const char* ckpd_int8_check(const ckpd_int8* call);  // can this processor run call->isa?
CKPD_API const char* ckpd_int8_plan(ckpd_int8* call);
CKPD_API const char* ckpd_int8_pack(const ckpd_int8* call);  // the same bytes on every instruction set
CKPD_API const char* ckpd_int8_run(const ckpd_int8* call);
}
