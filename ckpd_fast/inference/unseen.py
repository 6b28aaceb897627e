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

_FOLDS = 5
# Fewer held-out images say less than the estimate from all of them, and more add little.
_FEWEST_HELD, _MOST_HELD = 100, 300
# The drift takes a solve of (rows, rows), and the scores take (rows, classes) numbers.
_ROWS, _SCORES = 1536, 1 << 24
# Two images of a class are copies if they are this much closer to each other than its images usually are.
_COPY = 0.25
_RIDGE = 0.1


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
    corrects = before is not None and not held.any()
    queries = features
    candidates = torch.randperm(len(images), generator=generator(0, "unseen"))
    if before is not None and corrects:
        candidates = candidates[torch.isin(images[candidates], before[0])]
    rows = candidates[_places(labels[candidates]).argsort(stable=True)]
    rows = torch.cat([held.nonzero()[:, 0], rows[~held[rows]]])[: max(_MOST_HELD, min(_ROWS, _SCORES // classes))]

    originals = _originals(features, labels)
    folds = _folds(originals, labels, rows)
    if before is not None and corrects:
        ordered, order = before[0].sort()
        earlier = before[1].float().cpu()[order[torch.searchsorted(ordered, images[rows])]]
        queries = features.index_copy(0, rows, _moved_as_the_others(earlier, features[rows], originals[rows]))
    rows = rows[folds[rows] >= 0]
    if not len(rows):
        return None
    scores, handicaps = torch.empty(len(rows), classes), torch.empty(len(rows))
    for fold in folds[rows].unique():
        chosen = folds[rows] == fold
        with torch.no_grad():
            scores[chosen] = refit(images[folds == fold])(queries[rows[chosen]].to(device)).cpu()
        left = counts - labels[folds == fold].bincount(minlength=classes)
        handicaps[chosen] = (1 / left - 1 / counts)[labels[rows[chosen]]]
    return Unseen(scores, labels[rows], held[rows] if held[rows].any() else ~held[rows], handicaps)


def _places(labels: Tensor) -> Tensor:
    """How many earlier rows have each row's label."""
    ordered, order = labels.sort(stable=True)
    return (torch.arange(len(labels)) - torch.searchsorted(ordered, ordered))[order.argsort()]


def _originals(features: Tensor, labels: Tensor) -> Tensor:
    """For each row, the first row of its class that is a copy of it. A copy would vouch for its original."""
    originals = torch.arange(len(labels))
    for rows in labels.argsort(stable=True).split(labels.unique(return_counts=True)[1].tolist()):
        own = features[rows].double()
        usual = (2 * own.var(0, correction=0).sum()).sqrt()
        limit = _COPY * usual + 1e-3 * own.norm(dim=1).mean()
        first = torch.cat([(torch.cdist(part, own) <= limit).byte().argmax(1) for part in own.split(256)])
        originals[rows] = rows[first]
    while not originals[originals].equal(originals):
        originals = originals[originals]
    return originals


def _folds(originals: Tensor, labels: Tensor, rows: Tensor) -> Tensor:
    """The fold of each of `rows` and of its copies. It is −1 for other images, and for a class of one picture."""
    pictures = originals[rows].unique()
    pictures = pictures[labels[originals.unique()].bincount()[labels[pictures]] > 1]
    pictures = pictures[torch.randperm(len(pictures), generator=generator(0, "folds"))]
    # Dealt out class by class, so that a fold takes as few images from each class as it can.
    dealt = labels[pictures].argsort(stable=True).argsort() % _FOLDS
    return torch.full_like(originals, -1).index_copy(0, pictures, dealt)[originals]


def _moved_as_the_others(before: Tensor, after: Tensor, originals: Tensor) -> Tensor:
    """Each image's feature after training, as predicted from how the other pictures' features moved.

    This is kernel ridge regression from a feature to its drift, whose leave-one-out errors are K⁻¹d / diag(K⁻¹).
    """
    _, place, copies = originals.unique(return_inverse=True, return_counts=True)
    start, drift = (
        x.new_zeros(len(copies), x.shape[1]).index_add_(0, place, x).double() / copies[:, None]
        for x in (before, after - before)
    )
    distances = torch.cdist(start, start).square()
    kernel = (-distances / distances.mean().clamp(min=1e-12)).exp() + 1
    inverse = torch.cholesky_inverse(torch.linalg.cholesky(kernel + _RIDGE * torch.eye(len(kernel))))
    moved = before + (drift - inverse @ drift / inverse.diagonal()[:, None]).float()[place]
    return F.normalize(moved, dim=1) * after.norm(dim=1, keepdim=True)
