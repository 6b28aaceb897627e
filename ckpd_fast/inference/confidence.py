"""From scores to probabilities, and to the answer "none of these". Both are fitted to the memory alone.

Each session's classes get a temperature and a threshold of their own: five shots, or another domain, shift all of a
session's scores.
"""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ckpd_fast import runtime
from ckpd_fast.data.pixels import as_input
from ckpd_fast.inference.scoring import chunk_size, inference
from ckpd_fast.state import State

# A known image's best score lies within so many deviations below their mean about 19 times in 20.
_DEVIATIONS = 1.65
# A pair of classes is reported when this share of one's images is expected to go to the other.
_CONFUSABLE = 0.1
# The samples of at most so many classes are scored at once. A larger model is calibrated on an even spread of them.
_CLASSES = 512


@dataclass(frozen=True)
class Calibration:
    temperatures: Tensor
    thresholds: Tensor
    """Both by class. An image takes those of its best class, so its classes keep their order."""

    def probabilities(self, scores: Tensor) -> Tensor:
        return (self.temperatures[scores.argmax(1), None] * scores).softmax(1)

    def known(self, scores: Tensor) -> Tensor:
        best, classes = scores.max(1)
        return best >= self.thresholds[classes]


def fit_calibration(state: State) -> Calibration:
    count = len(state.classifier.memory.means)
    scores, labels = _left_out(state, torch.arange(0, count, 1 + count // _CLASSES, device=state.device))
    sizes = torch.tensor([len(record["new_classes"]) for record in state.history], device=state.device)
    session = torch.repeat_interleave(sizes)
    best, chosen = scores.max(1)
    # Every class counts alike, whatever its number of samples.
    weights = 1 / labels.bincount()[labels]
    weights, right = weights / weights.mean(), (chosen == labels).float()

    spread = (best[:, None] - scores).mean().clamp(min=1e-12)
    candidates = torch.logspace(-0.5, 3, 71, device=state.device) / spread
    confidence = torch.stack([(t * scores).softmax(1).amax(1) for t in candidates]).clamp(1e-6, 1 - 1e-6)

    def surprise(rows: Tensor) -> Tensor:
        """Under each candidate. One made-up row of either kind keeps a few right answers from meaning certainty."""
        targets = right[rows].lerp(torch.tensor(0.5).to(right), 2 / (int(rows.sum()) + 2)).expand(len(candidates), -1)
        return (F.binary_cross_entropy(confidence[:, rows], targets, reduction="none") * weights[rows]).sum(1)

    overall = candidates[surprise(torch.ones_like(right, dtype=torch.bool)).argmin()]
    temperatures, thresholds = torch.empty(2, len(session), device=state.device)
    for number in session.unique():
        prior = (candidates / overall).log().square()
        temperatures[session == number] = candidates[(surprise(session[chosen] == number) + prior).argmin()]
        own = best[session[labels] == number]
        own = own if len(own) else best
        deviation = (own if len(own) > 2 else best).std() if len(best) > 1 else best.new_zeros(())
        # Few samples, and classes of few images, underrate the spread. An image scored against itself shows none.
        shots = state.classifier.memory.counts[session == number].float().median()
        reach = (_DEVIATIONS + 10 / len(own) + 4 / shots) * deviation
        thresholds[session == number] = own.mean() - (
            reach if reach > 1e-4 * own.mean().abs() else own.mean().abs() / 2
        )
    return Calibration(temperatures, thresholds)


def confusable(state: State, taught: list[str], old: int) -> list[dict[str, Any]]:
    """For each class just taught, the one of the first `old` classes that its images lead by least, if too little."""
    classes, pairs = state.classes, []
    numbers = {name: number for number, name in enumerate(classes)}
    for part in torch.tensor([numbers[name] for name in taught], device=state.device).split(_CLASSES):
        scores, labels = _left_out(state, part)
        leads = (scores.gather(1, labels[:, None]) - scores).scatter(1, labels[:, None], torch.inf)[:, :old]
        for number in part.tolist():
            own = leads[labels == number]
            lead, rival = own.mean(0).min(0)
            # Leads are taken to be normal. One image shows no spread, so it gets a usual one.
            spread = own[:, rival].std() if len(own) > 1 else (scores.amax(1) - scores.mean(1)).mean() / 4
            if (share := float(torch.special.ndtr(-lead / spread))) >= _CONFUSABLE:
                pairs.append({"class": classes[number], "with": classes[rival], "share": share})
    return sorted(pairs, key=lambda pair: -pair["share"])


def _left_out(state: State, classes: Tensor) -> tuple[Tensor, Tensor]:
    """The scores of these classes' samples, and the class of each. One without any lends its stored image."""
    classifier, memory = state.classifier, state.classifier.memory
    own, missing = torch.isin(memory.owners, classes), classes[~torch.isin(classes, memory.owners)]
    scores, statistics = [], memory.statistics()
    with inference(state.config.runtime.eval_precision, state.device):
        if own.any():
            scores.append(classifier.head.left_out(memory.samples[own], memory.owners[own], statistics))
        for chunk in runtime.chunks(len(missing), chunk_size(state)):
            summaries = classifier.summarise(as_input(memory.images[missing[chunk]], state.device))
            scores.append(classifier.head.left_out(summaries, missing[chunk], statistics))
    return torch.cat(scores), torch.cat([memory.owners[own], missing])
