"""Which rows of a layer's input are padding, from the masks that a batch carries or that the caller gives."""

from collections import Counter
from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import Tensor

from ckpd_fast.adapt.layers.arguments import listing

Mask = Tensor | Mapping[str, Tensor | None] | None
"""(images, tokens), true for the tokens that count; or one for each glob pattern over layer names."""

_KEEPING = ("attention_mask", "decoder_attention_mask", "encoder_attention_mask")
_DROPPING = ("src_key_padding_mask", "tgt_key_padding_mask", "memory_key_padding_mask", "key_padding_mask")
_NO_PADDING = ("src_mask", "tgt_mask", "memory_mask", "global_attention_mask", "bool_masked_pos")
# A second sequence, and the mask that belongs to it.
_SECOND = {
    "decoder_input_ids": "decoder_attention_mask",
    "decoder_inputs_embeds": "decoder_attention_mask",
    "encoder_hidden_states": "encoder_attention_mask",
    "tgt": "tgt_key_padding_mask",
}
_FIRST = {
    "input_ids": ("attention_mask",),
    "inputs_embeds": ("attention_mask",),
    "src": ("src_key_padding_mask",),
    "memory": ("memory_key_padding_mask",),
}
_REMEDY = "Pass calibrate(..., mask=lambda batch: ...), true for the tokens that count"


class Padding:
    def __init__(
        self,
        candidates: Sequence[Tensor] = (),
        by_pattern: Mapping[str, Tensor | None] | None = None,
        pictures: bool = False,
    ) -> None:
        self._candidates, self._by_pattern = candidates, by_pattern
        self._pictures = pictures
        """Whether the batch has pictures too. The layers that run before any reads the text are theirs."""
        self._chosen: dict[torch.Size, Tensor | None] = {}
        self._unmasked = Counter[str]()
        """The number of rows that each layer has read in a shape that no mask fits."""
        self.used = False

    def __bool__(self) -> bool:
        return bool(self._candidates or self._by_pattern)

    @classmethod
    def given(cls, mask: Mask) -> "Padding":
        masks = list(mask.values()) if isinstance(mask, Mapping) else [mask]
        if not all(m is None or (isinstance(m, Tensor) and m.ndim == 2) for m in masks):
            raise TypeError(
                "mask: expected it to return a tensor (images, tokens), a dict of them by layer pattern, or None"
            )
        return cls(by_pattern=mask) if isinstance(mask, Mapping) else cls([] if mask is None else [mask != 0])

    @classmethod
    def found(cls, arguments: Mapping[str, Tensor], images: int, batch_dim: int, encoder_decoder: bool) -> "Padding":
        """From the keywords that transformers and `torch.nn` use."""
        masks = {}
        for key, value in arguments.items():
            if key in _KEEPING and value.ndim == 2:
                # A mask that is added to the attention scores is 0 where it keeps.
                masks[key] = torch.where((value < 0).any(), value == 0, value != 0)
            elif key in _DROPPING and value.ndim == 2:
                masks[key] = value == 0
        if not masks and (unknown := [k for k, x in arguments.items() if _may_mark_padding(k, x, images)]):
            raise ValueError(f"batches: {unknown[0]!r} may mark padding, in a way that is not understood. {_REMEDY}")
        if encoder_decoder and isinstance(labels := arguments.get("labels"), Tensor) and labels.ndim == 2:
            masks.setdefault("decoder_attention_mask", labels != -100)
        if not masks:
            return cls()
        # A sequence without a mask of its own has no padding, and another's mask must not land on it.
        for key, names in ({key: (name,) for key, name in _SECOND.items()} | _FIRST).items():
            if isinstance(x := arguments.get(key), Tensor) and x.ndim > 1 and not set(names) & set(masks):
                length = x.shape[1 - batch_dim]
                if set(_SECOND) & set(arguments) or encoder_decoder:
                    masks[key] = torch.ones(images, length, dtype=torch.bool, device=x.device)
        return cls(list(masks.values()), pictures=any("pixel" in key for key in arguments))

    def treats_alike(self, first: str, second: str) -> bool:
        """Whether layer `first` can share the sums that `second` has just taken of the same input."""
        alike = self._named(first) is self._named(second)
        if alike and second in self._unmasked:
            self._unmasked[first] = self._unmasked[second]
        return alike

    def refuse_unmasked(self, images: int) -> None:
        """After the batch has run, refuse it if a layer may have counted padding."""
        # A layer that reads one row for each image, such as a pooler, reads no padding.
        names = [name for name, rows in self._unmasked.items() if rows != images]
        masks = [*self._candidates, *(self._by_pattern or {}).values()]
        if names and any(mask is not None and not mask.all() for mask in masks):
            raise ValueError(
                f"batches: no padding mask fits the input of {listing(names)}, so padding would be counted. Calibrate "
                "on batches without padding, such as single sequences. If those layers read none, let mask= return a "
                "dict of patterns that gives them None"
            )

    def _named(self, name: str) -> Tensor | None:
        return next((mask for pattern, mask in (self._by_pattern or {}).items() if fnmatchcase(name, pattern)), None)

    def of(self, name: str, x: Tensor) -> Tensor | None:
        """(images, rows, 1) bool: the rows of the layer's input `x`, arranged by image, that are left out."""
        shape = x.shape[:2]
        if self._by_pattern:
            if (mask := self._named(name)) is None:
                return None
            mask = mask != 0 if mask.shape == shape else None
        elif not self._candidates:
            return None
        else:
            if shape not in self._chosen:
                first, *others = [mask for mask in self._candidates if mask.shape == shape] or [None]  # type: ignore[list-item]
                if not all(torch.equal(first, other) for other in others):
                    raise ValueError(
                        f"batches: two sequences of {shape[1]} tokens are padded differently, and layer {name!r} may "
                        f"read either. {_REMEDY}: here a dict from layer patterns to masks"
                    )
                self._chosen[shape] = first
            mask = self._chosen[shape]
        if mask is None:
            if self.used or not self._pictures:
                self._unmasked[name] += shape.numel()
            return None
        self.used = True
        return ~mask.to(x.device).unsqueeze(-1)


def unpadded(ids: Tensor, pad: int | None, config: Any) -> Tensor | None:
    """(images, tokens), false for the runs of the id `pad` at either end of `ids`; None if there are none."""
    if pad is None:
        return None
    keep = (ids != pad).cummax(1).values & (ids != pad).flip(1).cummax(1).values.flip(1)
    # Where that id also begins or ends a text, one of them at an end is no sign of padding.
    marks = [getattr(config, f"{end}_token_id", None) for end in ("bos", "eos")]
    twofold = any(pad in mark if isinstance(mark, list) else pad == mark for mark in marks)
    inner = keep[:, 1:-1] if twofold else keep
    return None if inner.all() else keep


def refuse_unnamed_mask(items: Sequence[Any], batch_dim: int) -> None:
    """Of a tuple, only the first is passed on. Another item that looks like its padding mask would be lost."""
    x = items[0]
    if not isinstance(x, Tensor) or x.ndim not in (2, 3) or (x.ndim == 2 and x.is_floating_point()):
        return
    for other in items[1:]:
        if isinstance(other, Tensor) and other.shape == x.movedim(batch_dim, 0).shape[:2] and _marks_padding(other):
            raise ValueError(
                "batches: a tuple holds what looks like a padding mask, which the model would not be given. "
                "Use dicts of the model's keywords, or pass forward= and mask=. "
                "If it is a label, pass mask=lambda batch: None"
            )


def _marks_padding(mask: Tensor) -> bool:
    """Whether it has at most two values, and every row changes from one to the other once at most, in one direction."""
    steps = (mask != 0).int().diff()
    return len(mask.unique()) == 2 and bool(steps.any() and ((steps >= 0).all() or (steps <= 0).all()))


def _may_mark_padding(key: str, value: Tensor, images: int) -> bool:
    """For a keyword that is not understood. Which of a mask's values keeps a token differs among libraries."""
    if value.ndim == 0 or len(value) != images or key in _NO_PADDING:
        return False
    if value.ndim == 1:
        return "len" in key and not value.is_floating_point() and len(value.unique()) > 1
    named = any(word in key.lower() for word in ("mask", "pad", "valid", "keep"))
    # A mask of pairs of tokens differs among the images only where they are padded differently.
    return named and (_marks_padding(value) if value.ndim == 2 else "mask" in key and not (value == value[:1]).all())
