"""Compares a backend of an op with the reference in float64."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ckpd_fast.ops.backends import REFERENCE


def fixed_inputs(*shapes: tuple[int, ...], dtype: torch.dtype = torch.float32) -> list[Tensor]:
    """Normal samples that are the same on every call."""
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu").to(dtype) for shape in shapes]


def relative_error(actual: Tensor, exact: Tensor) -> float:
    """max |actual − exact| / max |exact|; infinite if `actual` is not finite."""
    actual, exact = actual.detach().to(exact.device).double(), exact.detach().double()
    return ((actual - exact).abs().max() / exact.abs().max().clamp_min(1e-300)).nan_to_num(torch.inf, torch.inf).item()


def largest_error(op: Callable[..., Tensor], inputs: Sequence[Tensor], device: torch.device, backend: str) -> float:
    """The largest error of the output and the gradients, each relative to its largest value."""
    # The reference goes first, so that `last_choices` is left describing the backend under test.
    exact = _results(op, [tensor.double() for tensor in inputs], REFERENCE)
    found = _results(op, [tensor.to(device) for tensor in inputs], backend)
    return max(map(relative_error, found, exact))


def step_error(op: Callable[..., Tensor], inputs: Sequence[Tensor], device: torch.device, backend: str) -> float:
    """As `largest_error`, for the output of an op that updates its first input, and for that input."""
    exact, found = [tensor.double() for tensor in inputs], [tensor.to(device, copy=True) for tensor in inputs]
    expected = op(*exact, backend=REFERENCE)
    return max(relative_error(op(*found, backend=backend), expected), relative_error(found[0], exact[0]))


def _results(op: Callable[..., Tensor], inputs: list[Tensor], backend: str) -> list[Tensor]:
    with torch.inference_mode(False), torch.enable_grad():
        leaves = [tensor.clone().requires_grad_() for tensor in inputs]
        out = op(*leaves, backend=backend)
        weights = torch.arange(out.numel(), device="cpu").cos().view(out.shape).to(out)
        return [out.detach(), *torch.autograd.grad(out, leaves, weights)]
