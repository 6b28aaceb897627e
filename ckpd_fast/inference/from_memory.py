"""Confidence from the memory alone, for a session that has no fit of its own.

The head and the backbone were fitted to these samples, so they score higher than new images will. The estimate holds
for a model of thousands of images, and can be far off for a small one.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from ckpd_fast import runtime
from ckpd_fast.inference.scoring import chunk_size, features_of, inference
from ckpd_fast.state import State

# A known image's best score lies within so many deviations below their mean about 19 times in 20.
_DEVIATIONS = 1.65
# The samples of at most so many classes are scored. A larger model lends an even spread of them.
_CLASSES = 512


def estimate(state: State) -> tuple[Tensor, Tensor]:
    """A temperature and a threshold for each class."""
    count = len(state.classifier.memory.means)
    scores, labels = remembered_scores(state, torch.arange(0, count, 1 + count // _CLASSES, device=state.device))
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
    return temperatures, thresholds


def remembered_scores(state: State, classes: Tensor) -> tuple[Tensor, Tensor]:
    """The scores of these classes' samples, and the class of each. One without any lends an exemplar or its mean."""
    head, memory = state.classifier.head, state.classifier.memory
    own, missing = torch.isin(memory.owners, classes), classes[~torch.isin(classes, memory.owners)]
    parts = [(memory.samples[own], memory.owners[own])] if own.any() else []
    for chunk in runtime.chunks(len(missing), chunk_size(state)):
        part = missing[chunk]
        parts.append((features_of(state, memory.images[part]) if memory.has_images else memory.means[part], part))
    with inference(state.config.runtime.eval_precision, state.device):
        scores = [head.left_out(features, labels, memory.statistics()) for features, labels in parts]
    return torch.cat(scores), torch.cat([labels for _, labels in parts])
