"""From scores to probabilities, and to the answer "none of these".

Each session's classes get a temperature and a threshold of their own, since few images or another domain shift all of
their scores. The session's record holds them as a `Fit`, under `"confidence"`.
"""

import math
import warnings
from dataclasses import asdict, dataclass, replace
from statistics import NormalDist

import torch
from torch import Tensor, nn

from ckpd_fast.inference import rough
from ckpd_fast.inference.wording import listed
from ckpd_fast.state import State

ACCEPT = 0.95
TRAINING, HELD_OUT = "training", "held-out"
# With fewer images than this, not even one is expected below the threshold.
_ENOUGH = 20
# What other sessions say about the spread of scores and the temperature counts as so many images.
_BORROWED = 8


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
    return replace(state, history=[record | {"confidence": asdict(fit)} if fit else record for record, fit in records])


def of(state: State) -> Confidence:
    """The stored fits, and a rough estimate for the sessions that have none."""
    stored, sessions = fits(state), sessions_of_classes(state)
    pairs = [(fit.temperature, fit.threshold) if fit else (math.nan, math.nan) for fit in stored]
    values = torch.tensor(pairs)[sessions].T.to(state.device)
    if values.isnan().any():
        values = torch.where(values.isnan(), torch.stack(rough.estimate(state)), values)
    return Confidence(values[0].clone(), values[1].clone())


def for_answers(state: State) -> Confidence:
    """As `of`, with a warning if it cannot be trusted."""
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
            (few, "are rough, since there are too few images to know them"),
        )
        if names
    ]
    remedy = "To correct them, run `ckpd fit-confidence MODEL FOLDER` on images that the model was not trained on"
    return f"{'; '.join(reasons)}. {remedy}" if reasons else None


def fit_to(scores: Tensor, labels: Tensor, accept: float, source: str, others: list[Fit]) -> Fit:
    """From at least two images that nothing was fitted to. Where they are few, `others` steady the result."""
    scores, count = scores.double(), len(labels)
    best, chosen = scores.max(1)
    borrowed = min(_BORROWED, sum(fit.images for fit in others))
    weights = torch.tensor([float(min(fit.images, 100)) for fit in others])
    usual = (
        weights @ torch.tensor([[fit.spread, fit.temperature] for fit in others]).log() / weights.sum()
        if others
        else None
    )

    temperature = _temperature(scores, chosen == labels)
    variance = float(best.var())
    if usual is not None:
        temperature = math.exp((count * math.log(temperature) + borrowed * usual[1]) / (count + borrowed))
        variance = ((count - 1) * variance + borrowed * math.exp(2 * usual[0])) / (count - 1 + borrowed)
    spread = max(math.sqrt(variance), 1e-6)
    bound = float(best.mean()) - NormalDist().inv_cdf(accept) * spread * math.sqrt(1 + 1 / count)
    # A new image falls below the k-th lowest of n with probability k / (n + 1), whatever the distribution.
    rank = (1 - accept) * (count + 1)
    if rank >= 1 - 1e-9:
        counted = float(best.quantile(min(1.0, max(0.0, rank - 1) / (count - 1))))
        bound += (counted - bound) * rank**2 / (rank**2 + 4)
    return Fit(temperature, bound, float(best.mean()), spread, count, source, accept)


def _temperature(scores: Tensor, right: Tensor) -> float:
    """The one at which the mean probability of the best class is the accuracy."""
    gaps = scores - scores.amax(1, keepdim=True)
    scale = float(-gaps.mean().clamp(max=-1e-12))
    # Half a made-up mistake keeps a few right answers from meaning certainty.
    accuracy, low, high = (float(right.sum()) + 0.5) / (len(right) + 1), math.log(0.3 / scale), math.log(1e3 / scale)
    for _ in range(16):
        middle = (low + high) / 2
        sure = (math.exp(middle) * gaps).exp().sum(1).reciprocal().mean() > accuracy
        low, high = (low, middle) if sure else (middle, high)
    return math.exp((low + high) / 2)
