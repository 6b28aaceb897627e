"""Score layers by their spectra, choose among them, and share out the ranks."""

import heapq
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

RULES = ("asr", "energy", "uniform")


def score_curve(spectrum: Tensor, energy: bool) -> Tensor:
    """A layer's score at each rank r = 1…n, from its descending singular values. It never falls as r grows.

    ASR is σ₋ᵣ / σ_min; energy is the sum of the r smallest σ over the sum of all. A score that divides by zero is
    infinite, which ranks the layer last.
    """
    ascending = spectrum.flip(0)
    curve = ascending.cumsum(0) / ascending.sum() if energy else ascending / ascending[0]
    return curve.nan_to_num(nan=torch.inf, posinf=torch.inf)


def evenly_spaced(names: Sequence[str], count: int) -> list[str]:
    return [names[index * len(names) // count] for index in range(count)]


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
