"""What calibration gathers for each method, beyond W C or C."""

from dataclasses import dataclass

from ckpd_fast.registry import Registry


@dataclass(frozen=True)
class Needs:
    magnitudes: bool = False
    """The mean of |X|."""
    covariances: bool = False
    """C for wide layers too, where W C would be less work."""
    few_rows: bool = False
    """A wide layer's rows in place of its C, while they are few."""


NEEDS = Registry(
    "method",
    dict.fromkeys(("ckpd", "kpd", "svd", "lora", "guarded"), Needs())
    | {"asvd": Needs(magnitudes=True), "contrast": Needs(covariances=True, few_rows=True)},
)
