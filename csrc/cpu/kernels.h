// What each instruction set's build of the kernels gives to the dispatcher.
#pragma once

#include "../common.h"

// A chunk of 16 steps by 64 channels keeps the backward pass's operands within a 48 KB L1 cache.
constexpr int kChunkSteps = 16;
constexpr int kTileChannels = 64;
constexpr int kStateBlock = 4;
constexpr int kStepChannels = 512;  // for each task of a decoding step

// The product takes its rows in chunks, packed into panels of three vectors. Two panels stay in the L2 cache.
constexpr int kPanelLines = 512;
constexpr int kPackLines = 16;  // for each packing task

namespace {

constexpr int product_panel(int64_t isa) { return isa == CKPD_AVX512 ? 48 : isa == CKPD_AVX2 ? 24 : 12; }

// Where things lie in the product's workspace, in floats.
struct ProductLayout {
    const int64_t rows, rows_per_line, chunk_rows, panel, x_panels, y_panels, packed_x = 0, packed_y, tiles, floats;

    explicit ProductLayout(const ckpd_product& p)
        : rows(p.rows), rows_per_line(1 + p.paired), chunk_rows(kPanelLines * rows_per_line),
          panel(product_panel(p.place.isa)), x_panels(ceil_div(p.x.columns, panel)),
          y_panels(p.y.data ? ceil_div(p.y.columns, panel) : x_panels),
          packed_y(p.y.data ? x_panels * kPanelLines * panel : 0), tiles(packed_y + y_panels * kPanelLines * panel),
          floats(tiles + x_panels * y_panels * panel * panel) {}

    int64_t lines(int64_t first_row) const { return ceil_div(lesser(chunk_rows, rows - first_row), rows_per_line); }
};

}  // namespace

// Each runs one task. For the scan and the convolution that is a channel tile of one sequence, but for scan_backward,
// a (batch part, channel part) pair. For the product it is a few lines to pack, or one tile of the output.
#define CKPD_DECLARE_KERNELS(isa)                                                        \
    namespace isa {                                                                      \
    void scan_forward(const ckpd_scan& scan, int64_t task, float* workspace);            \
    void scan_backward(const ckpd_scan& scan, int64_t task, float* workspace);           \
    void conv_forward(const ckpd_conv& conv, int64_t task);                              \
    void conv_backward(const ckpd_conv& conv, int64_t task);                             \
    void scan_step(const ckpd_scan_step& step, int64_t task);                            \
    void conv_step(const ckpd_conv_step& step, int64_t task);                            \
    void product_pack(const ckpd_product& product, int64_t first_row, int64_t task);     \
    void product_multiply(const ckpd_product& product, int64_t first_row, int64_t task); \
    }

CKPD_DECLARE_KERNELS(portable)
CKPD_DECLARE_KERNELS(avx2)
CKPD_DECLARE_KERNELS(avx512)
