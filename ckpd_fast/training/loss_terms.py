"""The table of terms that a config can add to the head's loss."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from ckpd_fast.models.classifier import Classifier
from ckpd_fast.models.heads import Targets
from ckpd_fast.registry import Registry


@dataclass(frozen=True)
class Rows:
    """The part of a batch that one device takes at once. A loss term receives it.

    Example:
        ```python
        def closeness(rows: extend.Rows):
            means = rows.model.memory.means[rows.targets.labels[:, 0]]
            return (rows.summaries - means).flatten(1).square().sum(1)
        ```
    """

    summaries: Tensor
    """The features that the head reads, (rows, *head.summary_shape)."""
    targets: Targets
    model: Classifier
    """The model in training: `backbone`, `head` and `memory`."""


Term = Callable[[Rows], Tensor]
LOSS_TERMS: Registry[Term] = Registry("loss term", {})


def register_loss(name: str, term: Term, *, replace: bool = False) -> None:
    """Let `session.losses.NAME = weight`, or the same under `base`, add weight × the batch's mean of `term(rows)`.

    `term` returns one value a row, or one for all rows. A term that compares rows sees only those of its own piece.

    Example:
        ```python
        extend.register_loss("length", lambda rows: rows.summaries.flatten(1).norm(dim=1), replace=True)
        ```
    """
    LOSS_TERMS.add(name, term, replace)
