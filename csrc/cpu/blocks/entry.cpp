// The entry points of attention and GELU. An attention task is one head of one image.
#include "../parallel.h"
#include "blocks.h"

namespace {

constexpr int64_t kGeluTask = 1 << 15;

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

const char* ckpd_gelu_run(const ckpd_gelu* call) {
    const auto kernel = CKPD_KERNEL(call->place.isa, gelu);
    const int64_t tasks = ceil_div(call->count, kGeluTask);
    parallel_for(tasks, lesser(call->place.threads, tasks), [&](int64_t task, int) {
        kernel(*call, task * kGeluTask, lesser((task + 1) * kGeluTask, call->count));
    });
    return nullptr;
}
