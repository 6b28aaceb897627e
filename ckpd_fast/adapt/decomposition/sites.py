"""The candidates' sites, each made when it is read."""

from collections.abc import Iterator, Mapping, Sequence

import torch
from torch import Tensor

from ckpd_fast.adapt.calibration.statistics import Statistics
from ckpd_fast.adapt.decomposition.passes import Passes
from ckpd_fast.adapt.decomposition.site import Site
from ckpd_fast.adapt.layers.find import Layer


class Sites:
    """Reading a packed layer's weight unpacks it. A 4-bit model would not fit if all of them were held at once."""

    def __init__(
        self,
        layers: Mapping[str, Layer],
        source: Statistics | Passes,
        damping: float,
        seed: int,
        new: Statistics | None,
    ) -> None:
        self._layers, self._source, self._damping, self._new = layers, source, damping, new
        self._stats = self._first = source.first if isinstance(source, Passes) else source
        self._generator = torch.Generator().manual_seed(seed)
        self.outlines = {name: _outline(layer.weight) for name, layer in layers.items()}
        """Tensors with each weight's shape, dtype and device, and no values."""

    def in_turn(self, names: Sequence[str]) -> Iterator[list[str]]:
        """Groups of names. The sites of a group have their matrices until the next is asked for."""
        turns = self._source.over(names) if isinstance(self._source, Passes) else [(list(names), self._source)]
        for group, self._stats in turns:
            yield group
            self._stats = self._first

    def __getitem__(self, name: str) -> Site:
        return Site(name, self._layers[name].weight, self._stats, self._damping, self._generator, self._new)


def _outline(weight: Tensor) -> Tensor:
    return weight.new_empty(()).expand(weight.shape)
