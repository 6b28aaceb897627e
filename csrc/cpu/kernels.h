// What each instruction set's build of the kernels gives to the dispatcher.
#pragma once

#include "../common.h"

// A chunk of 16 steps by 64 channels keeps the backward pass's operands within a 48 KB L1 cache.
constexpr int kChunkSteps = 16;
constexpr int kTileChannels = 64;
constexpr int kStateBlock = 4;
constexpr int kStepChannels = 512;  // for each task of a decoding step

// The product takes its rows in chunks, packed into panels of three vectors. A task has a square of the output, whose
// panels stay in a 512 KB L2 cache.
constexpr int kPanelLines = 256;
constexpr int kSquare = 192;
constexpr int kPackLines = 16;  // for each packing task

namespace {

constexpr int product_panel(int64_t isa) { return isa == CKPD_AVX512 ? 48 : isa == CKPD_AVX2 ? 24 : 12; }

// Where things lie in the product's workspace, in floats. The triangle of a symmetric product is summed in `tiles`, and
// so is a product whose output is ragged or has gaps in its rows. Any other goes straight to the output.
struct ProductLayout {
    const int64_t rows, rows_per_line, chunk_rows, panel, panel_floats, x_panels, y_panels, x_squares, y_squares;
    const bool direct;
    const int64_t packed_x = 0, packed_y, tiles, floats;

    explicit ProductLayout(const ckpd_product& p)
        : rows(p.rows), rows_per_line(1 + p.paired), chunk_rows(kPanelLines * rows_per_line),
          panel(product_panel(p.place.isa)), panel_floats(kPanelLines * panel + 16),  // each starts in another cache set
          x_panels(ceil_div(p.x.columns, panel)), y_panels(p.y.data ? ceil_div(p.y.columns, panel) : x_panels),
          x_squares(ceil_div(x_panels * panel, kSquare)), y_squares(ceil_div(y_panels * panel, kSquare)),
          direct(p.y.data && p.out.column == 1 && p.x.columns % panel == 0 && p.y.columns % panel == 0),
          packed_y(p.y.data ? x_panels * panel_floats : 0), tiles(packed_y + y_panels * panel_floats),
          floats(tiles + !direct * (p.y.data ? x_panels * y_panels : x_panels * (x_panels + 1) / 2) * panel * panel) {}

    int64_t lines(int64_t first_row) const { return ceil_div(lesser(chunk_rows, rows - first_row), rows_per_line); }
};

}  // namespace

// Each runs one task. For the scan and the convolution that is a channel tile of one sequence, but for scan_backward,
// a (batch part, channel part) pair. For the product it is a few lines to pack, or one square of the output.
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
