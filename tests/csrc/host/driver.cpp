// The calls of CUDA's driver that ckpd_fast makes, declared by the real cuda.h. Kernels run on the host.
#include <cuda.h>
#include <dlfcn.h>

#include "device.h"

namespace {
thread_local int contexts = 0;

CUresult given(bool good) { return good && contexts ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE; }

struct Function {
    void (*run)(void* argument);
    int most_shared = 48 << 10;
};
}  // namespace

CUresult cuInit(unsigned) { return CUDA_SUCCESS; }
CUresult cuDeviceGet(CUdevice* device, int index) { return *device = index, CUDA_SUCCESS; }
CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice) { return *context = CUcontext(1ul << 40), CUDA_SUCCESS; }
CUresult cuCtxPushCurrent(CUcontext context) { return ++contexts, given(context == CUcontext(1ul << 40)); }
CUresult cuCtxPopCurrent(CUcontext*) { return contexts-- ? CUDA_SUCCESS : CUDA_ERROR_INVALID_CONTEXT; }
CUresult cuGetErrorString(CUresult, const char** text) { return *text = "a bad call, or a barrier that not all threads reach", CUDA_SUCCESS; }

// An sm_86, whose blocks get the least shared memory. Its multiprocessors are few, so that blocks take several tasks.
CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice) {
    switch (attribute) {
        case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT: return *value = 3, CUDA_SUCCESS;
        case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR: return *value = 8, CUDA_SUCCESS;
        case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR: return *value = 6, CUDA_SUCCESS;
        case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN: return *value = 99 << 10, CUDA_SUCCESS;
        default: return CUDA_ERROR_INVALID_VALUE;
    }
}

// The image is the path of a library.
CUresult cuModuleLoadData(CUmodule* module, const void* image) {
    return given((*module = CUmodule(dlopen(static_cast<const char*>(image), RTLD_NOW))));
}

CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char* name) {
    const auto run = reinterpret_cast<void (*)(void*)>(dlsym(module, (std::string("run_") + name).c_str()));
    return *function = CUfunction(new Function{run}), given(run);
}

CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute attribute, int value) {
    reinterpret_cast<Function*>(function)->most_shared = value;
    return given(attribute == CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES && value <= 99 << 10);
}

CUresult cuOccupancyMaxActiveBlocksPerMultiprocessor(int* blocks, CUfunction, int threads, size_t bytes) {
    return *blocks = 1, given(threads && bytes <= 99 << 10);
}

CUresult cuLaunchKernel(CUfunction handle, unsigned blocks, unsigned y, unsigned z, unsigned threads, unsigned ty,
                        unsigned tz, unsigned bytes, CUstream, void** arguments, void** extra) {
    const Function& function = *reinterpret_cast<Function*>(handle);
    bool good = blocks && threads && threads <= 1024 && y * z * ty * tz == 1 && !extra && int(bytes) <= function.most_shared;
    host::body = [&] { function.run(arguments[0]); };
    host::shared = malloc(bytes);
    gridDim = blocks;
    for (blockIdx.x = 0; good && blockIdx.x < blocks; ++blockIdx.x) {
        memset(host::shared, 0xff, bytes);  // NaN
        good = host::run_block(threads);
    }
    free(host::shared);
    return given(good);
}
