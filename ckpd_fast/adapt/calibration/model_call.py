"""One calibration batch: how to call the model on it, and which rows of a layer's input belong to which image."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from ckpd_fast.adapt.calibration.padding import Mask, Padding, refuse_unnamed_mask, unpadded


@dataclass(frozen=True)
class Batch:
    run: Callable[[], object]
    images: int
    sequence_first: bool
    """Whether the model's layers may see (length, images, width)."""
    padding: Padding

    def by_image(self, x: Tensor, sequence_first: bool) -> Tensor:
        """A layer's input or output (..., d) as (images, rows, d), or as (1, rows, d) if no axis counts the images."""
        leading = x.ndim > 1 and x.shape[0] % self.images == 0
        # Longformer turns its sequences round inside its attention.
        sequence_first = sequence_first or self.sequence_first or (bool(self.padding) and len(x) != self.images)
        if x.ndim > 2 and x.shape[1] == self.images and (sequence_first or not leading):
            x, leading = x.transpose(0, 1), True
        return x.reshape(self.images if leading else 1, -1, x.shape[-1])


class Caller:
    def __init__(
        self,
        model: nn.Module,
        batch_dim: int,
        forward: Callable[[nn.Module, Any], object] | None,
        mask: Callable[[Any], Mask] | None,
    ) -> None:
        self._model, self._batch_dim, self._forward, self._mask = model, batch_dim, forward, mask
        self._device = next(model.parameters()).device
        attentions = (module for module in model.modules() if isinstance(module, nn.MultiheadAttention))
        self._sequence_first = batch_dim == 1 or any(not attention.batch_first for attention in attentions)
        self._config = getattr(model, "config", None)
        self._encoder_decoder = bool(getattr(self._config, "is_encoder_decoder", False))

    def batch(self, item: Any) -> Batch:
        """From a tensor, a keyword dict, or an `(input, label)` pair of either; with `forward`, from anything."""
        pair = isinstance(item, tuple | list) and len(item) > 0
        inputs = item[0] if pair and not self._forward else item
        inputs, padded = (inputs, None) if self._mask or self._forward else self._with_mask(inputs)
        named = dict(_tensors(inputs, deep=bool(self._forward)))
        given = self._mask(item) if self._mask else None
        # A mask's first axis counts the images even where the inputs' does not.
        sizes = [x.shape[self._batch_dim] for key, x in named.items() if x.ndim > self._batch_dim and "mask" not in key]
        sizes = [len(given)] if isinstance(given, Tensor) and given.ndim == 2 else sizes
        if not sizes:
            expected = "tensors with a batch dimension, (input, label) pairs or keyword dicts"
            raise TypeError(f"batches: expected {expected}, got {type(inputs).__name__}")
        if self._mask:
            padding = Padding.given(given)
        elif padded is not None:
            padding = Padding.given(padded)
        else:
            if pair:
                refuse_unnamed_mask(item, self._batch_dim)
            padding = Padding.found(named, sizes[0], self._batch_dim, self._encoder_decoder)

        def run() -> None:
            if self._forward:
                self._forward(self._model, item)
            elif isinstance(inputs, Mapping):
                self._model(**{key: self._moved(value) for key, value in inputs.items()})
            else:
                self._model(self._moved(inputs))

        return Batch(run, sizes[0], self._sequence_first, padding)

    def _with_mask(self, inputs: Any) -> tuple[Any, Tensor | None]:
        """Padded token ids may bring no mask. A model that takes one gets it, and for any other it is returned."""
        named = inputs if isinstance(inputs, Mapping) else {"input_ids": inputs}
        ids = named.get("input_ids")
        if not isinstance(ids, Tensor) or ids.ndim != 2 or ids.is_floating_point() or "attention_mask" in named:
            return inputs, None
        if getattr(self._model, "main_input_name", None) == "input_ids":
            keep = unpadded(ids, getattr(self._config, "pad_token_id", None), self._config)
            return (inputs if keep is None else {**named, "attention_mask": keep.long()}), None
        table = next((module for module in self._model.modules() if isinstance(module, nn.Embedding)), None)
        return inputs, unpadded(ids.movedim(self._batch_dim, 0), getattr(table, "padding_idx", None), None)

    def _moved(self, value: Any) -> Any:
        # A copy to the host must block, or the model would read it unfinished.
        if not isinstance(value, Tensor) or self._device.type == "meta":
            return value
        return value.to(self._device, non_blocking=self._device.type == "cuda")


def _tensors(item: Any, deep: bool, key: str = "", depth: int = 0) -> Iterator[tuple[str, Tensor]]:
    if isinstance(item, Tensor):
        yield key, item
    elif isinstance(item, Mapping) and (deep or not depth):
        for name, value in item.items():
            yield from _tensors(value, deep, str(name), depth + 1)
    elif isinstance(item, tuple | list) and deep:
        for index, value in enumerate(item):
            yield from _tensors(value, deep, f"{key}{index}", depth + 1)
