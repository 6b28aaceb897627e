"""From scores to probabilities, and to the answer "none of these".

Each session's classes get a temperature and a threshold of their own, since few images or another domain shift all of
their scores. The session's record holds them as a `Fit`, under `"confidence"`.
"""

import math
import warnings
from collections.abc import Callable
from dataclasses import asdict, dataclass, field, replace
from statistics import NormalDist, fmean

import torch
from torch import Tensor, nn

from ckpd_fast.inference import from_memory
from ckpd_fast.inference.wording import listed
from ckpd_fast.state import State

ACCEPT = 0.95
TRAINING, HELD_OUT = "training", "held-out"
# With fewer images than this, not even one is expected below the threshold.
_ENOUGH = 20
# Then what other sessions say about the spread of scores and the temperature counts as so many images.
_BORROWED = 8
_MISTAKE = 0.2
# Unknown images also score higher beside a class that scores high, so a threshold follows its class only in part.
_OFFSET = 0.4
# From about so many images on, their accuracy is known well enough to aim at.
_MANY = 300


@dataclass(frozen=True)
class Fit:
    temperature: float
    threshold: float
    typical: float
    spread: float
    """The mean and the standard deviation of the best score of a new image of these classes."""
    images: int
    source: str
    accept: float
    offsets: dict[str, float] = field(default_factory=dict)
    """What a class adds to the threshold. Some classes score higher than others on all of their images."""


class Confidence(nn.Module):
    """Scores (batch, classes) to probabilities (batch, classes), and to whether each image is of a known class.

    An image takes the temperature and the threshold of its best class, so its classes keep their order.
    """

    temperatures: Tensor
    thresholds: Tensor

    def __init__(self, temperatures: Tensor, thresholds: Tensor) -> None:
        super().__init__()
        self.register_buffer("temperatures", temperatures)
        self.register_buffer("thresholds", thresholds)

    def forward(self, scores: Tensor) -> tuple[Tensor, Tensor]:
        best, classes = scores.max(1)
        return (self.temperatures[classes].unsqueeze(1) * scores).softmax(1), best >= self.thresholds[classes]


def sessions_of_classes(state: State) -> Tensor:
    return torch.tensor([number for number, record in enumerate(state.history) for _ in record["new_classes"]]).long()


def fits(state: State) -> list[Fit | None]:
    """For each session."""
    try:
        return [Fit(**record["confidence"]) if record.get("confidence") else None for record in state.history]
    except TypeError as error:
        raise ValueError(f"the model's stored confidence is damaged ({error})") from None


def with_fits(state: State, found: list[Fit | None]) -> State:
    records = zip(state.history, found, strict=True)
    return replace(state, history=[record | {"confidence": asdict(fit) if fit else {}} for record, fit in records])


def of(state: State) -> Confidence:
    """The stored fits, and a rough estimate for the sessions that have none."""
    pairs = [
        (fit.temperature, fit.threshold + fit.offsets.get(name, 0.0)) if fit else (math.nan, math.nan)
        for record, fit in zip(state.history, fits(state), strict=True)
        for name in record["new_classes"]
    ]
    values = torch.tensor(pairs).T.to(state.device)
    if values.isnan().any():
        values = torch.where(values.isnan(), torch.stack(from_memory.estimate(state)), values)
    return Confidence(values[0].clone(), values[1].clone())


def for_answers(state: State) -> Confidence:
    """As `of`, with a warning if it cannot be trusted."""
    memory = state.classifier.memory
    # The estimate for a class without sample features comes from its exemplar. Its mean would reject most images.
    unfitted = torch.tensor([not fit for fit in fits(state)])[sessions_of_classes(state)]
    if not memory.has_images and unfitted.index_fill(0, memory.owners.cpu(), False).any():
        raise ValueError(
            "without its file of training images, this model has no probabilities and no unknown threshold; fit them "
            "with `ckpd fit-confidence MODEL FOLDER`"
        )
    if reason := doubt(state):
        warnings.warn(reason, stacklevel=3)
    return of(state)


def doubt(state: State) -> str | None:
    """Why the probabilities and the threshold of some classes cannot be trusted, and the remedy."""
    unfitted: list[str] = []
    few: list[str] = []
    for record, fit in zip(state.history, fits(state), strict=True):
        if not fit or fit.images < _ENOUGH:
            (few if fit else unfitted).extend(record["new_classes"])
    reasons = [
        f"the probabilities and the unknown threshold of {listed(names)} {reason}"
        for names, reason in (
            (unfitted, "were estimated from images that the model was fitted to, and can be far off"),
            (few, "are rough, because they rest on too few images"),
        )
        if names
    ]
    remedy = "To correct them, run `ckpd fit-confidence MODEL FOLDER` on images that the model was not trained on"
    return f"{'; '.join(reasons)}. {remedy}" if reasons else None


def discount(scores: Tensor, fit: Fit) -> float:
    """The factor under which the scores of images that the model was fitted to give the probabilities of new ones.

    The whitening has absorbed what sets such images apart from their class, which raises their scores for similar
    classes as well as for their own. The ratio undoes that, and its power allows for the wider scatter of new images.
    """
    best = float(scores.amax(1).mean())
    return (fit.typical / best) ** 1.5 if 0 < fit.typical < best else 1.0


def class_offsets(scores: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """How far each class's threshold should lie from its session's, and the offset that each of these images meets.

    The second leaves the image itself out, so that a threshold can be fitted to the same images.
    """
    best, chosen = scores.max(1)
    sizes = labels.bincount(minlength=scores.shape[1])
    sums = torch.zeros(len(sizes)).index_add_(0, labels, best - best.mean())
    within = (best - best.mean() - (sums / sizes)[labels]).square().sum() / max(1, len(labels) - int((sizes > 0).sum()))
    between = (best.var() - within).clamp(min=0)
    # The mean of n images is believed as far as n × between outweighs the scatter within a class.
    doubt = (within / between).nan_to_num(torch.inf).clamp(min=1)
    own = chosen == labels
    met = (sums[chosen] - own * (best - best.mean())) / (sizes[chosen] - own.long() + doubt)
    return _OFFSET * sums / (sizes + doubt), _OFFSET * met


def fit_to(
    scores: Tensor, labels: Tensor, accept: float, source: str, others: list[Fit], offsets: Tensor | float = 0.0
) -> Fit:
    """From at least two images that nothing was fitted to. Where they are few, `others` steady the result.

    `offsets` is what each image's best class adds to the threshold.
    """
    best, count = (scores.amax(1) - offsets).double(), len(labels)
    temperature, variance, freedom = temperature_for(scores, labels), float(best.var()), count - 1
    if others and count < _ENOUGH:
        weights = [min(fit.images, 100) for fit in others]
        borrowed = min(_BORROWED, sum(weights))
        usual = fmean([math.log(fit.temperature) for fit in others], weights)
        temperature = math.exp(fmean([math.log(temperature), usual], [count, borrowed]))
        variance = fmean([variance, fmean([fit.spread**2 for fit in others], weights)], [freedom, borrowed])
        freedom += borrowed
    spread = max(math.sqrt(variance), 1e-6)
    return Fit(
        temperature, _threshold(best, spread, freedom, accept), float(best.mean()), spread, count, source, accept
    )


def _threshold(best: Tensor, spread: float, freedom: int, accept: float) -> float:
    """A normal bound while the images are few, and their own quantile once several lie below it."""
    count = len(best)
    # The two factors allow for the errors of the mean and of the spread. The second is close to Student's t.
    reach = NormalDist().inv_cdf(accept) * math.sqrt(1 + 1 / count) * (1 + 1 / freedom)
    bound = float(best.mean()) - reach * spread
    # A new image falls below the k-th lowest of n with probability k / (n + 1), whatever the distribution.
    if (rank := (1 - accept) * (count + 1)) < 1 - 1e-9:
        return bound
    quantile = float(best.quantile(min(1.0, max(0.0, rank - 1) / (count - 1))))
    return fmean([quantile, bound], [rank**2, 4])


def temperature_for(scores: Tensor, labels: Tensor) -> float:
    """The most likely one, which is steadier for few images, blended with the one that gives the right mean."""
    gaps, count = scores - scores.amax(1, keepdim=True), len(labels)
    own, second = gaps.gather(1, labels[:, None]).mean(), gaps.topk(min(2, gaps.shape[1])).values[:, -1].mean()
    # A part of a made-up mistake keeps a few right answers from meaning certainty.
    doubted = _MISTAKE / (count + 1)
    gap, accuracy = own.lerp(second, doubted), (scores.argmax(1) == labels).float().mean() * (1 - doubted)

    def least(too_sure: Callable[[Tensor], Tensor]) -> float:
        scale = float(-gaps.mean().clamp(max=-1e-12))
        low, high = math.log(0.3 / scale), math.log(1e3 / scale)
        for _ in range(12):
            middle = (low + high) / 2
            low, high = (low, middle) if too_sure((math.exp(middle) * gaps).softmax(1)) else (middle, high)
        return (low + high) / 2

    # The likelihood peaks where the expected score is that of the true class.
    likeliest = least(lambda probabilities: (probabilities * gaps).sum(1).mean() > gap)
    matching = least(lambda probabilities: probabilities.amax(1).mean() > accuracy)
    return math.exp(fmean([likeliest, matching], [_MANY, count]))
