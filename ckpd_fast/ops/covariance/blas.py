"""XᵀX and YᵀX by one of PyTorch's matmuls, with float32 sums."""

import torch
from torch import Tensor

from ckpd_fast.ops import gemm


def refusal(x: Tensor, *_: Tensor) -> str | None:
    library = torch.backends.cuda if x.is_cuda else torch.backends.mkldnn
    exact = library.matmul.fp32_precision in ("none", "ieee")
    return None if exact else "float32 matmuls are set to a lower precision"


def slower_for_cross(*tensors: Tensor) -> str | None:
    """YᵀX has no symmetry for our own kernel to use."""
    if tensors[0].is_cuda or any(tensor.dtype != torch.float32 for tensor in tensors):
        return "it is the faster only in float32 on a CPU"
    return "MKL leaves this processor's AVX-512 unused" if gemm.onednn_is_faster() else None


def accumulate(out: Tensor, sumsq: Tensor | None, y: Tensor, x: Tensor, scale: Tensor | None) -> None:
    """As `kernels.covariance.accumulate`."""
    weights = None if scale is None else scale.square().repeat_interleave(len(x) // len(scale))
    if x.is_cuda and x.dtype == y.dtype and x.itemsize == 2 and weights is None:
        out += torch.mm(y.T, x, out_dtype=torch.float32)
    else:
        x, y = (x.float(),) * 2 if y is x else (x.float(), y.float())
        out.addmm_((y if weights is None else y * weights[:, None]).T, x)
    if sumsq is not None:
        squares = torch.linalg.vector_norm(x, dim=1, dtype=torch.float32).square()
        sumsq += (squares if weights is None else squares * weights).sum()
