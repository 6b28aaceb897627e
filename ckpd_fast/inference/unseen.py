"""A session's own images, scored as a model that had never seen them would score them.

Training images score too well, because the class means, the whitening and the backbone were all fitted to them. The
head is therefore fitted again without each fold of the images. Training the backbone again would cost too much. A
large session keeps some images out of training instead, and a small one replaces what training did to each image by
what it did to the others.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ckpd_fast import runtime
from ckpd_fast.data.pixels import Images
from ckpd_fast.inference.scoring import chunk_size, score_chunks
from ckpd_fast.models.heads import Head
from ckpd_fast.seeds import generator
from ckpd_fast.state import State

FOLDS = 5
# Fewer held-out images say less than the estimate from all of them, and more add little.
_FEWEST_HELD, _MOST_HELD = 100, 300
# The drift takes a solve of (rows, rows), and the scores take (rows, classes) numbers.
_ROWS, _SCORES = 1536, 1 << 24
_FEWEST_ROWS = 4
# A group takes at most this share of a class's images beyond the first few.
_LARGEST_GROUP, _KEPT = 0.7, 3
# Distances as shares of the usual one between two images of a class: within a group, and between copies.
_ALIKE, _COPY = 0.9, 0.25
_ROUNDING, _SELDOM = 1e-3, 0.01
_RIDGE = 0.03


class Unseen(NamedTuple):
    scores: Tensor
    """(rows, classes), on the CPU."""
    labels: Tensor
    trusted: Tensor
    """The rows that training had no hold on. The others still show which classes are confused."""
    handicaps: Tensor
    """1/m − 1/n, for a row that was scored against the mean of m images of its class where the model has n."""


def hold_out(labels: Tensor, share: float, uses_means: bool, seed: int) -> Tensor:
    """The numbers of the images to keep out of training: up to `share` of each class, and never its last."""
    order = torch.randperm(len(labels), generator=generator(seed, "held out"))
    places, sizes = _places(labels[order]), labels.bincount()[labels[order]]
    allowed = places < (share * sizes + 1e-6).floor().minimum(sizes - 1)
    held = order[allowed][places[allowed].argsort(stable=True)][:_MOST_HELD]
    return held[:0] if uses_means and len(held) < _FEWEST_HELD else held.sort().values


def scored_whole(state: State, images: Images, held_out: Tensor) -> Unseen | None:
    """For a head that trains with the backbone, and so has never seen the images `held_out` either."""
    if not len(held_out):
        return None
    chunks = runtime.chunks(len(held_out), chunk_size(state))
    scored = score_chunks(state, lambda chunk: images.pixels[held_out[chunk]], chunks)
    scores = torch.cat([part.cpu() for _, part in scored])
    return Unseen(scores, images.labels[held_out], torch.ones(len(scores), dtype=torch.bool), torch.zeros(len(scores)))


def cross_validated(
    images: Tensor,
    features: Tensor,
    labels: Tensor,
    refit: Callable[[Tensor], Head],
    before: tuple[Tensor, Tensor] | None,
    held_out: Tensor,
    counts: Tensor,
) -> Unseen | None:
    """None if no class has two different images.

    Args:
        images: The numbers of the images that the head was fitted to. `features` and `labels` are theirs.
        refit: Gives the head as it would be without some of these images.
        before: If the backbone trained, the numbers of some images and their features before it did.
        held_out: The numbers of the images that it did not train on.
        counts: How many images each class of the model was learned from.
    """
    device, features, classes = features.device, features.float().cpu(), len(counts)
    held = torch.isin(images, held_out)
    drifted = None if held.any() else before
    eligible = torch.isin(images, drifted[0]) if drifted else torch.ones_like(held)
    rows = _chosen_rows(labels, eligible if drifted else held, max(_MOST_HELD, min(_ROWS, _SCORES // classes)))
    folds = folds_of(features, labels, rows)
    rows = rows[eligible[rows]]
    queries = features[rows]
    if drifted:
        numbers, order = drifted[0].sort()
        earlier = drifted[1].float().cpu()[order[torch.searchsorted(numbers, images[rows])]]
        queries = _moved_as_the_others(earlier, queries, folds[rows])
    rows, queries = rows[folds[rows] >= 0], queries[folds[rows] >= 0]
    if not len(rows):
        return None
    scores, handicaps = torch.empty(len(rows), classes), torch.empty(len(rows))
    for fold in folds[rows].unique():
        chosen, left = folds[rows] == fold, counts - labels[folds == fold].bincount(minlength=classes)
        with torch.no_grad():
            scores[chosen] = refit(images[folds == fold])(queries[chosen].to(device)).cpu()
        handicaps[chosen] = (1 / left - 1 / counts)[labels[rows[chosen]]]
    return Unseen(scores, labels[rows], held[rows] if held[rows].any() else ~held[rows], handicaps)


def _places(labels: Tensor) -> Tensor:
    """How many earlier rows have each row's label."""
    ordered, order = labels.sort(stable=True)
    return (torch.arange(len(labels)) - torch.searchsorted(ordered, ordered))[order.argsort()]


def _chosen_rows(labels: Tensor, preferred: Tensor, most: int) -> Tensor:
    """As many rows of each class, the `preferred` ones first. Of very many classes, only some take part."""
    order = torch.randperm(len(labels), generator=generator(0, "unseen"))
    order = torch.cat([order[preferred[order]], order[~preferred[order]]])
    places = _places(labels[order])
    firsts = labels[order[places == 0]][: most // _FEWEST_ROWS]
    taking_part = torch.isin(labels[order], firsts)
    return order[taking_part][places[taking_part].argsort(stable=True)][:most]


def _groups(features: Tensor, labels: Tensor, rows: Tensor) -> Tensor:
    """A number that the alike images of a class share; −1 in a class that has none of `rows`.

    Photos come in runs from one place and day, and some are copies. Such images would vouch for each other, as no
    training image will for tomorrow's.
    """
    from scipy.cluster import hierarchy  # `ckpd predict` should not wait for SciPy

    groups, reach = torch.full_like(labels, -1), min(_ALIKE, _by_chance(features[rows], labels[rows]))
    for label in labels[rows].unique():
        own, found = features[rows[labels[rows] == label]].double(), torch.zeros(1, dtype=torch.int64)
        if len(own) > 1:
            distances = torch.pdist(own)
            usual, tree = float(distances.square().mean().sqrt()), hierarchy.linkage(distances.numpy(), "average")
            # Each merge has a distance and a size. A class must be able to spare a group, unless it is all copies.
            alike = (tree[:, 2] <= reach * usual) & (tree[:, 3] <= _LARGEST_GROUP * (len(own) - _KEPT))
            copies = tree[:, 2] <= _COPY * usual + _ROUNDING * float(own.norm(dim=1).mean())
            found = torch.from_numpy(hierarchy.fcluster(tree, 0, "monocrit", monocrit=1.0 - (alike | copies))).long()
        nearest = torch.cdist(features[labels == label].double(), own).argmin(1)
        groups[labels == label] = groups.max() + 1 + found[nearest]
    return groups


def _by_chance(features: Tensor, labels: Tensor) -> float:
    """How close two unrelated images of a class seldom come, as a share of the usual distance.

    Where images vary in few ways, many are close by chance. Images of different classes show how often.
    """
    _, own, sizes = labels.unique(return_inverse=True, return_counts=True)
    means = features.new_zeros(len(sizes), features.shape[1]).index_add_(0, own, features) / sizes[:, None]
    offsets = F.normalize(features - means[own], dim=1)
    cosines = (offsets @ offsets.T)[labels[:, None] < labels]
    return float((1 - cosines.quantile(1 - _SELDOM)).clamp(min=0).sqrt()) if len(cosines) else 1.0


def folds_of(features: Tensor, labels: Tensor, rows: Tensor) -> Tensor:
    """Each image's fold, which alike images share. It is −1 where leaving those out would empty the class.

    The images `rows` are grouped, and each other one joins the nearest of them.
    """
    groups = _groups(features, labels, rows)
    numbers, place = groups.unique(return_inverse=True)
    owners = torch.empty_like(numbers).scatter_(0, place, labels)
    spare = (numbers >= 0) & (owners[numbers >= 0].bincount(minlength=int(labels.max()) + 1)[owners] > 1)
    # Groups are numbered class by class, so dealing them out in turn spreads each class over the folds.
    return torch.where(spare, spare.cumsum(0) % FOLDS, -1)[place]


def _moved_as_the_others(before: Tensor, after: Tensor, folds: Tensor) -> Tensor:
    """Each image's feature after training, as kernel ridge regression predicts it from the other folds' drift."""
    distances = torch.cdist(before, before).square().double()
    kernel, moved = (-distances / distances.mean().clamp(min=1e-12)).exp() + 1, before.clone()
    for fold in folds[folds >= 0].unique():
        own, rest = folds == fold, folds != fold
        damped = kernel[rest][:, rest] + _RIDGE * torch.eye(int(rest.sum()))
        weights = torch.cholesky_solve(kernel[rest][:, own], torch.linalg.cholesky(damped))
        moved[own] += weights.T.float() @ (after - before)[rest]
    return F.normalize(moved, dim=1) * after.norm(dim=1, keepdim=True)
