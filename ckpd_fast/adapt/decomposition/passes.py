"""Calibration in passes over the same batches, each for as many layers as a memory budget holds."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

from torch import Tensor, nn

from ckpd_fast.adapt.calibration.calibrate import calibrate
from ckpd_fast.adapt.calibration.needs import NEEDS
from ckpd_fast.adapt.calibration.statistics import Statistics
from ckpd_fast.adapt.layers.find import find_layers
from ckpd_fast.seeds import restoring


class Passes:
    def __init__(
        self, model: nn.Module, batches: Iterable[Any], options: Mapping[str, Any], method: str, budget: float
    ) -> None:
        """`options` are `calibrate`'s. The batches are kept, so that every pass sees the same ones."""
        if isinstance(batches, Tensor | Mapping | str) or not isinstance(batches, Iterable):
            raise TypeError(f"stats: expected Statistics or a list of batches, got a {type(batches).__name__}")
        with restoring():  # a DataLoader draws a seed
            self._calibrate = partial(calibrate, model, list(batches), **{**options, "method": method})
        self._layers, self._budget = find_layers(model, convolutions=True), budget
        self._crosses = not NEEDS.find("method", method).covariances
        self._whole = len(list(self._groups(list(self._layers)))) <= 1
        self.first = self._calibrate(matrices=self._whole)
        """Names the candidates. It has their matrices too, if all of them fit."""

    def over(self, names: Sequence[str]) -> Iterator[tuple[list[str], Statistics]]:
        for group in self._groups(names):
            yield group, self.first if self._whole else self._calibrate(layers=group, convolutions=True)

    def _groups(self, names: Sequence[str]) -> Iterator[list[str]]:
        """Layers that share an input are each counted in full, since only running the model shows which do."""
        group, held = list[str](), 0
        for name in names:
            d_out, d_in = self._layers[name].shape
            size = 4 * d_in * (d_out if self._crosses and d_in > 2 * d_out else d_in)
            if group and held + size > self._budget:
                yield group
                group, held = [], 0
            group, held = [*group, name], held + size
        yield from [group] * bool(group)
