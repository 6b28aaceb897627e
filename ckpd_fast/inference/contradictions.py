"""Labels that contradict what a model knows: a class whose images clearly belong to other classes."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ckpd_fast import runtime
from ckpd_fast.data.pixels import Images
from ckpd_fast.inference import confidence, from_memory
from ckpd_fast.inference.scoring import chunk_size, score_chunks
from ckpd_fast.inference.wording import listed
from ckpd_fast.state import State

# An image is clearly of another class if it lies at least so far along the way from a tie to that class's usual scores.
# One that is merely hard lies near the tie. One of a new look scores low, or many deviations below that class's images.
_CLEARLY, _DEVIATIONS = 0.5, 3
# A class is contradicted if this share of its images is so, and that is unlikely at its usual rate of mistakes.
_SHARE, _LEAST_RATE, _CHANCE = 1 / 3, 0.1, 0.05
_IMAGES_A_CLASS, _MOST_CLASSES = 48, 256


class Contradiction(NamedTuple):
    label: int
    rival: int
    """The class that most of its clearly wrong images belong to."""
    wrong: int
    images: int


def contradictions(state: State, scores: Tensor, labels: Tensor) -> list[Contradiction]:
    """From the model's `scores` (images, classes) of images with these `labels` of known classes, on the CPU."""
    best, chosen = scores.max(1)
    sizes = labels.bincount(minlength=scores.shape[1])
    missed = labels[chosen != labels].bincount(minlength=len(sizes))
    suspects = (missed >= (_SHARE * sizes).clamp(min=2)).nonzero()[:_MOST_CLASSES, 0]
    if not len(suspects):
        return []
    rows = (torch.isin(labels, suspects) & (chosen != labels)).nonzero()[:, 0]
    involved, places = torch.cat([chosen[rows], suspects]).unique(return_inverse=True)
    usual = _usual(state, involved)
    places, own_places = places.split([len(rows), len(suspects)])
    best, chosen, labels = best[rows], chosen[rows], labels[rows]
    top, bottom = usual.fresh[places], usual.scores[places, labels]
    clear = (best - scores[rows, labels] >= _CLEARLY * (top - bottom)) & (best >= bottom.lerp(top, _CLEARLY))

    found = []
    for label, rate in zip(suspects.tolist(), usual.mistakes[own_places].tolist(), strict=True):
        own, size = labels == label, int(sizes[label])
        spread = usual.spreads[places].maximum(best[own].std())
        rivals = chosen[own & clear & (best >= top - _DEVIATIONS * spread)]
        unlikely = at_least(len(rivals), size, max(_LEAST_RATE, rate)) <= _CHANCE / int(sizes.count_nonzero())
        # A model that gets a class's own images wrong does not know it.
        if len(rivals) >= _SHARE * size and unlikely and rate < 0.5:
            found.append(Contradiction(label, int(rivals.mode().values), len(rivals), size))
    return found


class _Usual(NamedTuple):
    """How the images of some classes score, with a row for each class."""

    scores: Tensor
    """The mean scores of its stored samples, for every class."""
    spreads: Tensor
    """The standard deviation of their own score."""
    mistakes: Tensor
    """The share of them that get another class."""
    fresh: Tensor
    """The own score of a new image, which is lower."""


def _usual(state: State, classes: Tensor) -> _Usual:
    """`classes` ascend."""
    scores, labels = (x.cpu() for x in from_memory.remembered_scores(state, classes.to(state.device)))
    places = torch.searchsorted(classes, labels)
    counts = places.bincount()
    means = torch.zeros(len(classes), scores.shape[1]).index_add_(0, places, scores) / counts[:, None]
    own = means.gather(1, classes[:, None])[:, 0]
    squares = places.bincount((scores.gather(1, labels[:, None])[:, 0] - own[places]).square())
    mistakes = places[scores.argmax(1) != labels].bincount(minlength=len(classes)) / counts
    typical = torch.tensor([fit.typical if fit else math.inf for fit in confidence.fits(state)])
    fresh = own.minimum(typical[confidence.sessions_of_classes(state)[classes]])
    return _Usual(means, (squares / counts).sqrt(), mistakes, fresh)


def at_least(count: int, trials: int, rate: float) -> float:
    """The chance of `count` or more events in so many independent trials."""
    from scipy.special import bdtrc  # `ckpd predict` should not wait for SciPy

    return float(bdtrc(count - 1, trials, rate)) if count > 0 else 1.0


def refuse_contradictions(state: State, scores: Tensor, labels: Tensor, source: str) -> None:
    """`source` says in a few words which images these are."""
    if found := contradictions(state, scores, labels):
        names = state.classes
        cases = [f"{c.wrong} of {c.images} under {names[c.label]} look like {names[c.rival]}" for c in found]
        raise ValueError(refusal(f"the labels of {source} contradict what the model knows: {listed(cases)}"))


def refusal(reason: str) -> str:
    return (
        f"{reason}. The model is as it was. `ckpd audit` lists misfiled images; if the labels are right, pass "
        "--trust-labels (trust_labels=True in Python)"
    )


def check_labels(state: State, images: Images, source: str) -> None:
    """Refuse `images` whose known classes contradict the model. An even spread of each class speaks for it."""
    labels = images.labels[images.labels < len(state.classes)].unique()
    if known := [(images.labels == label).nonzero()[:, 0] for label in labels]:
        rows = torch.cat([numbers[:: 1 + (len(numbers) - 1) // _IMAGES_A_CLASS] for numbers in known])
        scored = score_chunks(
            state, lambda part: images.pixels[rows[part]], runtime.chunks(len(rows), chunk_size(state))
        )
        refuse_contradictions(state, torch.cat([part.cpu() for _, part in scored]), images.labels[rows], source)
