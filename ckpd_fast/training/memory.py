"""What is remembered of a class: an exemplar, the mean of its features, and a few of those for confidence."""

from collections.abc import Callable

import torch
from torch import Tensor

from ckpd_fast import runtime
from ckpd_fast.data.pixels import Images
from ckpd_fast.models.classifier import Classifier, Memory
from ckpd_fast.models.heads import ClassStatistics, Head
from ckpd_fast.runtime import upload
from ckpd_fast.seeds import generator
from ckpd_fast.training.views import Views

Features = Callable[[Tensor], Tensor]
"""From a chunk of items to their features."""
# Of two old classes whose cosines to a new one differ by 0.1, the nearer is rehearsed five times as often.
_SHARPNESS = 16
# Confidence takes so many features of each class, and fewer once there are many classes.
_SAMPLES, _ALL_SAMPLES = 16, 4096
# Judging a session, choosing its subspace and starting its prototypes need no more images than this from each class.
_ENOUGH = 16


def sample(views: Views) -> Tensor:
    """Enough of the session's images to stand for all of them before training."""
    return first_of_each_class(views.labels(views.new), _ENOUGH)


def has_rivals(head: Head) -> bool:
    """A lone class mean has nothing to be told from, and so nothing to train on."""
    return not (head.uses_means and head.classes == 1)


def keep_exemplars(classifier: Classifier, images: Images, old: int, seed: int) -> None:
    """One of each new class's own training images, at random."""
    order = torch.randperm(len(images), generator=generator(seed, "memory")).tolist()
    chosen = {label: image for label, image in zip(images.labels[order].tolist(), order, strict=True) if label >= old}
    memory = classifier.memory.images
    memory[list(chosen)] = images.pixels[list(chosen.values())].to(memory.device)


class Lesson:
    """What a session adds to the memory and the head. Make it before the classifier grows."""

    def __init__(self, classifier: Classifier, views: Views, whiten: float = 0.0) -> None:
        """The scatter of one of the session's classes counts as that of `whiten` old ones."""
        self._classifier, self._views, self.whiten = classifier, views, whiten
        self._earlier = classifier.memory.statistics()

    def start(self, items: Tensor) -> None:
        """Give a head that scores by class means the ones that training starts from."""
        if self._classifier.head.uses_means:
            if self._views.settings.fixed_views:
                self._views.cache(items)
            self._fit(items, self._features, last=False)

    def finish(self, items: Tensor, features: Features | None = None) -> None:
        """Store the means of the session's classes over `items`, and fit the head to the whole memory."""
        self._fit(items, features or self._features, last=True)

    def _features(self, items: Tensor) -> Tensor:
        return self._views.features_of(self._views.inputs(items))

    @torch.no_grad()
    def _fit(self, items: Tensor, features: Features, last: bool) -> None:
        """Only the `last` time adds samples, and shows the head single images."""
        head, memory, device = self._classifier.head, self._classifier.memory, self._classifier.backbone.device
        views, old = self._views, len(self._earlier.means)
        labels = views.labels(items)
        taught, own, rows = labels.unique(return_inverse=True, return_counts=True)
        rows = rows.to(device)
        # The scatter is a small difference of large sums, so vectors are summed in float64.
        dtype = torch.float64 if head.uses_means else torch.float32
        sums = torch.zeros(len(rows), *head.summary_shape, dtype=dtype, device=device)
        share = self.whiten * len(rows) / (self.whiten * len(rows) + old) if old else 1.0
        # Without two views of any class there is no scatter to add.
        informed = not old or (share and len(items) > len(rows))
        squares = sums.new_zeros(2 * head.summary_shape) if head.uses_means and informed else None
        sampled = spread_over_each_class(labels, max(2, min(_SAMPLES, _ALL_SAMPLES // head.classes)), 0)
        wanted = torch.full((len(items),), head.reads_rows).index_fill(0, sampled, True) & (last and head.uses_means)
        places, kept = wanted.cumsum(0) - 1, torch.zeros(int(wanted.sum()), *head.summary_shape, device=device)
        for chunk in views.reporter.track("remember", runtime.my_chunks(len(items), views.chunk_size)):
            found = features(items[chunk]).to(dtype)
            sums.index_add_(0, upload(own[chunk], device), found)
            if squares is not None:
                squares.addmm_(found.T, found)
            if len(rows_kept := wanted[chunk].nonzero()[:, 0]):
                kept[upload(places[chunk][rows_kept], device)] = found[upload(rows_kept, device)].float()
        means = runtime.add_up(sums) / rows.view(-1, *[1] * len(head.summary_shape))
        if not means.isfinite().all():
            raise FloatingPointError(
                "the backbone's features are not finite. The model is as it was; lower backbone_lr"
            )
        scatter = None if squares is None else (runtime.add_up(squares) - sums.T @ means) / len(items)
        self._add_means(taught, means)
        if len(kept):
            runtime.add_up(kept)
            _add_samples(memory, kept[places[sampled]], labels[sampled].to(device))
        single = (kept, labels.to(device)) if last and head.reads_rows else None
        head.fit(ClassStatistics(memory.means, memory.counts, scatter, share, single, last))

    def _add_means(self, taught: Tensor, means: Tensor) -> None:
        """A known class's mean becomes that of its earlier images and its new ones together."""
        memory, earlier = self._classifier.memory, self._earlier
        counts = self._views.labels(self._views.new).bincount()[taught].to(means.device)
        memory.means[taught], memory.counts[taught] = means.float(), counts
        known = taught[taught < len(earlier.means)]
        memory.counts[known] += earlier.counts[known]
        shares = (counts[: len(known)] / memory.counts[known]).view(-1, *[1] * (means.ndim - 1))
        memory.means[known] = earlier.means[known].lerp(memory.means[known], shares)


def _add_samples(memory: Memory, features: Tensor, owners: Tensor) -> None:
    samples, owners = torch.cat([memory.samples, features]), torch.cat([memory.owners, owners])
    kept = spread_over_each_class(owners.cpu(), _SAMPLES, 0)
    memory.samples, memory.owners = samples[kept], owners[kept]


@torch.no_grad()
def rehearsal_odds(classifier: Classifier, taught: Tensor, old: int, nearest: float) -> Tensor:
    """How often to rehearse each old class: a share `nearest` of the rows goes to those most like a new one."""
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
