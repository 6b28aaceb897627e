// The entry points of libckpd_cpu: they split a call into tasks, and run those on the chosen instruction set.
#include "kernels.h"
#include "parallel.h"

#ifdef CKPD_X86
#include <cpuid.h>
#endif

namespace {

#ifdef CKPD_X86
// Asked of the processor itself, since __builtin_cpu_supports knows this name only from GCC 10 on.
bool has_avx512_bf16() {
    static const bool has = [] {
        unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;
        return __get_cpuid_count(7, 1, &eax, &ebx, &ecx, &edx) && eax >> 5 & 1;
    }();
    return has;
}
#endif

int64_t scan_tasks(const ckpd_scan& s) {
    return independent_groups(s) *
           (s.backward ? s.batch_parts * s.channel_parts : s.batch * ceil_div(s.channels, kTileChannels));
}

int64_t scan_threads(const ckpd_scan& s) { return lesser(s.place.threads, scan_tasks(s)); }

}  // namespace

int ckpd_abi_version() { return CKPD_ABI_VERSION; }

const char* ckpd_check(const ckpd_place* place) {
    if (place->isa == CKPD_PORTABLE) return nullptr;
#ifdef CKPD_X86
    const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
    const bool avx512 = avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq");
    if (place->isa == CKPD_AVX2 ? avx2 : avx512) return nullptr;
#endif
    return "this CPU lacks the instruction set";
}

const char* ckpd_scan_plan(ckpd_scan* scan) {
    ckpd_scan& s = *scan;
    if (s.dtype != CKPD_FLOAT32) return "the CPU scan takes float32";
    s.padded_states = ceil_div(s.states, kStateBlock) * kStateBlock;
    s.accumulate = 0;
    // Every task owns its partial sums, so the result never depends on which thread finishes first.
    s.batch_parts = lesser(s.batch, s.place.threads);
    s.channel_parts = lesser(ceil_div(s.channels, kTileChannels), ceil_div(s.place.threads, s.batch_parts));
    const int64_t rows_per_state = s.backward ? 3 + ceil_div(s.length, kChunkSteps) : 2;
    s.workspace_floats = scan_threads(s) * rows_per_state * s.padded_states * kTileChannels;
    return nullptr;
}

const char* ckpd_scan_run(const ckpd_scan* scan) {
    const ckpd_scan& s = *scan;
    const auto kernel = s.backward ? CKPD_KERNEL(s.place.isa, scan_backward) : CKPD_KERNEL(s.place.isa, scan_forward);
    const int64_t threads = scan_threads(s), floats = s.workspace_floats / threads;
    parallel_for(scan_tasks(s), threads,
                 [&](int64_t task, int thread) { kernel(s, task, s.workspace + thread * floats); });
    return nullptr;
}

const char* ckpd_conv_plan(ckpd_conv* conv) {
    conv->parts = conv->batch;
    return conv->dtype == CKPD_FLOAT32 ? nullptr : "the CPU convolution takes float32";
}

const char* ckpd_conv_run(const ckpd_conv* conv) {
    const ckpd_conv& c = *conv;
    const auto kernel = c.backward ? CKPD_KERNEL(c.place.isa, conv_backward) : CKPD_KERNEL(c.place.isa, conv_forward);
    const int64_t tasks = c.batch * ceil_div(c.channels, kTileChannels);
    parallel_for(tasks, lesser(c.place.threads, tasks), [&](int64_t task, int) { kernel(c, task); });
    return nullptr;
}

const char* ckpd_scan_step_run(const ckpd_scan_step* step) {
    const auto kernel = CKPD_KERNEL(step->place.isa, scan_step);
    const int64_t tasks = step->batch * step->heads * ceil_div(step->channels, kStepChannels);
    parallel_for(tasks, tasks > 1 ? step->place.threads : 1, [&](int64_t task, int) { kernel(*step, task); });
    return nullptr;
}

const char* ckpd_conv_step_run(const ckpd_conv_step* step) {
    const auto kernel = CKPD_KERNEL(step->place.isa, conv_step);
    const int64_t tasks = step->batch * ceil_div(step->channels, kStepChannels);
    parallel_for(tasks, tasks > 1 ? step->place.threads : 1, [&](int64_t task, int) { kernel(*step, task); });
    return nullptr;
}

const char* ckpd_product_plan(ckpd_product* product) {
    ckpd_product& p = *product;
    if (p.dtype != CKPD_FLOAT32 && p.dtype != CKPD_BFLOAT16) return "the CPU product takes float32 or bfloat16";
    p.paired = 0;
#ifdef CKPD_X86
    // Scaled rows are no longer bf16.
    p.paired = p.dtype == CKPD_BFLOAT16 && !p.scale && p.place.isa == CKPD_AVX512 && has_avx512_bf16();
#endif
    p.square_parts = kPanelLines / kPackLines;
    p.workspace_floats = ProductLayout(p).floats;
    return nullptr;
}

const char* ckpd_product_run(const ckpd_product* product) {
    const ckpd_product& p = *product;
    const ProductLayout layout(p);
    const auto pack = CKPD_KERNEL(p.place.isa, product_pack), multiply = CKPD_KERNEL(p.place.isa, product_multiply);
    for (int64_t first = 0; first < p.rows; first += layout.chunk_rows) {
        const int64_t packs = ceil_div(layout.lines(first), kPackLines), tiles = layout.x_squares * layout.y_squares;
        parallel_for(packs, p.place.threads, [&](int64_t task, int) { pack(p, first, task); });
        parallel_for(tiles, p.place.threads, [&](int64_t task, int) { multiply(p, first, task); });
    }
    return nullptr;
}
