"""Heads turn the backbone's tokens into one cosine for each class."""

from collections.abc import Callable

from ckpd_fast.config.schema import Config
from ckpd_fast.models.heads.etf import EtfHead
from ckpd_fast.models.heads.head import ClassStatistics, Head, Targets
from ckpd_fast.models.heads.prototype import PrototypeHead
from ckpd_fast.models.heads.rivals import Fecam, Ranpac, SimpleCil
from ckpd_fast.registry import Registry

__all__ = ["HEADS", "ClassStatistics", "EtfHead", "Head", "PrototypeHead", "Targets", "register_head"]

HEADS: Registry[Callable[[Config, int, int], Head]] = Registry(
    "head",
    {
        "etf": lambda config, grid, width: EtfHead(config.etf, grid, width),
        "prototype": lambda config, grid, width: PrototypeHead(config.prototype, width),
        "simplecil": lambda config, grid, width: SimpleCil(config, width),
        "fecam": lambda config, grid, width: Fecam(config, width),
        "ranpac": lambda config, grid, width: Ranpac(config, width),
    },
)


def register_head(name: str, build: Callable[[int, int], Head], *, replace: bool = False) -> None:
    """Let `head = name` mean `build(grid, width)`, a `Head` for tokens (batch, 1 + grid², width).

    Example:
        ```python
        extend.register_head("nearest", NearestMean)  # the example of `Head`
        learner = ckpd.Learner("baseline", {"head": "nearest"})
        ```
    """
    HEADS.add(name, lambda config, grid, width: build(grid, width), replace)
