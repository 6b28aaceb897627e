"""How a session's images enter the model: on one scale of brightness, and each of them once."""

import copy
import warnings
from collections.abc import Sequence
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from ckpd_fast import runtime
from ckpd_fast.data.decoding import Sample, fit_levels
from ckpd_fast.data.pixels import Images, fingerprints
from ckpd_fast.data.sketches import sketches
from ckpd_fast.models.classifier import Memory
from ckpd_fast.state import State

# Two images show one picture if their thumbnails differ by less than this share of their contrast.
_THUMBNAIL, _SAME = 16, 0.05
_COMPARED = 128


def with_levels(state: State, samples: Sequence[Sample]) -> State:
    """The state with a scale for these images, if they are its first of over 8 bits."""
    backbone = state.classifier.backbone
    with runtime.failing_together(runtime.world_size() > 1):
        levels = fit_levels(backbone.spec.levels, samples)
    if levels == backbone.spec.levels:
        return state
    # The network is shared, since no state ever changes its own.
    classifier = copy.deepcopy(state.classifier, {id(backbone.net): backbone.net})
    classifier.backbone.spec = replace(backbone.spec, levels=levels)
    return replace(state, classifier=classifier)


def without_repeats(state: State, images: Images, samples: Sequence[Sample]) -> Images:
    """Leave out, and name in a warning, the images that their class has already been taught."""
    memory, classes = state.classifier.memory, state.classes
    taught = {sample.label for sample in samples}
    if taught.isdisjoint(classes):
        return images
    # Models of version 0.1 have no fingerprints, but they do have each session's digest and an exemplar of each class.
    if any(
        record["digest"] == images.digest and taught == {*record["new_classes"], *record["extended_classes"]}
        for record in state.history
    ):
        fresh = torch.zeros(len(images), dtype=torch.bool)
    else:
        seen = {*zip(memory.fingerprint_owners.tolist(), memory.fingerprints.tolist(), strict=True)}
        seen.update(enumerate(fingerprints(memory.images).tolist()))
        pairs = zip(images.labels.tolist(), fingerprints(images.pixels).tolist(), strict=True)
        fresh = torch.tensor([pair not in seen for pair in pairs])
    if fresh.all():
        return images
    if runtime.rank() == 0:
        first = samples[int((~fresh).nonzero()[0])].name
        warnings.warn(
            f"the model has already learned {int((~fresh).sum()):,} of the {len(images):,} images, such as {first}; "
            "each is counted once",
            stacklevel=1,
        )
    return images.only(fresh)


def distinct(images: Images) -> Tensor:
    """The numbers of each class's first images, less each that shows the picture of an earlier one.

    A copy that was resized or saved again counts as the same. Copies would make a class look tighter than it is.
    """
    kept = []
    for label in images.labels.unique():
        numbers = (images.labels == label).nonzero()[:_COMPARED, 0]
        thumbnails = F.adaptive_avg_pool2d(images.pixels[numbers].float(), _THUMBNAIL).flatten(1).double()
        contrast = (thumbnails - thumbnails.mean(1, keepdim=True)).norm(dim=1, keepdim=True).clamp(min=1)
        kept.append(numbers[~(torch.cdist(thumbnails, thumbnails) < _SAME * contrast).tril(-1).any(1)])
    return torch.cat(kept)


def keep_fingerprints(memory: Memory, images: Images) -> None:
    device = memory.fingerprints.device
    memory.fingerprints = torch.cat([memory.fingerprints, fingerprints(images.pixels).to(device)])
    memory.fingerprint_owners = torch.cat([memory.fingerprint_owners, images.labels.to(device)])
    memory.sketches = torch.cat([memory.sketches, sketches(images.pixels).to(device)])
    memory.sketch_owners = torch.cat([memory.sketch_owners, images.labels.to(device)])
