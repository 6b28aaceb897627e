"""Whether images that must be held out are: neither those that the model learned from, nor near copies of them."""

import warnings
from collections.abc import Sequence

import torch
from torch import Tensor

from ckpd_fast import runtime
from ckpd_fast.data.decoding import Sample
from ckpd_fast.data.pixels import Images, fingerprints
from ckpd_fast.data.sketches import are_copies, sketches, turned_sketches
from ckpd_fast.inference.scoring import class_numbers
from ckpd_fast.inference.wording import counted
from ckpd_fast.state import State

_AT_ONCE = 256


def held_out_only(state: State, samples: Sequence[Sample], option: str, others: Sequence[Images] = ()) -> list[Sample]:
    """The samples, all of known classes, less a few that the model has seen. Refuses them if it has seen half.

    `others` are images that it is about to train on. `option` is what the user passed the samples to.
    """
    seen, spoiled = _seen(state, samples, others)
    if not seen.any():
        return list(samples)
    example = samples[int(seen.nonzero()[0])].name
    if 2 * spoiled.sum() >= len(samples):
        raise ValueError(
            f"{option}: these images are not held out. The model was trained on them or on copies of them, such as "
            f"{example}, so they would flatter it. Use images that it has never seen"
        )
    if runtime.rank() == 0:
        count = counted(int(spoiled.sum()), "image")
        warnings.warn(f"{option}: left out {count} that the model was trained on, such as {example}", stacklevel=1)
    return [sample for sample, bad in zip(samples, spoiled.tolist(), strict=True) if not bad]


def _seen(state: State, samples: Sequence[Sample], others: Sequence[Images]) -> tuple[Tensor, Tensor]:
    """The samples that are known to have been seen, and those that may have been."""
    memory, prepare = state.classifier.memory, state.classifier.backbone.preprocess
    labels, classes = class_numbers(state.classes, samples), len(state.classes)
    chunks = (prepare.batch(samples[chunk]) for chunk in runtime.chunks(len(samples), _AT_ONCE))
    prints, turned = map(torch.cat, zip(*((fingerprints(x), turned_sketches(x)) for x in chunks), strict=True))

    pictures = [(images.pixels, images.labels) for images in others]
    if memory.has_images:
        pictures += [(memory.images, torch.arange(classes)), (memory.extra_images, memory.extra_owners.cpu())]
    known = torch.cat([memory.sketches.cpu(), *(sketches(pixels) for pixels, _ in pictures)])
    owners = torch.cat([memory.sketch_owners.cpu(), *(own for _, own in pictures)])
    exact, near = torch.isin(prints, memory.fingerprints.cpu()), torch.zeros(len(samples), dtype=torch.bool)
    for label in labels.unique():
        near[labels == label] = are_copies(turned[labels == label], known[owners == label])

    # Of a class that has no sketch of each image, one copy of an exemplar gives away the whole folder.
    unlisted = memory.sketch_owners.cpu().bincount(minlength=classes) < memory.counts.cpu()
    suspect = labels[near & ~exact & unlisted[labels]]
    return exact | near, exact | near | torch.isin(labels, suspect)
