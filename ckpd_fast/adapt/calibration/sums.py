"""Running sums over the inputs of linear layers. Nothing here waits for the device."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor

from ckpd_fast.adapt.calibration.few_rows import are_few, joined
from ckpd_fast.adapt.calibration.model_call import Batch
from ckpd_fast.adapt.calibration.moments import Moments, measure, to_sums
from ckpd_fast.adapt.calibration.rounded import accumulate_rounded
from ckpd_fast.adapt.layers.find import Layer
from ckpd_fast.ops.covariance import accumulate_covariance, accumulate_cross
from ckpd_fast.runtime import gather

Key = tuple[str, tuple[str, ...]]
"""A field of `Statistics` or `MOMENTS`, and the layers that the sum counts towards."""
MOMENTS = "moments"
"""The sums that `mean`, `variance` and `rows` come from. They alone are float64."""


@dataclass
class _Pending:
    """The sums of the latest input, held back until all layers that read it (q, k and v) are known."""

    x: Tensor
    version: int
    terms: dict[str, Tensor]
    readers: list[str]


def version_of(x: Tensor) -> int:
    return 0 if x.is_inference() else x._version


class Sums:
    def __init__(
        self, per_image_max: bool, magnitudes: bool, covariances: bool, few_rows: bool, matrices: bool
    ) -> None:
        self.totals: dict[Key, Tensor] = {}
        """In the order in which the model first reached their layers."""
        self.batch: Batch
        self._per_image_max = per_image_max
        self._magnitudes = magnitudes
        self._covariances = covariances
        self._few_rows = few_rows
        self._matrices = matrices
        self._pending: _Pending | None = None
        self._measured: list[tuple[list[str], Moments]] = []

    def takes_cross(self, weight: Tensor) -> bool:
        """Whether YᵀX, (d_out, d_in), will do, and is less work than one triangle of XᵀX."""
        return self._matrices and not self._covariances and weight.shape[1] > 2 * weight.shape[0]

    def add_input(self, name: str, x: Tensor, dtype: torch.dtype, sequence_first: bool) -> None:
        """Add XᵀX, with X (..., d_in) rounded to the `dtype` that the layer computes in."""
        pending = self._pending
        same = pending and pending.x is x and pending.version == version_of(x) and name not in pending.readers
        if pending and same and self.batch.padding.treats_alike(name, pending.readers[0]):
            pending.readers.append(name)
            return
        self._settle()
        readers = [name]
        rows, scale = self._rows(readers, x, dtype, sequence_first)
        width, terms = x.shape[-1], self._extras(rows, scale)
        if self._matrices and self._few_rows and are_few(rows.numel() // width, width):
            scaled = rows.to(torch.float32, copy=True) if scale is None else rows * scale[:, None, None]
            terms["covariance"] = scaled.reshape(-1, width)
        elif self._matrices:
            terms["covariance"] = x.new_zeros(width, width, dtype=torch.float32)
            accumulate_covariance(terms["covariance"], rows, scale=scale)
        self._pending = _Pending(x, version_of(x), terms, readers)

    def add_product(self, name: str, x: Tensor, y: Tensor, sequence_first: bool, rounded: bool = False) -> None:
        """Add YᵀX and Σ X², where Y = X Wᵀ is the layer's output without its bias, `rounded` if it was in int8."""
        self._settle()
        rows, scale = self._rows([name], x, y.dtype, sequence_first)
        outputs = y.reshape(len(rows), -1) if rows.ndim == 2 else self.batch.by_image(y, sequence_first)
        cross, squares = ("cross", (name,)), ("mean_square", (name,))
        if cross not in self.totals:
            self.totals[cross] = x.new_zeros(y.shape[-1], x.shape[-1], dtype=torch.float32)
            self.totals[squares] = x.new_zeros((), dtype=torch.float32)
        accumulate = accumulate_rounded if rounded else accumulate_cross
        accumulate(self.totals[cross], self.totals[squares], outputs.to(rows.dtype), rows, scale=scale)
        self._add([name], self._extras(rows, scale))

    def flush(self) -> None:
        """Bring `totals` up to date, at the end of a batch."""
        self._settle()
        totals, terms = [], []
        for index, term in to_sums([moments for _, moments in self._measured]):
            if (total := self.totals.setdefault((MOMENTS, tuple(self._measured[index][0])), term)) is not term:
                totals.append(total)
                terms.append(term)
        # One launch adds them all, unless a layer ran twice and two terms would race for its total.
        if totals and len(set(map(id, totals))) == len(totals):
            torch._foreach_add_(totals, terms)
        else:
            for total, term in zip(totals, terms, strict=True):
                total += term
        self._measured.clear()

    def _settle(self) -> None:
        if self._pending:
            self._add(self._pending.readers, self._pending.terms)
            self._pending = None

    def _add(self, readers: list[str], terms: dict[str, Tensor]) -> None:
        for field, term in terms.items():
            total = self.totals.setdefault(key := (field, tuple(readers)), term)
            if total is not term:
                self.totals[key] = joined(total, term) if field == "covariance" else total.add_(term)

    def _rows(
        self, readers: list[str], x: Tensor, dtype: torch.dtype, sequence_first: bool
    ) -> tuple[Tensor, Tensor | None]:
        """The rows to sum, with padding zeroed, and each image's scale. Their moments are noted for `readers`."""
        x, padding, scale = x.to(torch.float32 if dtype == torch.float64 else dtype), None, None
        if self._per_image_max or self.batch.padding:
            x = self.batch.by_image(x, sequence_first)
            padding = self.batch.padding.of(readers[0], x)
        else:
            x = x.reshape(-1, x.shape[-1])
        if self._per_image_max:
            peak = (x if padding is None else x.masked_fill(padding, -torch.inf)).amax(dim=(1, 2)).float().abs()
            scale = torch.where(peak == 0, 1.0, peak.reciprocal())
        x = x if padding is None else x.masked_fill(padding, 0)
        self._measured.append((readers, measure(x, padding)))
        return x, scale

    def _extras(self, rows: Tensor, scale: Tensor | None) -> dict[str, Tensor]:
        if not self._magnitudes:
            return {}
        sums = torch.linalg.vector_norm(rows, 1, dim=-2, dtype=torch.float32).reshape(-1, rows.shape[-1])
        return {"magnitude": (sums if scale is None else sums * scale[:, None]).sum(0)}


def reduce_sums(totals: dict[Key, Tensor], images: int, layers: Mapping[str, Layer]) -> tuple[dict[Key, Tensor], int]:
    """Every rank's sums and image counts added up. A rank may lack some sums, or all of them."""
    reports = gather((images, {key: tuple(total.shape) for key, total in totals.items()}))
    shapes = {key: shape for _, report in reports for key, shape in report.items()}
    reduced = {}
    for key, shape in shapes.items():
        device, dtype = layers[key[1][0]].parameter.device, torch.float64 if key[0] == MOMENTS else torch.float32
        reduced[key] = totals[key] if key in totals else torch.zeros(shape, dtype=dtype, device=device)
    for work in [dist.all_reduce(total, async_op=True) for total in reduced.values()]:
        work.wait()
    return reduced, sum(count for count, _ in reports)
