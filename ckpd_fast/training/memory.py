"""What is remembered of a class: exemplars, the mean of its features, and a few of those for confidence."""

import copy
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from ckpd_fast import runtime
from ckpd_fast.data.pixels import Images
from ckpd_fast.models.classifier import Classifier, Memory
from ckpd_fast.models.heads import ClassStatistics, Head
from ckpd_fast.runtime import upload
from ckpd_fast.seeds import generator
from ckpd_fast.training.views import Exemplars, Views

# Of two old classes whose cosines to a new one differ by 0.1, the nearer is rehearsed five times as often.
_SHARPNESS = 16
# Confidence takes so many features of each class, and fewer once there are many classes.
_SAMPLES, _ALL_SAMPLES = 16, 4096
# Judging a session, choosing its subspace and starting its prototypes need no more images than this from each class.
_ENOUGH = 16
_SUMMED_AT_ONCE = 4096


def sample(views: Views, images: Tensor, limit: int = _ENOUGH) -> Tensor:
    """Enough of these images to stand for all of them before training."""
    return images[first_of_each_class(views.labels(images), limit)]


def has_rivals(head: Head) -> bool:
    """A lone class mean has nothing to be told from, and so nothing to train on."""
    return not (head.uses_means and head.classes == 1)


def stored_exemplars(memory: Memory) -> Exemplars:
    """The first of each class in the order of the classes, and then the others."""
    labels = torch.cat([torch.arange(len(memory.images)), memory.extra_owners.cpu()])
    return Exemplars(torch.cat([memory.images.cpu(), memory.extra_images.cpu()]), labels)


def keep_exemplars(memory: Memory, images: Images, old: int, most: int, megabytes: int, seed: int) -> None:
    """One of each new class's images at random, and up to `most` a class while all fit in `megabytes`.

    As classes are added, every class gives up exemplars alike, but never its first.
    """
    order = torch.randperm(len(images), generator=generator(seed, "memory"))
    labels, device = images.labels[order], memory.images.device
    first = {label: image for label, image in zip(labels.tolist(), order.tolist(), strict=True) if label >= old}
    memory.images[list(first)] = images.pixels[list(first.values())].to(device)

    extras = max(0, min(most, (megabytes << 20) // memory.images.nbytes) - 1)
    others = order[~torch.isin(order, torch.tensor(list(first.values()), dtype=torch.int64))]
    others = others[first_of_each_class(images.labels[others], extras)]
    pixels = torch.cat([memory.extra_images, images.pixels[others].to(device)])
    owners = torch.cat([memory.extra_owners.cpu(), images.labels[others]])
    kept = first_of_each_class(owners, extras)
    memory.extra_images, memory.extra_owners = pixels[kept], owners[kept].to(device)


@dataclass(frozen=True)
class Fitted:
    """The session's images that a head with class means was fitted to, for judging it on images that it never saw."""

    images: Tensor
    """Their numbers in the session."""
    features: Tensor
    labels: Tensor
    refit: Callable[[Tensor], Head]
    """A copy of the head, fitted without these images or their views. Each class must keep an image."""
    before: tuple[Tensor, Tensor] | None
    """If the session trained: the numbers of some of its images, and their features before it did."""


class Lesson:
    """What a session adds to the memory and the head. Make it before the classifier grows."""

    def __init__(self, classifier: Classifier, views: Views, whiten: float = 0.0) -> None:
        """The scatter of one of the session's classes counts as that of `whiten` old ones."""
        self._classifier, self._views, self.whiten = classifier, views, whiten
        self._earlier, self._device = classifier.memory.statistics(), classifier.backbone.device
        self.before: tuple[Tensor, Tensor] | None = None
        """As in `Fitted`."""

    def start(self, items: Tensor, known: Tensor | None = None) -> None:
        """Give a head the class means that its training starts from, if it wants them. `known` is as in `finish`."""
        head = self._classifier.head
        if (head.uses_means or head.fits_first) and self._views.settings.fixed_views:
            self._views.cache(items)
        if head.uses_means:
            features, plain = self._features(items, known), self._views.image(items) == items
            self.before = items[plain], features[plain]
            self._fit(items, features, last=False)
        elif head.fits_first:
            self._store(self._streamed(items, last=False))

    def follow(self, classes: Tensor, drift: Tensor) -> None:
        """Training has moved the features of some images of old `classes` by `drift`. Move what is stored alike."""
        memory, owners = self._classifier.memory, upload(classes, self._device)
        counts = classes.bincount(minlength=len(memory.means)).clamp(min=1).to(drift)
        shifts = torch.zeros_like(memory.means).index_add_(0, owners, drift) / counts[:, None]
        self._earlier = self._earlier._replace(means=self._earlier.means + shifts[: len(self._earlier.means)])
        memory.means, memory.samples = memory.means + shifts, memory.samples + shifts[memory.owners]

    def head_for(self, items: Tensor, features: Tensor) -> Head:
        """A copy of the head, as it would be if the session had only these images."""
        return self._refitted(self._classifier.head, items, features, items)

    def finish(self, items: Tensor, known: Tensor | None = None) -> Fitted | None:
        """Store the means of the session's classes over `items`, and fit the head to the whole memory.

        `known` are the features of the first items, where they have been computed already.
        """
        head, memory, views = self._classifier.head, self._classifier.memory, self._views
        if not head.uses_means:
            self._store(self._streamed(items, last=True))
            return None
        features = self._features(items, known)
        unfitted, labels, images = copy.deepcopy(head), views.labels(items), views.image(items)
        self._fit(items, features, last=True)
        sampled = spread_over_each_class(labels, max(2, min(_SAMPLES, _ALL_SAMPLES // head.classes)), 0)
        _add_samples(memory, features[sampled], labels[sampled].to(self._device))

        def refit(left_out: Tensor) -> Head:
            kept = ~torch.isin(images, left_out)
            return self._refitted(unfitted, items[kept], features[kept], views.new[~torch.isin(views.new, left_out)])

        plain = images == items
        return Fitted(items[plain], features[plain], labels[plain], refit, self.before)

    @torch.no_grad()
    def _refitted(self, head: Head, items: Tensor, features: Tensor, counted: Tensor) -> Head:
        head = copy.deepcopy(head)
        head.fit(self._statistics(items, features, counted, True))
        return head

    def _features(self, items: Tensor, known: Tensor | None) -> Tensor:
        if known is None:
            return self._views.features(items, "remember")
        return torch.cat([known, self._views.features(items[len(known) :], "remember")])

    def _fit(self, items: Tensor, features: Tensor, last: bool) -> None:
        self._store(self._statistics(items, features, self._views.new, last))

    @torch.no_grad()
    def _store(self, statistics: ClassStatistics) -> None:
        if not statistics.means.isfinite().all():
            raise FloatingPointError(
                "the backbone's features are not finite. The model is as it was; lower backbone_lr"
            )
        memory = self._classifier.memory
        memory.means, memory.counts = statistics.means, statistics.counts
        self._classifier.head.fit(statistics)

    def _statistics(self, items: Tensor, features: Tensor, counted: Tensor, last: bool) -> ClassStatistics:
        """From vectors. Only the `last` fit of a session shows the head single images."""
        labels, old = self._views.labels(items), len(self._earlier.means)
        taught, own, rows = labels.unique(return_inverse=True, return_counts=True)
        share = self._share(len(rows))
        # Without two views of any class there is no scatter to add.
        informed = not old or (share and len(items) > len(rows))
        # The scatter is a small difference of large sums, so they are taken in float64.
        sums = features.new_zeros(len(rows), features.shape[1], dtype=torch.float64)
        squares = sums.new_zeros(2 * features.shape[1:])
        for chunk in runtime.chunks(len(items), _SUMMED_AT_ONCE):
            exact = features[chunk].double()
            sums.index_add_(0, upload(own[chunk], self._device), exact)
            if informed:
                squares.addmm_(exact.T, exact)
        means = sums / rows.to(self._device)[:, None]
        scatter = (squares - sums.T @ means) / len(items) if informed else None
        single = (features, labels.to(self._device)) if last and self._classifier.head.reads_rows else None
        return ClassStatistics(*self._joined(taught, means, counted), scatter, share, single, last)

    def _streamed(self, items: Tensor, last: bool) -> ClassStatistics:
        """From feature maps, which are too large to hold for every image."""
        views, head = self._views, self._classifier.head
        taught, own, rows = views.labels(items).unique(return_inverse=True, return_counts=True)
        sums = torch.zeros(len(rows), *head.summary_shape, device=self._device)
        pooled = sums.new_zeros(len(items), sums.shape[-1]) if head.fits_first else None
        for chunk in views.reporter.track("remember", runtime.my_chunks(len(items), views.chunk_size)):
            features = views.features_of(views.inputs(items[chunk])).float()
            sums.index_add_(0, upload(own[chunk], self._device), features)
            if pooled is not None:
                pooled[chunk] = _pooled(features)
        means = runtime.add_up(sums) / rows.to(self._device).view(-1, *[1] * len(head.summary_shape))
        scatter = None
        if pooled is not None:
            deviations = runtime.add_up(pooled) - _pooled(means)[own]
            scatter = deviations.T @ deviations / len(items)
        return ClassStatistics(*self._joined(taught, means, views.new), scatter, self._share(len(rows)), trained=last)

    def _share(self, taught: int) -> float:
        """How much the scatter of so many classes counts against that of all earlier ones."""
        old = len(self._earlier.means)
        return self.whiten * taught / (self.whiten * taught + old) if old else 1.0

    def _joined(self, taught: Tensor, found: Tensor, counted: Tensor) -> tuple[Tensor, Tensor]:
        """The means and counts of all classes. A known class's are those of its earlier images and its new ones."""
        memory, earlier = self._classifier.memory, self._earlier
        means, counts = memory.means.clone(), memory.counts.clone()
        added = self._views.labels(counted).bincount()[taught].to(self._device)
        means[taught], counts[taught] = found.float(), added
        known = taught[taught < len(earlier.means)]
        counts[known] += earlier.counts[known]
        shares = (added[: len(known)] / counts[known]).view(-1, *[1] * (found.ndim - 1))
        means[known] = earlier.means[known].lerp(means[known], shares)
        return means, counts


def _pooled(maps: Tensor) -> Tensor:
    return maps.reshape(len(maps), -1, maps.shape[-1]).mean(1)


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
