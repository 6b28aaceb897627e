// The scan's entry points in libckpd_cuda: they pick a tile shape, plan the buffers and launch.
#include "scan_backward.cuh"
#include "scan_forward.cuh"

namespace {

// Patch channels and states; threads along each; steps in a chunk; blocks on an SM.
// With few states, small patches keep enough threads busy. With many, large ones save shared-memory traffic.
using FewStatesForward = Shape<2, 2, 16, 8, 16, 3>;
using FewStatesBackward = Shape<2, 4, 16, 4, 8, 4>;
using ManyStatesForward = Shape<4, 8, 8, 16, 8, 3>;
using ManyStatesBackward = Shape<4, 4, 8, 16, 8, 2>;

// An A100 has 164 KB of shared memory on each SM, and keeps 1 KB of it for each block.
template <typename S>
constexpr bool kAllResident = S::kResident * (sizeof(BackwardShared<S>) + 1024) <= 164 * 1024;
static_assert(kAllResident<FewStatesBackward> && kAllResident<ManyStatesBackward>);

struct Variant {
    void (*kernel)(ckpd_scan);
    int threads, channels, states;
    size_t shared_bytes;
    int64_t tasks, floats_per_block;
};

template <typename S, typename T>
Variant forward_variant(const ckpd_scan& s) {
    return {scan_forward<S, T>, S::kThreads, S::kChannels, S::kStates, sizeof(ForwardShared<S>), count_tasks<S>(s), 0};
}

template <typename S, typename T>
Variant backward_variant(const ckpd_scan& s) {
    return {scan_backward<S, T>,       S::kThreads,       S::kChannels,           S::kStates,
            sizeof(BackwardShared<S>), count_tasks<S>(s), checkpoint_floats<S>(s)};
}

template <typename Body>
const char* with_variant(const ckpd_scan& s, Body body) {
    return with_dtype(s.dtype, [&](auto element) {
        using T = decltype(element);
        // The larger tile wins once the states fill more than half of it.
        if (s.backward)
            return body(s.states > ManyStatesBackward::kStates / 2 ? backward_variant<ManyStatesBackward, T>(s)
                                                                   : backward_variant<FewStatesBackward, T>(s));
        return body(s.states > ManyStatesForward::kStates / 2 ? forward_variant<ManyStatesForward, T>(s)
                                                              : forward_variant<FewStatesForward, T>(s));
    });
}

}  // namespace

int ckpd_abi_version() { return CKPD_ABI_VERSION; }

const char* ckpd_check(const ckpd_place* place) {
    CKPD_TRY(cudaSetDevice(place->device));
    // Fails on an old driver, on a GPU that the library has no code for, and on one with too little shared memory.
    CKPD_TRY(cudaFuncSetAttribute(scan_backward<ManyStatesBackward, float>, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                  sizeof(BackwardShared<ManyStatesBackward>)));
    return nullptr;
}

const char* ckpd_scan_plan(ckpd_scan* scan) {
    ckpd_scan& s = *scan;
    return with_variant(s, [&](const Variant& v) -> const char* {
        if (v.tasks > kMaxBlocks) return "too many sequences and channels for one launch";
        s.padded_states = ceil_div(s.states, v.states) * v.states;
        s.accumulate = s.height || s.padded_states > v.states;
        // Atomic adds commute exactly when no two blocks share an address.
        s.batch_parts = s.deterministic ? s.batch : 1;
        s.channel_parts = s.deterministic ? ceil_div(s.channels, v.channels) : 1;

        int processors, resident;
        CKPD_TRY(cudaSetDevice(s.place.device));
        CKPD_TRY(cudaFuncSetAttribute(v.kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, v.shared_bytes));
        CKPD_TRY(cudaDeviceGetAttribute(&processors, cudaDevAttrMultiProcessorCount, s.place.device));
        CKPD_TRY(cudaOccupancyMaxActiveBlocksPerMultiprocessor(&resident, v.kernel, v.threads, v.shared_bytes));
        s.workspace_floats = lesser(v.tasks, int64_t(processors) * resident) * v.floats_per_block;
        return resident ? nullptr : "the kernel does not fit this GPU";
    });
}

const char* ckpd_scan_run(const ckpd_scan* scan) {
    return with_variant(*scan, [&](const Variant& v) {
        const int64_t blocks = scan->backward ? scan->workspace_floats / v.floats_per_block : v.tasks;
        return launch(v.kernel, *scan, blocks, v.threads, v.shared_bytes);
    });
}
