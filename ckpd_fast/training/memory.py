"""What is remembered of a class: one image, the mean of its summaries, and a few of those for calibration."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from ckpd_fast import runtime
from ckpd_fast.data.pixels import Images
from ckpd_fast.events import Reporter
from ckpd_fast.models.classifier import Classifier, Memory
from ckpd_fast.models.heads import ClassStatistics
from ckpd_fast.runtime import upload
from ckpd_fast.seeds import generator

Summarise = Callable[[Tensor], Tensor]
"""From a feed's items to their summaries."""
# Of two old classes whose cosines to a new one differ by 0.1, the nearer is replayed five times as often.
_SHARPNESS = 16
# Calibration takes so many summaries of each class, and fewer once there are many classes.
_SAMPLES, _ALL_SAMPLES = 16, 4096


def keep_images(classifier: Classifier, images: Images, old: int, seed: int) -> None:
    """One of each new class's own training images, at random."""
    order = torch.randperm(len(images), generator=generator(seed, "memory")).tolist()
    chosen = {label: image for label, image in zip(images.labels[order].tolist(), order, strict=True) if label >= old}
    memory = classifier.memory.images
    memory[list(chosen)] = images.pixels[list(chosen.values())].to(memory.device)


class Lesson(NamedTuple):
    """What a session adds to the memory."""

    labels: Tensor
    """Of all the feed's images: the session's own, then one for each old class."""
    earlier: ClassStatistics
    """The old classes, before the session."""
    whiten: float
    """How many old classes' worth the scatter of one of the session's counts."""


@torch.no_grad()
def keep_means(
    classifier: Classifier,
    summarise: Summarise,
    lesson: Lesson,
    items: Tensor,
    chunk_size: int,
    reporter: Reporter,
    last: bool,
) -> None:
    """Store the means of the session's classes over a feed's `items`, and fit the head to the whole memory.

    A session does so before its training too. Only the `last` time adds samples, and shows the head single images.
    """
    head, memory, device = classifier.head, classifier.memory, classifier.backbone.device
    labels, old = lesson.labels[items % len(lesson.labels)], len(lesson.earlier.means)
    taught, own, rows = labels.unique(return_inverse=True, return_counts=True)
    rows = rows.to(device)
    # The scatter is a small difference of large sums, so vectors are summed in float64.
    dtype = torch.float64 if head.uses_means else torch.float32
    sums = torch.zeros(len(rows), *head.summary_shape, dtype=dtype, device=device)
    share = lesson.whiten * len(rows) / (lesson.whiten * len(rows) + old) if old else 1.0
    # Without two views of any class there is no scatter to add.
    informed = not old or (share and len(items) > len(rows))
    squares = sums.new_zeros(2 * head.summary_shape) if head.uses_means and informed else None
    sampled = spread_over_each_class(labels, max(2, min(_SAMPLES, _ALL_SAMPLES // head.classes)), 0)
    wanted = torch.full((len(items),), head.reads_rows).index_fill(0, sampled, True) & (last and head.uses_means)
    places, kept = wanted.cumsum(0) - 1, torch.zeros(int(wanted.sum()), *head.summary_shape, device=device)
    for chunk in reporter.track("remember", runtime.my_chunks(len(items), chunk_size)):
        summaries = summarise(items[chunk]).to(dtype)
        sums.index_add_(0, upload(own[chunk], device), summaries)
        if squares is not None:
            squares.addmm_(summaries.T, summaries)
        if len(rows_kept := wanted[chunk].nonzero()[:, 0]):
            kept[upload(places[chunk][rows_kept], device)] = summaries[upload(rows_kept, device)].float()
    means = runtime.add_up(sums) / rows.view(-1, *[1] * len(head.summary_shape))
    if not means.isfinite().all():
        raise FloatingPointError("the backbone's features are not finite. The model is as it was; lower backbone_lr")
    scatter = None if squares is None else (runtime.add_up(squares) - sums.T @ means) / len(items)
    _add_means(memory, lesson, taught, means)
    if len(kept):
        runtime.add_up(kept)
        _add_samples(memory, kept[places[sampled]], labels[sampled].to(device))
    single = (kept, labels.to(device)) if last and head.reads_rows else None
    head.fit(ClassStatistics(memory.means, memory.counts, scatter, share, single, last))


def _add_means(memory: Memory, lesson: Lesson, taught: Tensor, means: Tensor) -> None:
    """A known class's mean becomes that of its earlier images and its new ones together."""
    old = len(lesson.earlier.means)
    counts = lesson.labels[: len(lesson.labels) - old].bincount()[taught].to(means.device)
    memory.means[taught], memory.counts[taught] = means.float(), counts
    known = taught[taught < old]
    memory.counts[known] += lesson.earlier.counts[known]
    shares = (counts[: len(known)] / memory.counts[known]).view(-1, *[1] * (means.ndim - 1))
    memory.means[known] = lesson.earlier.means[known].lerp(memory.means[known], shares)


def _add_samples(memory: Memory, summaries: Tensor, owners: Tensor) -> None:
    samples, owners = torch.cat([memory.samples, summaries]), torch.cat([memory.owners, owners])
    kept = spread_over_each_class(owners.cpu(), _SAMPLES, 0)
    memory.samples, memory.owners = samples[kept], owners[kept]


@torch.no_grad()
def rehearsal_odds(classifier: Classifier, taught: Tensor, old: int, nearest: float) -> Tensor:
    """How often to replay each old class: a share `nearest` of the rows goes to those most like a new one."""
    odds = torch.full((old,), 1 / old)
    if not (nearest and classifier.head.uses_means):
        return odds
    likeness = classifier.head(classifier.memory.means[taught])[:, :old].amax(0).cpu()
    return odds.lerp((_SHARPNESS * likeness).softmax(0), nearest)


def spread_over_each_class(labels: Tensor, limit: int, seed: int, free: Tensor | None = None) -> Tensor:
    """The numbers of the `free` images, and of others until each class has `limit`.

    They are drawn at random: a folder's first files are often alike.
    """
    free = torch.zeros(len(labels), dtype=torch.bool) if free is None else free
    order = torch.randperm(len(labels), generator=generator(seed, "sample"))
    order = torch.cat([order[free[order]], order[~free[order]]])
    return free.index_fill(0, order[first_of_each_class(labels[order], limit)], True).nonzero()[:, 0]


def first_of_each_class(labels: Tensor, limit: int) -> Tensor:
    """The numbers of each class's first `limit` images."""
    ordered, order = labels.sort(stable=True)
    return order[torch.arange(len(labels)) - torch.searchsorted(ordered, ordered) < limit]
