"""Compares a backend of a scan or of the causal convolution with the reference in float64."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ckpd_fast.ops._backends import REFERENCE


def fixed_inputs(*shapes: tuple[int, ...]) -> list[Tensor]:
    """Normal float32 samples that are the same on every call."""
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu") for shape in shapes]


def largest_error(op: Callable[..., Tensor], inputs: Sequence[Tensor], device: torch.device, backend: str) -> float:
    """The largest error of the output and the gradients, each relative to its largest value; inf if any is NaN."""
    # The reference goes first, so that `last_choices` is left describing the backend under test.
    exact = _results(op, [tensor.double() for tensor in inputs], REFERENCE)
    found = _results(op, [tensor.to(device) for tensor in inputs], backend)
    errors = [(ours.cpu() - theirs).abs().max() / theirs.abs().max() for ours, theirs in zip(found, exact, strict=True)]
    return torch.stack(errors).nan_to_num(torch.inf, torch.inf).max().item()


def _results(op: Callable[..., Tensor], inputs: list[Tensor], backend: str) -> list[Tensor]:
    with torch.inference_mode(False), torch.enable_grad():
        leaves = [tensor.clone().requires_grad_() for tensor in inputs]
        out = op(*leaves, backend=backend)
        weights = torch.arange(out.numel(), device="cpu").cos().view(out.shape).to(out)
        return [out.detach(), *torch.autograd.grad(out, leaves, weights)]
