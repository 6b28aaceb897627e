"""Add a method, a layer score, a head or a loss term from your own file. `docs/extending.md` has examples."""

from ckpd_fast.adapt import Site, register_method, register_score
from ckpd_fast.models.heads import ClassStatistics, Head, Targets, register_head
from ckpd_fast.training.loss_terms import Rows, register_loss

__all__ = [
    "ClassStatistics",
    "Head",
    "Rows",
    "Site",
    "Targets",
    "register_head",
    "register_loss",
    "register_method",
    "register_score",
]
