"""What is remembered of a class: one image, and the mean of its summaries."""

from collections.abc import Callable

import torch
from torch import Tensor

from ckpd_fast import runtime
from ckpd_fast.models.classifier import Classifier
from ckpd_fast.models.heads import ClassStatistics
from ckpd_fast.runtime import upload
from ckpd_fast.seeds import generator
from ckpd_fast.training.events import Reporter
from ckpd_fast.training.pixels import Images

Summarise = Callable[[Tensor], Tensor]
"""From a feed's items to their summaries."""
# Of two old classes whose cosines to a new one differ by 0.1, the nearer is replayed five times as often.
_SHARPNESS = 16


def keep_images(classifier: Classifier, images: Images, seed: int) -> None:
    """One of each new class's own training images, at random."""
    order = torch.randperm(len(images), generator=generator(seed, "memory")).tolist()
    chosen = dict(zip(images.labels[order].tolist(), order, strict=True))
    memory = classifier.memory.images
    memory[list(chosen)] = images.pixels[list(chosen.values())].to(memory.device)


@torch.no_grad()
def keep_means(
    classifier: Classifier,
    summarise: Summarise,
    labels: Tensor,
    items: Tensor,
    chunk_size: int,
    whiten: float,
    reporter: Reporter,
) -> None:
    """Store the means of the newest classes over a feed's `items`, and fit the head to the whole memory.

    `labels` are those of all the feed's images. `whiten` is how many old classes' worth a new one's scatter counts.
    """
    head, memory, device = classifier.head, classifier.memory, classifier.backbone.device
    images = items % len(labels)
    first = int(labels[images].min())
    own = labels[images] - first
    rows = own.bincount().to(device)
    # The scatter is a small difference of large sums, so vectors are summed in float64.
    dtype = torch.float64 if head.uses_means else torch.float32
    sums = torch.zeros(len(rows), *head.summary_shape, dtype=dtype, device=device)
    share = whiten * len(rows) / (whiten * len(rows) + first) if first else 1.0
    # Without two views of any class there is no scatter to add.
    informed = not first or (share and len(items) > len(rows))
    squares = sums.new_zeros(2 * head.summary_shape) if head.uses_means and informed else None
    for chunk in reporter.track("remember", runtime.my_chunks(len(items), chunk_size)):
        summaries = summarise(items[chunk]).to(dtype)
        sums.index_add_(0, upload(own[chunk], device), summaries)
        if squares is not None:
            squares.addmm_(summaries.T, summaries)
    means = runtime.add_up(sums) / rows.view(-1, *[1] * len(head.summary_shape))
    if not means.isfinite().all():
        raise FloatingPointError("the backbone's features are not finite. The model is as it was; lower backbone_lr")
    memory.means[first:], memory.counts[first:] = means, (labels[images.unique()] - first).bincount().to(device)
    scatter = None if squares is None else (runtime.add_up(squares) - sums.T @ means) / len(items)
    head.fit(ClassStatistics(memory.means, memory.counts, scatter, share))


@torch.no_grad()
def rehearsal_odds(classifier: Classifier, old: int, nearest: float) -> Tensor:
    """How often to replay each old class: a share `nearest` of the rows goes to those most like a new one."""
    odds = torch.full((old,), 1 / old)
    if not (nearest and classifier.head.uses_means):
        return odds
    likeness = classifier.head(classifier.memory.means[old:])[:, :old].amax(0).cpu()
    return odds.lerp((_SHARPNESS * likeness).softmax(0), nearest)


def spread_over_each_class(labels: Tensor, limit: int, seed: int) -> Tensor:
    """The numbers of `limit` images of each class, at random: a folder's first files are often alike."""
    order = torch.randperm(len(labels), generator=generator(seed, "sample"))
    return order[first_of_each_class(labels[order], limit)].sort().values


def first_of_each_class(labels: Tensor, limit: int) -> Tensor:
    """The numbers of each class's first `limit` images."""
    ordered, order = labels.sort(stable=True)
    return order[torch.arange(len(labels)) - torch.searchsorted(ordered, ordered) < limit]
