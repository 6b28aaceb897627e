// The forward scan of a tile.
#pragma once

#include "scan_tile.cuh"

namespace {

template <typename S>
struct ForwardShared {
    Operands<S> operands;
    float partial_y[S::kSteps][S::kStateThreads * S::kChannels + S::kPorters];  // one for each row of workers
};

template <typename S, typename T>
CKPD_DEVICE void forward_tile(const ckpd_scan& s, const Tile<S>& tile, ForwardShared<S>& shared) {
    const Worker<S> worker(s, tile);
    const Porter<S, T> porter(s, tile);
    typename Porter<S, T>::Fetched fetched;
    Patch<S> h;
    worker.read_state(s, tile, s.first, h);

    porter.fetch(0, fetched);
    const int chunks = ceil_div(tile.segment.end - tile.segment.begin, S::kSteps);
    CKPD_ROLLED for (int chunk = 0; chunk < chunks; ++chunk) {
        porter.stage(fetched, shared.operands);
        const int token = fetched.tokens.of_channels;
        float y[S::kCarriedChannels];
        porter.each([&](int i) { y[i] = porter.skip[i] * float(fetched.u[i]); });
        typename Porter<S, T>::Carried z{};
        if (s.z.data) porter.read(s.z, token, z);
        porter.fetch(chunk + 1, fetched);
        __syncthreads();

        CKPD_UNROLL for (int t = 0; t < S::kSteps; ++t) {
            const auto x = worker.read(shared.operands, t);
            worker.advance(x, h, h);
            float sum[S::kPatchChannels];
            worker.each([&](int c, int n) { sum[c] = n ? fmaf(h[c][n], x.C(n), sum[c]) : h[c][n] * x.C(n); });
            float* row = shared.partial_y[t] + worker.row * S::kChannels;
            CKPD_UNROLL for (int c = 0; c < S::kPatchChannels; c += 2)
                *reinterpret_cast<float2*>(row + worker.channel(c)) = {sum[c], sum[c + 1]};
        }
        __syncthreads();

        CKPD_UNROLL for (int row = 0; row < S::kStateThreads; ++row)
            porter.each([&](int i) { y[i] += shared.partial_y[porter.step][row * S::kChannels + porter.channel(i)]; });
        if (s.z.data) {
            porter.write(s.y, token, y);
            porter.each([&](int i) { y[i] *= float(z[i]) * sigmoid(float(z[i])); });
        }
        porter.write(s.out, token, y);
    }

    worker.write_state(s, tile, s.state, h);
}

template <typename S, typename T>
CKPD_DEVICE void scan_forward(const ckpd_scan& s) {
    auto& shared = *reinterpret_cast<ForwardShared<S>*>(shared_memory());
    Tile<S>::for_each(s, blockIdx.x, [&](const Tile<S>& tile) { forward_tile<S, T>(s, tile, shared); });
}

}  // namespace
