"""`ckpd audit`: the images of class folders that are probably misfiled, and those that are there twice."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ckpd_fast import runtime
from ckpd_fast.data.decoding import Sample
from ckpd_fast.events import Callback, Reporter
from ckpd_fast.inference.contradictions import contradictions
from ckpd_fast.inference.scoring import chunk_size, features_of
from ckpd_fast.state import State

_FOLDS = 10
_SHRINKAGE = 1.0
# Where the folder has fewer images of a known class than this, the model's mean makes up for the rest.
_ENOUGH = 4
_THUMBNAIL = 16
# Two files show one picture if their thumbnails differ by less than this share of their contrast, and their features
# have at least this cosine. Resizing and saving again as JPEG stay well within both.
_SAME_PIXELS, _SAME_FEATURES = 0.2, 0.7
_ROWS_AT_ONCE = 1024


class Finding(NamedTuple):
    path: str
    label: str
    problem: str
    """`misfiled`, `conflict` (one picture in two classes), `duplicate` or `unreadable`."""
    detail: str
    """The class that it looks like, the other file, or the reason."""
    probability: float | None = None
    """Of being that other class, for a misfiled image."""


def audit(state: State, samples: Sequence[Sample], callback: Callback | None) -> list[Finding]:
    """Misfiled images, worst first, and then the other findings. The model need not know the folder's classes."""
    readable, features, scores, thumbnails, unreadable = _read(state, samples, callback)
    if not readable:
        raise ValueError(f"none of the images can be read; {unreadable[0].detail}")
    originals = _originals(features, thumbnails)
    copies: list[Finding] = []
    first_of_class: dict[tuple[int, str], int] = {}
    for number, (sample, original) in enumerate(zip(readable, originals.tolist(), strict=True)):
        first = first_of_class.setdefault((original, sample.label), number)
        if first != number:
            copies.append(Finding(sample.name, sample.label, "duplicate", readable[first].name))
        elif original != number:
            copies.append(Finding(sample.name, sample.label, "conflict", readable[original].name))
    misfiled = _misfiled(state, readable, features, scores, originals)
    return [*misfiled, *sorted(copies, key=lambda finding: finding.problem), *unreadable]


def _read(
    state: State, samples: Sequence[Sample], callback: Callback | None
) -> tuple[list[Sample], Tensor, Tensor, Tensor, list[Finding]]:
    """The readable samples, their features, the model's scores and their thumbnails; and the others."""
    prepare, reporter = state.classifier.backbone.preprocess, Reporter(callback, len(state.history) - 1, state.device)
    readable, unreadable, scores = [], [], [torch.empty(0, len(state.classes))]
    features, thumbnails = [_vectors(state.classifier.memory.means[:0])], [torch.empty(0, 3 * _THUMBNAIL**2)]
    for chunk in reporter.track("evaluate", runtime.chunks(len(samples), chunk_size(state))):
        good, pixels, errors = prepare.readable(samples[chunk])
        bad = [sample for sample in samples[chunk] if sample not in good]
        unreadable += [Finding(s.name, s.label, "unreadable", str(e)) for s, e in zip(bad, errors, strict=True)]
        if good:
            readable += good
            features.append(_vectors(found := features_of(state, pixels)))
            with torch.no_grad():
                scores.append(state.classifier.head(found).cpu())
            thumbnails.append(F.adaptive_avg_pool2d(pixels.float(), _THUMBNAIL).flatten(1))
    return readable, torch.cat(features), torch.cat(scores), torch.cat(thumbnails), unreadable


def _vectors(features: Tensor) -> Tensor:
    """On the CPU. A head that reads a whole map gets the map's mean."""
    return (features.flatten(1, -2).mean(1) if features.ndim > 2 else features).float().cpu()


def _originals(features: Tensor, thumbnails: Tensor) -> Tensor:
    """For each image, the number of the first one that shows the same picture."""
    # In float64, since a distance is the small difference of large sums.
    thumbnails, directions = thumbnails.double(), F.normalize(features, dim=1)
    contrast = (thumbnails - thumbnails.mean(1, keepdim=True)).norm(dim=1).clamp(min=1)
    originals = torch.arange(len(features))
    for rows in runtime.chunks(len(features), _ROWS_AT_ONCE):
        same = torch.cdist(thumbnails[rows], thumbnails[: rows.stop]) < _SAME_PIXELS * contrast[rows, None]
        same &= directions[rows] @ directions[: rows.stop].T >= _SAME_FEATURES
        same.diagonal(rows.start).fill_(True)
        originals[rows] = same.byte().argmax(1)
    while not originals[originals].equal(originals):
        originals = originals[originals]
    return originals


def _misfiled(
    state: State, samples: Sequence[Sample], features: Tensor, answers: Tensor, originals: Tensor
) -> Iterator[Finding]:
    classes = list(dict.fromkeys([*state.classes, *(sample.label for sample in samples)]))
    numbers = {name: number for number, name in enumerate(classes)}
    labels = torch.tensor([numbers[sample.label] for sample in samples])
    # A class folder that is mostly wrong would vouch for itself, so there the model's answers stand in for the labels.
    known = labels < len(state.classes)
    wrong = torch.tensor([found.label for found in contradictions(state, answers[known], labels[known])]).long()
    believed = torch.where(torch.isin(labels, wrong), answers.argmax(1), labels)
    scores = _scores_by_the_others(features, believed, originals, _vectors(state.classifier.memory.means), len(classes))
    # The only image of a class that the model does not know has nothing to be compared with.
    judged = scores.gather(1, labels[:, None])[:, 0].isfinite().nonzero()[:, 0]
    if not len(judged):
        return
    scores, labels, believed = scores[judged], labels[judged], believed[judged, None]
    # Some labels are wrong, so no image may cost more than a label drawn at random would.
    temperatures = torch.logspace(0.5, 2, 16)
    fits = [((t * scores).softmax(1).gather(1, believed) + 0.1 / len(classes)).log().sum() for t in temperatures]
    probabilities, rivals = (temperatures[torch.stack(fits).argmax()] * scores).softmax(1).max(1)
    leads = scores.amax(1) - scores.gather(1, labels[:, None])[:, 0]
    for row in leads.argsort(descending=True, stable=True).tolist():
        if leads[row] > 0 and probabilities[row] > 0.5:
            sample = samples[int(judged[row])]
            yield Finding(sample.name, sample.label, "misfiled", classes[rivals[row]], float(probabilities[row]))


def _scores_by_the_others(features: Tensor, labels: Tensor, originals: Tensor, known: Tensor, classes: int) -> Tensor:
    """Cosines (images, classes) to whitened class means that were taken without the image and its copies.

    The model's own head will not do: if it learned from this folder, it was fitted to the wrong labels too.
    """
    pictures, place = originals.unique(return_inverse=True)
    folds = (labels[pictures].argsort(stable=True).argsort() % _FOLDS)[place]
    stored = F.pad(known, (0, 0, 0, classes - len(known)))
    scores = torch.empty(len(features), classes)
    for fold in folds.unique():
        rest, own = features[folds != fold], labels[folds != fold]
        counts = own.bincount(minlength=classes)[:, None]
        borrowed = (_ENOUGH - counts).clamp(min=0) * (torch.arange(classes) < len(known))[:, None]
        means = (borrowed * stored).index_add(0, own, rest) / (counts + borrowed).clamp(min=1)
        present = (counts + borrowed)[:, 0] > 0
        residuals = (rest - means[own]).double()
        scatter = residuals.T @ residuals
        scatter.diagonal().add_((_SHRINKAGE * scatter.diagonal().mean()).clamp(min=1e-12))
        root, centre = torch.linalg.cholesky(scatter), means[present].mean(0)
        points, prototypes = (
            F.normalize(torch.linalg.solve_triangular(root, (x - centre).double().T, upper=False), dim=0)
            for x in (features[folds == fold], means)
        )
        scores[folds == fold] = (points.T @ prototypes).float().masked_fill(~present, -torch.inf)
    return scores
