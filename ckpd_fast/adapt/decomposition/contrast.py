"""Adapters on the input directions that new images use and old ones do not."""

from functools import partial

import torch
from torch import Tensor

from ckpd_fast.adapt.calibration.few_rows import as_held, is_rows
from ckpd_fast.adapt.decomposition.site import Site
from ckpd_fast.adapt.decomposition.whitening import Whitening, whitening
from ckpd_fast.ops.gemm import linear
from ckpd_fast.ops.svd import largest_by_products, largest_eigenpairs, times_thin
from ckpd_fast.runtime import upload

# An Adam step of 1 / GAIN on one entry of B moves its output by the layer's usual size. That puts B's learning rate
# near that of the other methods, on any backbone.
GAIN = 32.0


def contrast(site: Site, rank: int) -> tuple[Tensor, Tensor]:
    """B = 0, and for A the `rank` directions a with the largest aᵀ C_new a / aᵀ Ĉ a.

    They are the leading generalised eigenvectors of (C_new, Ĉ). With Sᵀ Ĉ S = I, they are S times the eigenvectors of
    Sᵀ C_new S. Each is scaled so that, on new images, its output is `GAIN` times the size of the layer's.
    """
    assert site.new
    with torch.autocast(site.weight.device.type, enabled=False):
        whiten = whitening(site)
        weight = site.weight.to(whiten.lower)
        new = upload(as_held(site.new.covariance)[site.name], weight.device).to(weight)
        few = largest_by_products(partial(_whitened_product, whiten, new), weight, rank)
        ratios, vectors = few or _dense_eigenpairs(whiten, new, rank)
        a = whiten.times(vectors).T
        product = linear(weight, new)
        usual = (product * (product if is_rows(new) else weight)).sum(1).mean()
    # aᵀ C_new a is its ratio. A direction that new images hardly use must not be blown up to their size.
    return weight.new_zeros(len(weight), rank), a * (GAIN * (usual / ratios[:, None].clamp(min=1)).sqrt())


def _whitened_product(whiten: Whitening, new: Tensor, x: Tensor) -> Tensor:
    """Sᵀ C_new S x."""
    product = times_thin(new, whiten.times(x))
    return whiten.transposed_times(times_thin(new.T, product) if is_rows(new) else product)


def _dense_eigenpairs(whiten: Whitening, new: Tensor, rank: int) -> tuple[Tensor, Tensor]:
    half = whiten.transposed_times(new.T)
    return largest_eigenpairs(half @ half.T if is_rows(new) else whiten.transposed_times(half.T), rank)
