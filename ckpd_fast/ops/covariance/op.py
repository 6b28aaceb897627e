"""Streaming second moments of a layer's rows: XᵀX, and YᵀX for wide layers."""

from dataclasses import replace

import torch
from torch import Tensor

from ckpd_fast.ops import tuning
from ckpd_fast.ops.backends import REFERENCE, Backend, Op
from ckpd_fast.ops.bridges import libraries, to_triton
from ckpd_fast.ops.checks import check_rows, check_shape, check_tensors
from ckpd_fast.ops.covariance import blas, native, reference
from ckpd_fast.ops.probe import fixed_inputs, relative_error
from ckpd_fast.ops.tracing import is_eager, refuse_derivative


def _triton(out: Tensor, sumsq: Tensor | None, y: Tensor, x: Tensor, scale: Tensor | None) -> None:
    import ckpd_fast.kernels.covariance as covariance

    decision, sizes = "covariance tile" if sumsq is None else "cross tile", (len(x), *out.shape)
    tiles = covariance.tiles_for(x.device)
    tile = tuning.choose(decision, tiles, covariance.USUAL_TILE, x.device, x.dtype, sizes)
    covariance.accumulate(out, sumsq, y, x, scale, tiles[tile])


_OURS = {
    to_triton.TRITON: to_triton.backend(_triton),
    libraries.NATIVE: Backend(native.accumulate, native.refusal, ("cpu",)),
}
_BLAS = Backend(blas.accumulate, blas.refusal)
# It rounds as the user has allowed matmuls to, so no table may prefer it: it runs only where nothing else can.
_LAST = {REFERENCE: Backend(reference.accumulate, auto_on=())}
COVARIANCE = Op("accumulate_covariance", _OURS | {"blas": _BLAS} | _LAST)
CROSS = Op("accumulate_cross", {"blas": replace(_BLAS, slower=blas.slower_for_cross)} | _OURS | _LAST)


def accumulate_covariance(cov: Tensor, x: Tensor, *, scale: Tensor | None = None, backend: str = "auto") -> None:
    """cov += Σᵢ scaleᵢ² xᵢᵀ xᵢ in place, where xᵢ holds the rows of `x[i]`.

    `cov` is fp32 (d, d), `x` is (..., d) of any floating dtype, and `scale` is None or fp32 (x.shape[0],).
    Sums are fp32, also under autocast, and are not differentiated. The call never waits for the device:
    a non-finite `x` shows as a non-finite diagonal. Backends: `"triton"`, `"native"` (CPU), `"blas"`
    (one of PyTorch's matmuls) and `"reference"`.

    Example:
        ```python
        cov = torch.zeros(64, 64)
        for tokens in torch.randn(3, 8, 50, 64):
            ckpd.ops.accumulate_covariance(cov, tokens)
        ```
    """
    _check({"x": x}, {"cov": cov}, scale)
    check_shape("cov", cov, rows=x.shape[-1], columns=x.shape[-1])
    with torch.no_grad():
        if is_eager(cov, x):
            _accumulate(COVARIANCE, cov, None, x, x, scale, backend)
        else:
            _covariance(cov, x, scale, backend)


def accumulate_cross(
    cross: Tensor, sumsq: Tensor, y: Tensor, x: Tensor, *, scale: Tensor | None = None, backend: str = "auto"
) -> None:
    """cross += Σᵢ scaleᵢ² yᵢᵀ xᵢ and sumsq += Σᵢ scaleᵢ² ‖xᵢ‖² in place.

    `cross` is fp32 (d_out, d_in), `sumsq` is fp32 (), `y` is (..., d_out) and `x` is (..., d_in).
    A non-finite `x` shows in `sumsq`. Otherwise as `accumulate_covariance`.
    """
    _check({"x": x, "y": y}, {"cross": cross, "sumsq": sumsq}, scale)
    if y.shape[:-1] != x.shape[:-1]:
        raise ValueError(f"y: expected the rows of x, {tuple(x.shape[:-1])}, got {tuple(y.shape[:-1])}")
    check_shape("cross", cross, d_out=y.shape[-1], d_in=x.shape[-1])
    check_shape("sumsq", sumsq)
    with torch.no_grad():
        if is_eager(cross, y, x):
            _accumulate(CROSS, cross, sumsq, y, x, scale, backend)
        else:
            _cross(cross, sumsq, y, x, scale, backend)


def _check(inputs: dict[str, Tensor], sums: dict[str, Tensor], scale: Tensor | None) -> None:
    check_tensors(inputs | sums, {"scale": scale})
    refuse_derivative("accumulate_covariance", *inputs.values())
    for name, rows in inputs.items():
        check_rows(name, rows)
    for name, tensor in (sums | {"scale": scale}).items():
        if tensor is not None and tensor.dtype != torch.float32:
            raise TypeError(f"{name}: expected float32, got {tensor.dtype}")
    for name, tensor in sums.items():
        if any(stride == 0 and size > 1 for stride, size in zip(tensor.stride(), tensor.shape, strict=True)):
            raise ValueError(f"{name}: is an expanded view, which cannot be written in place")
    if scale is not None and inputs["x"].ndim == 1:
        raise ValueError("scale: needs an x of shape (images, ..., channels)")
    check_shape("scale", scale, images=inputs["x"].shape[0])


def _accumulate(
    op: Op, out: Tensor, sumsq: Tensor | None, y: Tensor, x: Tensor, scale: Tensor | None, backend: str
) -> None:
    accumulate = op.pick(backend, x, y)
    if x.numel():
        rows = x.reshape(-1, x.shape[-1])
        with torch.autocast(x.device.type, enabled=False), torch.cuda.device_of(x):
            accumulate(out, sumsq, rows if sumsq is None else y.reshape(-1, y.shape[-1]), rows, scale)
        torch.autograd.graph.increment_version([out] if sumsq is None else [out, sumsq])


@torch.library.custom_op("ckpd_fast::accumulate_covariance", mutates_args=("cov",))
def _covariance(cov: Tensor, x: Tensor, scale: Tensor | None, backend: str) -> None:
    _accumulate(COVARIANCE, cov, None, x, x, scale, backend)


@torch.library.custom_op("ckpd_fast::accumulate_cross", mutates_args=("cross", "sumsq"))
def _cross(cross: Tensor, sumsq: Tensor, y: Tensor, x: Tensor, scale: Tensor | None, backend: str) -> None:
    _accumulate(CROSS, cross, sumsq, y, x, scale, backend)


def probe(device: torch.device, backend: str, dtype: torch.dtype, cross: bool = False) -> float:
    """The largest relative error against float64, adding to non-zero sums, in each form that the kernels take."""
    errors = []
    # A GPU splits the rows once they are many.
    for tokens, scaled in [(50, True), (200, False)]:
        x, y, factors = fixed_inputs((3, tokens, 144), (3, tokens, 48), (3,))
        x, y, scale = x.to(device, dtype), (y if cross else x).to(device, dtype), factors.to(device) if scaled else None
        out, sumsq = (torch.ones(shape, dtype=torch.float32, device=device) for shape in ((y.shape[-1], 144), ()))
        product, squares = reference.sums(y, x, scale, torch.float64)
        if cross:
            accumulate_cross(out, sumsq, y, x, scale=scale, backend=backend)
            errors.append(relative_error(sumsq, 1 + squares))
        else:
            accumulate_covariance(out, x, scale=scale, backend=backend)
        errors.append(relative_error(out, 1 + product))
    return max(errors)
