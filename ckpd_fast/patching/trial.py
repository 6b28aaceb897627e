"""Runs a model on the user's batches without changing it, and measures its layers and its outputs."""

from collections.abc import Callable, Iterable, Mapping
from itertools import count, islice
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from ckpd_fast import ops
from ckpd_fast.ops.adapter import Start
from ckpd_fast.patching.linear import Int8

# Two numbers a channel need few rows, and `batches` may be a whole data loader.
_MOST_BATCHES = 4
# So many rows of a layer's input, and values of an output, are compared.
_ROWS, _VALUES = 128, 1 << 22
_clock = count()


class Trial:
    def __init__(self, model: nn.Module, batches: Any, forward: Callable[[nn.Module, Any], object] | None) -> None:
        if isinstance(batches, Tensor | Mapping):
            batches = [batches]
        if not isinstance(batches, Iterable) or isinstance(batches, str):
            raise TypeError(f"batches: expected a list or a data loader, got {type(batches).__name__}")
        self._model, self._forward = model, forward or _call
        with torch.random.fork_rng(devices=[]):  # a loader that shuffles draws its seed
            self._batches = list(islice(batches, _MOST_BATCHES))
        if not self._batches:
            raise ValueError("batches: there is none; give a few of the kind that the model will see")

    def run(self) -> list[Tensor]:
        """Rows of each floating-point output. The model is in eval mode, and draws the same numbers in every run."""
        modes = {module: module.training for module in self._model.modules()}
        gpus = {p.device.index for p in self._model.parameters() if p.is_cuda}
        fast_path = torch.backends.mha.get_fastpath_enabled()
        try:
            # It would skip the layers that training calls.
            torch.backends.mha.set_fastpath_enabled(False)
            for module in modes:
                module.training = False
            with torch.inference_mode(False), torch.no_grad(), torch.random.fork_rng(devices=gpus):
                outputs = (self._forward(self._model, batch) for batch in self._batches)
                return [_sample(y) for output in outputs for y in tree_leaves(output) if _is_float(y)]
        finally:
            torch.backends.mha.set_fastpath_enabled(fast_path)
            for module, training in modes.items():
                module.training = training


def _call(model: nn.Module, batch: Any) -> object:
    """From a tensor, a keyword dict, or an `(input, label)` pair of either."""
    inputs = batch[0] if isinstance(batch, tuple | list) and batch else batch
    if not isinstance(inputs, Tensor | Mapping):
        expected = "tensors, (input, label) pairs or keyword dicts"
        raise TypeError(f"batches: expected {expected}, got {type(inputs).__name__}; pass forward= for other kinds")
    device = next((p.device for p in model.parameters() if not p.is_meta), None)
    # Copies, since a model may write into its input.
    inputs = tree_map_only(
        Tensor, lambda x: x.to(device, copy=True), inputs if isinstance(inputs, Tensor) else dict(inputs)
    )
    return model(inputs) if isinstance(inputs, Tensor) else model(**inputs)


def _is_float(y: object) -> bool:
    return (
        isinstance(y, Tensor)
        and y.is_floating_point()
        and y.layout == torch.strided
        and not y.is_nested
        and y.numel() > 0
    )


def _sample(y: Tensor, most: int | None = None) -> Tensor:
    rows = y.reshape(-1, y.shape[-1]) if y.ndim > 1 else y.reshape(1, -1) if y.ndim else y.reshape(1, 1)
    most = min(len(rows), most or max(1, _VALUES // rows.shape[1]))
    return rows[torch.linspace(0, len(rows) - 1, most, device=rows.device).long()].to("cpu", torch.float32)


def distance(found: list[Tensor], exact: list[Tensor], words: int | None) -> float:
    """The largest error of any output, as a share of its spread. Outputs of `words` columns are taken as logits."""
    if [y.shape for y in found] != [y.shape for y in exact]:
        return torch.inf
    # The loss of a few samples moves by chance, so it counts only where the model gives nothing else.
    pairs = list(zip(found, exact, strict=True))
    pairs = [pair for pair in pairs if pair[1].numel() > 1] or pairs
    return max((_distance(*pair, words) for pair in pairs), default=0.0)


def _distance(found: Tensor, exact: Tensor, words: int | None) -> float:
    """A loss changes with the square of the outputs' error, hence the roots."""
    counted = exact.abs() < 1e30  # masks fill in infinity or the least float
    if exact.shape[1] == words and counted.all():
        odds, rounded = exact.log_softmax(1), found.log_softmax(1)
        rise, entropy = (odds.exp() * (odds - rounded)).sum(1).mean(), -(odds.exp() * odds).sum(1).mean()
        return float((rise.abs() / entropy.clamp(min=1)).sqrt().nan_to_num(torch.inf))
    error, exact = torch.where(counted, found - exact, 0), torch.where(counted, exact, 0)
    size = exact.norm()
    if exact.numel() == 1:
        return float((error.abs() / size.clamp(min=1)).sqrt().nan_to_num(torch.inf))
    # Logits may share a large offset, which means nothing and would hide the error.
    if exact.shape[1] >= 16:
        error, exact = error - error.mean(1, keepdim=True), exact - exact.mean(1, keepdim=True)
    if len(exact) >= 16:
        exact = exact - exact.mean(0)
    return float((error.norm() / exact.norm().clamp(min=1e-3 * size + 1e-30)).nan_to_num(torch.inf))


class Recorder(Int8):
    """In the place of a layer's `Int8`, it computes exactly, and measures the layer's inputs."""

    def __init__(self, compares: bool) -> None:
        self.rows, self.last_call, self._compares = 0, -1, compares
        self._sample: tuple[Tensor, Tensor] | None = None

    def takes(self, x: Tensor) -> bool:
        """Also on a GPU, so that a model which moves to a CPU has its scales."""
        return not x.is_nested and x.layout == torch.strided and x.is_floating_point() and x.ndim > 0

    def product(
        self, x: Tensor, weight: Tensor, bias: Tensor | None, b: Any, a: Any, start: Start, keep: Any
    ) -> Tensor:
        if x.numel():
            self._add(x.reshape(-1, x.shape[-1]).float())
            if self._compares and self._sample is None:
                self._sample = _sample(x, _ROWS), weight
        return (
            F.linear(x, weight, bias)
            if b is None
            else ops.int8_linear(x, weight, bias, b, a, start=start, backend="float")
        )

    def _add(self, rows: Tensor) -> None:
        self.last_call = next(_clock)
        std, mean = torch.std_mean(rows, 0, correction=0)
        if self.rows:
            share = len(rows) / (self.rows + len(rows))
            std = (
                self.std.square().lerp(std.square(), share) + share * (1 - share) * (mean - self.mean).square()
            ).sqrt()
            mean = self.mean.lerp(mean, share)
        self.mean, self.std, self.rows = mean, std, self.rows + len(rows)

    def error(self) -> float:
        """The layer's own error in int8, for a typical row, as a share of what sets that row's output apart."""
        assert self._sample
        x, weight = self._sample
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            exact = F.linear(x, weight.float())
            error = (ops.int8_linear(x, weight, mean=self.mean, std=self.std) - exact).norm(dim=1)
            varying = (exact - exact.median(0).values).norm(dim=1) if len(x) >= 16 else exact.norm(dim=1)
            shares = error / varying.clamp(min=0.1 * varying.mean() + 1e-3 * exact.norm(dim=1).mean() + 1e-30)
            return float(shares.square().mean().sqrt().nan_to_num(torch.inf))
