// cuSOLVER's batched eigensolver on the host, by Jacobi rotations. It is compiled against the real header, so the
// signatures and the values of the enums are cuSOLVER's own.
#include <cusolverDn.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <vector>

constexpr size_t kDeviceBytes = 96, kHostBytes = 40;
static int token;

cusolverStatus_t cusolverDnCreate(cusolverDnHandle_t* handle) {
    return *handle = reinterpret_cast<cusolverDnHandle_t>(&token), CUSOLVER_STATUS_SUCCESS;
}

cusolverStatus_t cusolverDnCreateParams(cusolverDnParams_t* params) {
    return *params = reinterpret_cast<cusolverDnParams_t>(&token + 1), CUSOLVER_STATUS_SUCCESS;
}

cusolverStatus_t cusolverDnSetStream(cusolverDnHandle_t, cudaStream_t stream) {
    return stream == cudaStream_t(1ll << 40) ? CUSOLVER_STATUS_SUCCESS : CUSOLVER_STATUS_INVALID_VALUE;
}

cusolverStatus_t cusolverDnXsyevBatched_bufferSize(cusolverDnHandle_t, cusolverDnParams_t, cusolverEigMode_t,
                                                   cublasFillMode_t, int64_t, cudaDataType, const void*, int64_t,
                                                   cudaDataType, const void*, cudaDataType, size_t* device,
                                                   size_t* host, int64_t batch) {
    return *device = kDeviceBytes * batch, *host = kHostBytes, CUSOLVER_STATUS_SUCCESS;
}

static void rotate(double& a, double& b, double angle) {
    const double first = a;
    a = std::cos(angle) * first - std::sin(angle) * b;
    b = std::sin(angle) * first + std::cos(angle) * b;
}

cusolverStatus_t cusolverDnXsyevBatched(cusolverDnHandle_t handle, cusolverDnParams_t params, cusolverEigMode_t job,
                                        cublasFillMode_t fill, int64_t n, cudaDataType a_type, void* A, int64_t lda,
                                        cudaDataType w_type, void* W, cudaDataType type, void* device,
                                        size_t device_bytes, void* host, size_t host_bytes, int* info, int64_t batch) {
    if ((void*)handle != &token || (void*)params != &token + 1 || a_type != CUDA_R_64F || w_type != CUDA_R_64F ||
        type != CUDA_R_64F || device_bytes != kDeviceBytes * batch || host_bytes != kHostBytes)
        return CUSOLVER_STATUS_INVALID_VALUE;
    std::memset(device, 0, device_bytes), std::memset(host, 0, host_bytes);
    for (int64_t b = 0; b < batch; ++b) {
        double* columns = static_cast<double*>(A) + b * n * lda;
        std::vector<std::vector<double>> m(n, std::vector<double>(n)), v = m;
        for (int i = 0; i < n; v[i][i] = 1, ++i)
            for (int j = i; j < n; ++j)
                m[i][j] = m[j][i] = fill == CUBLAS_FILL_MODE_UPPER ? columns[j * lda + i] : columns[i * lda + j];
        for (int sweep = 0; sweep < 20; ++sweep)
            for (int i = 0; i < n; ++i)
                for (int j = i + 1; j < n; ++j) {
                    const double angle = std::atan2(2 * m[i][j], m[j][j] - m[i][i]) / 2;  // also sorts
                    for (int k = 0; k < n; ++k) rotate(m[i][k], m[j][k], angle), rotate(v[i][k], v[j][k], angle);
                    for (int k = 0; k < n; ++k) rotate(m[k][i], m[k][j], angle);
                }
        info[b] = std::isnan(m[0][0]);
        for (int i = 0; i < n; ++i) {
            static_cast<double*>(W)[b * n + i] = m[i][i];
            if (job == CUSOLVER_EIG_MODE_VECTOR) std::copy(v[i].begin(), v[i].end(), columns + i * lda);
        }
    }
    return CUSOLVER_STATUS_SUCCESS;
}
