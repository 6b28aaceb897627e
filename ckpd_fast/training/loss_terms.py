"""The table of terms that a config can add to the head's loss."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from ckpd_fast.models.classifier import Classifier
from ckpd_fast.models.heads import Targets
from ckpd_fast.registry import Registry


@dataclass(frozen=True)
class Rows:
    """The part of a batch that one device takes at once."""

    summaries: Tensor
    """What the head reads, (rows, *head.summary_shape)."""
    targets: Targets
    model: Classifier
    """The model in training: `backbone`, `head` and `memory`."""


Term = Callable[[Rows], Tensor]
LOSS_TERMS: Registry[Term] = Registry("loss term", {})


def register_loss(name: str, term: Term, *, replace: bool = False) -> None:
    """Let `session.losses.NAME = weight`, or the same under `base`, add weight × the batch's mean of `term(rows)`.

    `term` returns one value a row, or one for all rows. A term that compares rows sees only those of its own piece.
    """
    LOSS_TERMS.add(name, term, replace)
