// The entry points of blocks.h. An attention task is one head of one sequence.
#include "../parallel.h"
#include "blocks.h"

namespace {

// Calls the kernel on ranges of `size` items.
template <typename Call>
const char* in_ranges(void (*kernel)(const Call&, int64_t, int64_t), const Call& call, int64_t count, int64_t size) {
    const int64_t tasks = ceil_div(count, size);
    parallel_for(tasks, tasks > 1 ? call.place.threads : 1,
                 [&](int64_t task, int) { kernel(call, task * size, lesser((task + 1) * size, count)); });
    return nullptr;
}

int64_t attention_threads(const ckpd_attention& c) { return lesser(c.place.threads, c.batch * c.heads); }

}  // namespace

const char* ckpd_attention_plan(ckpd_attention* call) {
    call->workspace_floats = attention_threads(*call) * AttentionLayout(*call).floats;
    return nullptr;
}

const char* ckpd_attention_run(const ckpd_attention* call) {
    const ckpd_attention& c = *call;
    const auto kernel = CKPD_KERNEL(c.place.isa, attention);
    const int64_t threads = attention_threads(c), floats = c.workspace_floats / threads;
    parallel_for(c.batch * c.heads, threads,
                 [&](int64_t task, int thread) { kernel(c, task, c.workspace + thread * floats); });
    return nullptr;
}

const char* ckpd_activation_run(const ckpd_activation* call) {
    return in_ranges(CKPD_KERNEL(call->place.isa, activation), *call, call->count, kPointwiseTask);
}

const char* ckpd_norm_run(const ckpd_norm* call) {
    return in_ranges(CKPD_KERNEL(call->place.isa, norm), *call, call->rows, ceil_div(kPointwiseTask, call->columns));
}

const char* ckpd_mask_run(const ckpd_mask* call) {
    return in_ranges(CKPD_KERNEL(call->place.isa, mask), *call, call->count, kPointwiseTask);
}
