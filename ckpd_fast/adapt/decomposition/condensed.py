"""A smaller matrix with the singular values of W Ĉ."""

import torch
from torch import Tensor

from ckpd_fast.adapt.decomposition.site import Site, scoring_dtype
from ckpd_fast.ops.gemm import linear
from ckpd_fast.ops.svd import product, shortened


def condensed(site: Site, scoring: bool = False) -> tuple[Tensor, Tensor | None]:
    """R Ĉ and R, both (d_in, d_in), for a tall W = Q R. Otherwise W Ĉ and None. `scoring` is as for `weighted`."""
    dtype = scoring_dtype(site.weight) if scoring else torch.float64
    if (upper := shortened(site.weight, dtype)) is None:
        return site.weighted(scoring), None
    damped = site.covariance(dtype)
    return product(upper, damped, upper_left=True) if dtype == torch.float64 else linear(damped, upper), upper
