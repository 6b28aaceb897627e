// The C interface of the int8 linear layer, under the rules of ckpd.h. ckpd_fast/ops/int8/native.py mirrors the structs.
#pragma once

#include "../../ckpd.h"

enum { CKPD_INT8_AVX2, CKPD_INT8_AVX_VNNI, CKPD_INT8_AVX512_VNNI, CKPD_INT8_AMX };

// With u = x gain, V = W / gain and P = I - U^T U:  y = round(u P) round(V P)^T + (u U^T) (V U^T)^T + bias + (x A^T) B^T,
// where each row is rounded on a scale of its own. Everything is float32.
typedef struct {
    int64_t threads, isa;
    int64_t rows, inputs, outputs, rank;
    int64_t group;  // rows that are judged together for `flat`

    int64_t packed_bytes, workspace_bytes;  // filled in by ckpd_int8_plan
    int64_t flat_groups;                    // filled in by ckpd_int8_run

    const float* x;  // (rows, inputs); for ckpd_int8_pack it is W, (outputs, inputs)
    int64_t x_row;
    const float* gain;            // (inputs); ckpd_int8_pack takes 1 / gain
    const float* basis;           // U, two orthonormal or zero rows, (2, inputs); or NULL
    float* shifts;                // with it, U V^T, (2, outputs), which ckpd_int8_pack writes
    const float* bias;            // (outputs) or NULL
    const float *a, *b;           // (rank, inputs) and (outputs, rank)
    int64_t a_row, a_column, b_row, b_column;
    const uint8_t *keep_x, *keep_y;  // NULL, or 0 and 1 as x and y: they mask A's input, and B's output
    float *y, *low;                  // (rows, outputs) and x A^T, (rows, rank); both dense
    uint8_t* flat;  // (rows / group) or NULL: whether the rounded rows of a group are mostly one common offset
    uint8_t *packed, *workspace;
} ckpd_int8;

// out = low^T (x keep): the gradient of an adapter's factor.
typedef struct {
    int64_t threads, isa;
    int64_t rows, columns, rank, x_row;
    const float *low, *x;  // (rows, rank), dense; (rows, columns)
    const uint8_t* keep;   // NULL, or dense (rows, columns)
    float* out;            // dense (rank, columns)
} ckpd_factor;

// A checksum of some bytes, in which each one's place counts. It is the same for any number of threads.
typedef struct {
    int64_t threads, isa, bytes;
    const uint8_t* data;
    uint64_t sum;  // filled in
} ckpd_checksum;

extern "C" {
CKPD_API const char* ckpd_int8_check(const ckpd_int8* call);  // can this processor run call->isa?
CKPD_API const char* ckpd_int8_plan(ckpd_int8* call);
CKPD_API const char* ckpd_int8_pack(const ckpd_int8* call);  // the same bytes on every instruction set
CKPD_API const char* ckpd_int8_run(ckpd_int8* call);
CKPD_API const char* ckpd_factor_run(const ckpd_factor* call);
CKPD_API const char* ckpd_checksum_run(ckpd_checksum* call);
}
