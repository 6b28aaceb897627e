"""YᵀX by one matmul. It has no symmetry for our own kernel to use."""

import torch
from torch import Tensor

from ckpd_fast.ops import gemm


def refusal(*tensors: Tensor) -> str | None:
    if not tensors[0].is_cpu or any(tensor.dtype != torch.float32 for tensor in tensors):
        return "it takes float32 on a CPU"
    if torch.backends.mkldnn.matmul.fp32_precision not in ("none", "ieee"):  # type: ignore[attr-defined]
        return "float32 matmuls are set to a lower precision"
    return "MKL leaves this processor's AVX-512 unused" if gemm.onednn_is_faster() else None


def accumulate(out: Tensor, sumsq: Tensor | None, y: Tensor, x: Tensor, scale: Tensor | None) -> None:
    """As `kernels.covariance.accumulate`, with `sumsq`."""
    assert sumsq is not None
    squares = torch.linalg.vector_norm(x, dim=1).square()
    if scale is not None:
        weights = scale.square().repeat_interleave(len(x) // len(scale))
        y, squares = y * weights[:, None], squares * weights
    out.addmm_(y.T, x)
    sumsq += squares.sum()
