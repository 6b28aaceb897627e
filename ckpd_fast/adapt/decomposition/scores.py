"""The table of layer scores, and ranks shared out by score."""

import heapq
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ckpd_fast.registry import Registry


@dataclass(frozen=True)
class Score:
    formula: Callable[[Tensor], Tensor]
    """From a layer's ascending singular values, its score at each rank r = 1…n. Lower is better."""
    shortlist: Callable[[Sequence[str], int], Sequence[str]] = lambda names, count: names
    """The layers among which the `count` lowest are taken."""

    def curve(self, spectrum: Tensor) -> Tensor:
        """From descending singular values. A score that divides by zero is infinite, which ranks the layer last."""
        return self.formula(spectrum.flip(0)).nan_to_num(nan=torch.inf, posinf=torch.inf)


def _sensitivity(ascending: Tensor) -> Tensor:
    """The adapter sensitivity ratio, σ₋ᵣ / σ_min."""
    return ascending / ascending[0]


def _evenly_spaced(names: Sequence[str], count: int) -> list[str]:
    return [names[index * len(names) // count] for index in range(count)]


SCORES = Registry(
    "score",
    {
        "asr": Score(_sensitivity),
        "energy": Score(lambda ascending: ascending.cumsum(0) / ascending.sum()),
        "uniform": Score(_sensitivity, _evenly_spaced),
    },
)


def register_score(name: str, score: Callable[[Tensor, int], float], *, replace: bool = False) -> None:
    """Let `select = name` take the layers with the lowest `score(spectrum, rank)`.

    `spectrum` holds the singular values of a layer's W Ĉ: float64, descending.

    Example:
        >>> from ckpd_fast.extend import register_score
        >>> register_score("share", lambda spectrum, rank: spectrum[-rank] / spectrum[0], replace=True)
    """

    def formula(ascending: Tensor) -> Tensor:
        spectrum = ascending.flip(0)
        return spectrum.new_tensor([float(score(spectrum, rank)) for rank in range(1, len(spectrum) + 1)])

    SCORES.add(name, Score(formula), replace)


def spread_ranks(curves: Mapping[str, Tensor], widths: Mapping[str, int], rank: int) -> dict[str, int]:
    """Ranks that level the layers' scores, with no more parameters than `rank` in every layer would take.

    `widths` is d_in + d_out, the cost of one rank. The next rank always goes to the layer whose score stays lowest.
    """
    # Tensor cores want multiples of 8; small ranks need the finer step.
    step = 8 if rank % 8 == 0 and rank >= 32 else 1
    scores = {name: curve.tolist() for name, curve in curves.items()}
    ranks = dict.fromkeys(curves, step)
    budget = (rank - step) * sum(widths[name] for name in curves)
    offers: list[tuple[float, int, str]] = []

    def offer(name: str) -> None:
        if (grown := ranks[name] + step) <= len(scores[name]):
            heapq.heappush(offers, (scores[name][grown - 1], grown, name))

    for name in curves:
        offer(name)
    while offers:
        _, grown, name = heapq.heappop(offers)
        if step * widths[name] <= budget:
            budget -= step * widths[name]
            ranks[name] = grown
            offer(name)
    return ranks
