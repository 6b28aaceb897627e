"""Calibration: one streaming forward pass that gathers each linear layer's input statistics."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from ckpd_fast import runtime
from ckpd_fast.adapt.calibration.choice import choose
from ckpd_fast.adapt.calibration.few_rows import Covariances, is_rows, joined
from ckpd_fast.adapt.calibration.model_call import Batch, Caller
from ckpd_fast.adapt.calibration.moments import from_sums
from ckpd_fast.adapt.calibration.needs import NEEDS
from ckpd_fast.adapt.calibration.observer import Observer
from ckpd_fast.adapt.calibration.packed import watching_packed
from ckpd_fast.adapt.calibration.padding import Mask
from ckpd_fast.adapt.calibration.restoring import last_logits_only, undisturbed
from ckpd_fast.adapt.calibration.statistics import UNREACHED, Statistics
from ckpd_fast.adapt.calibration.sums import MOMENTS, Key, Sums, reduce_sums
from ckpd_fast.adapt.layers.arguments import check_choice, check_type
from ckpd_fast.adapt.layers.find import Layer, refuse_named
from ckpd_fast.adapt.layers.fingerprint import fingerprint
from ckpd_fast.adapt.layers.sharding import is_sharded, reshard
from ckpd_fast.adapt.layers.subclass import refuse_injected


def calibrate(
    model: nn.Module,
    batches: Iterable[Any],
    layers: Sequence[str] | None = None,
    *,
    scaling: str = "paper",
    method: str = "ckpd",
    batch_dim: int = 0,
    distributed: bool = False,
    forward: Callable[[nn.Module, Any], object] | None = None,
    mask: Callable[[Any], Mask] | None = None,
    convolutions: bool | None = None,
    matrices: bool = True,
) -> Statistics:
    """Run `batches` in eval mode and return C = XᵀX / images for each linear layer with input rows X.

    The model, its modes and the global random state are left as they were. Sums are float32 under any autocast.
    On a model from `quantize`, the pass runs in int8, which is faster and can move BA by 40% of its norm.
    `skipped` in the result names every weight matrix that was passed over.

    Args:
        batches: Tensors, `(input, label)` pairs or keyword dicts, moved to the model's device one at a time. Rows
            that a dict's `*attention_mask` or `*key_padding_mask` marks as padding are left out. Padding that
            cannot be left out is refused.
        layers: Glob patterns over module names. By default, every linear layer but a language model's last.
        scaling: `"paper"`, or `"max"` to divide each image's rows by the absolute value of their maximum, as PEFT does.
        method: The method that `decompose` will use. `"asvd"` also gathers the mean of |X|, and for one of your own
            every layer keeps its C.
        batch_dim: The input dimension that counts images: 1 for sequence-first inputs.
        distributed: Add up the statistics of all ranks. Each passes its own shard of `batches`, which may be empty.
            A model that FSDP2 has sharded is always calibrated so, and each rank then needs a batch.
        forward: `forward(model, batch)` runs the model, for batches of any form. They are then not moved.
        mask: `mask(batch)` gives (images, tokens), true for the tokens that count, in place of the batch's own masks.
            For a model with several sequences it gives a dict from glob patterns over layer names to such masks.
        convolutions: Whether `Conv2d` layers count. By default they do for a pattern, or a model, with no linear layer.
        matrices: False gathers only each channel's mean and variance, which is all that `quantize` needs.

    Example:
        >>> import torch
        >>> import ckpd_fast as ckpd
        >>> model = torch.nn.Sequential(torch.nn.Linear(16, 32), torch.nn.GELU(), torch.nn.Linear(32, 32))
        >>> stats = ckpd.calibrate(model, torch.randn(64, 16).split(16))
        >>> stats.images, tuple(stats.covariance["0"].shape)
        (64, (16, 16))
    """
    check_type("model", model, nn.Module)
    sharded = is_sharded(model)
    distributed = distributed or sharded
    with runtime.failing_together(distributed):
        check_choice("scaling", scaling, ("paper", "max"))
        how = NEEDS.find("method", method)
        if batch_dim not in (0, 1):
            raise ValueError(f"batch_dim: expected 0 or 1, got {batch_dim!r}")
        if isinstance(batches, Tensor | Mapping) or not isinstance(batches, Iterable):
            raise TypeError(
                f"batches: expected an iterable of batches, got a {type(batches).__name__}; put it in a list"
            )
        refuse_injected(model)
        reshard(model)
        watched, named, skipped = choose(model, layers, convolutions)
        sums = Sums(scaling == "max", how.magnitudes, how.covariances, how.few_rows and not distributed, matrices)
        with torch.inference_mode(False), torch.no_grad(), undisturbed(model), ExitStack() as stack:
            if not forward:
                stack.enter_context(last_logits_only(_unwrapped(model), [layer.owner for layer in watched.values()]))
            caller = Caller(_unwrapped(model), batch_dim, forward, mask)
            prepared = map(caller.batch, batches)
            images, unfollowed = _observe(_in_step(prepared) if sharded else prepared, watched, sums, mask is not None)
            reshard(model)

    with torch.inference_mode(False), torch.no_grad():
        totals = sums.totals
        if distributed:
            totals, images = reduce_sums(totals, images, watched)
            unfollowed = {name: why for part in runtime.gather(unfollowed) for name, why in part.items()}
        if images == 0:
            raise ValueError("batches: there are no images")
        _check_finite(totals)
        fields = _means(totals, images, unfollowed)
        moments = from_sums(fields[MOMENTS])

    reached = [name for name in watched if name in moments]
    skipped |= {name: UNREACHED for name in watched if name not in reached} | unfollowed
    refuse_named("layers", named, skipped)
    if not reached:
        raise ValueError(f"model: calibration reached no layer that can be adapted: {skipped}")
    held = fields["covariance"]
    return Statistics(
        layers=reached,
        images=images,
        scaling=scaling,
        covariance=Covariances(held) if any(map(is_rows, held.values())) else held,
        cross=fields["cross"],
        mean_square={name: total / watched[name].shape[1] for name, total in fields["mean_square"].items()},
        magnitude=fields["magnitude"],
        fingerprints={name: fingerprint(watched[name].weight) for name in fields["cross"]},
        named=named,
        skipped=skipped,
        mean={name: moments[name].mean for name in reached},
        variance={name: moments[name].variance for name in reached},
        rows={name: moments[name].rows for name in reached},
    )


def _unwrapped(model: nn.Module) -> nn.Module:
    """DDP's forward pass waits for the other ranks, whose shards may be shorter. DataParallel's runs on copies."""
    return model.module if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel) else model


def _in_step(batches: Iterator[Batch]) -> Iterator[Batch]:
    """A sharded model runs on all ranks or on none, so a rank that has run out repeats its last batch, unobserved."""
    last = None
    while any(states := runtime.gather((batch := next(batches, None)) is not None)):
        if last is None and not all(states):
            raise ValueError("batches: a rank has none, and a sharded model needs one on each")
        if batch is not None:
            yield (last := batch)
        elif last is not None:
            last.run()


def _observe(
    batches: Iterable[Batch], layers: Mapping[str, Layer], sums: Sums, explicit: bool
) -> tuple[int, dict[str, str]]:
    """The number of images, and the layers whose use could not be followed."""
    observer = Observer({name: layer for name, layer in layers.items() if not layer.packed}, sums)
    images = 0
    for batch in batches:
        if batch.images:
            sums.batch = batch
            with observer, watching_packed(layers, sums):
                batch.run()
            sums.flush()
            images += batch.images
            if explicit and batch.padding and not batch.padding.used:
                raise ValueError("mask: its shape is not the (images, tokens) of any layer's input")
            batch.padding.refuse_unmasked(batch.images)
    return images, observer.unfollowed


def _check_finite(totals: Mapping[Key, Tensor]) -> None:
    """The one wait for the device. A sum of squares on the diagonal shows any bad value in its column."""
    totals = {key: total for key, total in totals.items() if key[0] != MOMENTS}
    parts = [_squares(total) if field == "covariance" else total for (field, _), total in totals.items()]
    if not parts:
        return
    finite = torch.stack([torch.stack(part.aminmax()).to(parts[0].device) for part in parts]).isfinite().all(1)
    for (_, names), good in zip(totals, finite.tolist(), strict=True):
        if not good:
            raise ValueError(f"batches: NaN, infinite or overflowing values first reach layer {names[0]!r}")


def _squares(covariance: Tensor) -> Tensor:
    return covariance.square().sum(0) if is_rows(covariance) else covariance.diagonal()


def _means(totals: Mapping[Key, Tensor], images: int, left_out: Collection[str]) -> dict[str, dict[str, Tensor]]:
    """Sums divided by the image count, by field and layer. Layers that always read the same input share a tensor."""
    fields: dict[str, dict[str, Tensor]] = defaultdict(dict)
    for (field, names), total in totals.items():
        if field != MOMENTS:
            total /= images**0.5 if field == "covariance" and is_rows(total) else images
        for name in (name for name in names if name not in left_out):
            if (earlier := fields[field].setdefault(name, total)) is not total:
                fields[field][name] = joined(earlier.clone(), total) if field == "covariance" else earlier + total
    return fields
