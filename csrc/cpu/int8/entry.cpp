// The entry points of the int8 linear layer: they split a call into tasks for the chosen instruction set.
#include <atomic>

#include "../parallel.h"
#include "layout.h"

#ifdef CKPD_X86
#include <cpuid.h>
#endif
#ifdef __linux__
#include <sys/syscall.h>
#include <unistd.h>
#endif

namespace avx2 { extern const Int8Kernels int8_kernels; }
namespace avx_vnni { extern const Int8Kernels int8_kernels; }
namespace avx512_vnni { extern const Int8Kernels int8_kernels; }
namespace amx { extern const Int8Kernels int8_kernels; }

namespace {

// Below so many multiplications, waking a second thread costs more than it saves.
constexpr int64_t kWorkForThreads = 1 << 21;
constexpr int64_t kBytesForThreads = 1 << 17;

const Int8Kernels* kernels_of([[maybe_unused]] int64_t isa) {
#ifdef CKPD_INT8_avx2
    if (isa == CKPD_INT8_AVX2) return &avx2::int8_kernels;
#endif
#ifdef CKPD_INT8_avx_vnni
    if (isa == CKPD_INT8_AVX_VNNI) return &avx_vnni::int8_kernels;
#endif
#ifdef CKPD_INT8_avx512_vnni
    if (isa == CKPD_INT8_AVX512_VNNI) return &avx512_vnni::int8_kernels;
#endif
#ifdef CKPD_INT8_amx
    if (isa == CKPD_INT8_AMX) return &amx::int8_kernels;
#endif
    return nullptr;
}

bool processor_has([[maybe_unused]] int64_t isa) {
#ifdef CKPD_X86
    const ckpd_place vectors{1, isa >= CKPD_INT8_AVX512_VNNI ? CKPD_AVX512 : CKPD_AVX2, 0, nullptr};
    unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;
    if (ckpd_check(&vectors)) return false;
    __get_cpuid_count(7, isa == CKPD_INT8_AVX_VNNI, &eax, &ebx, &ecx, &edx);
    if (isa == CKPD_INT8_AVX2) return true;
    if (isa == CKPD_INT8_AVX_VNNI) return eax >> 4 & 1;
    if (isa == CKPD_INT8_AVX512_VNNI) return ecx >> 11 & 1;
#ifdef __linux__
    // Linux gives a process the tile registers only on request.
    constexpr int kRequestPermission = 0x1023, kTileData = 18;
    return (edx >> 25 & 1) && syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
#endif
#endif
    return false;
}

// Part `index` of `parts` nearly equal ones, in multiples of `unit`.
Span part(int64_t index, int64_t parts, int64_t size, int64_t unit) {
    return {size / unit * index / parts * unit, size / unit * (index + 1) / parts * unit};
}

void run(const ckpd_int8& c) {
    const Layout l(c);
    const Int8Kernels& kernels = *kernels_of(c.isa);
    const int64_t threads = l.rows * l.inputs * l.outputs < kWorkForThreads ? 1 : c.threads;
    const int64_t tiles = l.rows / l.tile_rows, blocks = ceil_div(l.rows, kTaskRows);
    kernels.arrange(c);
    if (blocks >= 2 * threads || threads == 1) {
        // With rows for every thread, each multiplies those that it has just rounded, from its own cache.
        const int64_t tasks = round_up(blocks, threads);
        parallel_for(tasks, threads, [&](int64_t task, int thread) {
            const Span rows = part(task, tasks, l.rows, l.tile_rows);
            kernels.quantize(c, rows, thread);
            kernels.multiply(c, rows, {0, l.outputs});
        });
        return;
    }
    const int64_t shares = lesser(tiles, threads);
    parallel_for(shares, threads, [&](int64_t task, int thread) {
        kernels.quantize(c, part(task, shares, l.rows, l.tile_rows), thread);
    });
    const int64_t strips = lesser(l.outputs / kTaskColumns, round_up(ceil_div(2 * threads, blocks), 2));
    parallel_for(blocks * strips, threads, [&](int64_t task, int) {
        kernels.multiply(c, part(task % blocks, blocks, l.rows, l.tile_rows),
                         part(task / blocks, strips, l.outputs, kTaskColumns));
    });
}

}  // namespace

const char* ckpd_int8_check(const ckpd_int8* call) {
    if (!kernels_of(call->isa)) return "this build lacks the instruction set";
    return processor_has(call->isa) ? nullptr : "this CPU lacks the instruction set";
}

const char* ckpd_int8_plan(ckpd_int8* call) {
    const Layout l(*call);
    call->packed_bytes = l.outputs / kPanel * l.panel_bytes;
    call->workspace_bytes = l.bytes;
    return nullptr;
}

const char* ckpd_int8_pack(const ckpd_int8* call) {
    const auto pack = kernels_of(call->isa)->pack;
    parallel_for(Layout(*call).outputs / kPanel, call->threads,
                 [&](int64_t panel, int thread) { pack(*call, panel, thread); });
    return nullptr;
}

const char* ckpd_int8_run(ckpd_int8* call) {
    run(*call);
    call->flat_groups = 0;
    for (int64_t group = 0; call->flat && group < call->rows / call->group; ++group) {
        call->flat_groups += call->flat[group] = kernels_of(call->isa)->is_flat(*call, group);
    }
    return nullptr;
}

const char* ckpd_factor_run(const ckpd_factor* call) {
    const ckpd_factor& c = *call;
    const int64_t columns = round_up(c.columns, kTaskColumns);
    const int64_t tasks = c.rows * c.columns * c.rank < kWorkForThreads / 4 ? 1 : lesser(c.threads, columns / kTaskColumns);
    parallel_for(tasks, tasks > 1 ? c.threads : 1,
                 [&](int64_t task, int) { kernels_of(c.isa)->factor(c, part(task, tasks, columns, kTaskColumns)); });
    return nullptr;
}

const char* ckpd_checksum_run(ckpd_checksum* call) {
    const int64_t bytes = call->bytes, tasks = bytes < kBytesForThreads ? 1 : call->threads;
    std::atomic<uint64_t> sum{0};
    parallel_for(tasks, tasks, [&](int64_t task, int) {
        const Span span = part(task, tasks, round_up(bytes, 64), 64);
        sum += kernels_of(call->isa)->checksum(call->data, {span.first, lesser(span.end, bytes)});
    });
    call->sum = sum;
    return nullptr;
}
