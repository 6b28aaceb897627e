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
"""From the numbers of a session's images to their summaries."""


def keep_images(classifier: Classifier, images: Images, seed: int) -> None:
    """One of each new class's own training images, at random."""
    order = torch.randperm(len(images), generator=generator(seed, "memory")).tolist()
    chosen = dict(zip(images.labels[order].tolist(), order, strict=True))
    memory = classifier.memory.images
    memory[list(chosen)] = images.pixels[list(chosen.values())].to(memory.device)


@torch.no_grad()
def keep_means(
    classifier: Classifier, summarise: Summarise, labels: Tensor, chosen: Tensor, chunk_size: int, reporter: Reporter
) -> None:
    """Store the means of the newest classes over the `chosen` images, and fit the head to the whole memory."""
    head, memory, device = classifier.head, classifier.memory, classifier.backbone.device
    first = int(labels.min())
    counts = (labels[chosen] - first).bincount().to(device)
    # The scatter is a small difference of large sums, so vectors are summed in float64.
    dtype = torch.float64 if head.uses_means else torch.float32
    sums = torch.zeros(len(counts), *head.summary_shape, dtype=dtype, device=device)
    squares = sums.new_zeros(2 * head.summary_shape) if head.uses_means and not head.incremental else None
    for chunk in reporter.track("remember", runtime.my_chunks(len(chosen), chunk_size)):
        summaries = summarise(chosen[chunk]).to(dtype)
        sums.index_add_(0, upload(labels[chosen[chunk]] - first, device), summaries)
        if squares is not None:
            squares.addmm_(summaries.T, summaries)
    means = runtime.add_up(sums) / counts.view(-1, *[1] * len(head.summary_shape))
    if not means.isfinite().all():
        raise FloatingPointError("the backbone's features are not finite. The model is as it was; lower backbone_lr")
    memory.means[first:], memory.counts[first:] = means, counts
    scatter = None if squares is None else (runtime.add_up(squares) - sums.T @ means) / len(chosen)
    head.fit(ClassStatistics(memory.means, memory.counts, scatter))


def first_of_each_class(labels: Tensor, limit: int) -> Tensor:
    """The numbers of each class's first `limit` images."""
    ordered, order = labels.sort(stable=True)
    return order[torch.arange(len(labels)) - torch.searchsorted(ordered, ordered) < limit]
