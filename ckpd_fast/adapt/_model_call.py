"""One replay batch: how to call the model on it, and which rows of a layer's input belong to which image."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor


@dataclass(frozen=True)
class Batch:
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    images: int
    sequence_first: bool
    """Whether the model's layers may see (length, images, width)."""

    @classmethod
    def parse(cls, item: object, device: torch.device, batch_dim: int, sequence_first: bool) -> "Batch":
        """Take a tensor, a keyword dict, or an `(input, label)` pair of either, and move its input to `device`."""
        if isinstance(item, tuple | list) and item:
            item = item[0]
        args, kwargs = ((), dict(item)) if isinstance(item, Mapping) else ((item,), {})
        tensors = [value for value in (*args, *kwargs.values()) if isinstance(value, Tensor) and value.ndim > batch_dim]
        if not tensors:
            expected = "tensors with a batch dimension, (input, label) pairs or keyword dicts"
            raise TypeError(f"batches: expected {expected}, got {type(item).__name__}")

        def move(value: Any) -> Any:
            # A copy to the host must block, or the model would read it unfinished.
            return value.to(device, non_blocking=device.type == "cuda") if isinstance(value, Tensor) else value

        moved = {key: move(value) for key, value in kwargs.items()}
        return cls(tuple(map(move, args)), moved, tensors[0].shape[batch_dim], sequence_first)

    def by_image(self, x: Tensor, sequence_first: bool) -> Tensor:
        """A layer's input or output (..., d) as (images, rows, d), or as (1, rows, d) if no axis counts the images."""
        leading = x.ndim > 1 and x.shape[0] % self.images == 0
        if x.ndim > 2 and x.shape[1] == self.images and (sequence_first or self.sequence_first or not leading):
            x, leading = x.transpose(0, 1), True
        return x.reshape(self.images if leading else 1, -1, x.shape[-1])

    def padding(self, x: Tensor) -> Tensor | None:
        """(images, rows, 1) bool: the rows of `x`, arranged by image, that the batch's `attention_mask` leaves out."""
        mask = self.kwargs.get("attention_mask")
        if isinstance(mask, Tensor) and mask.shape == x.shape[:2]:
            return (mask == 0).unsqueeze(-1).to(x.device)
        return None
