"""What calibration leaves behind."""

import dataclasses
from collections.abc import MutableMapping
from typing import Any

import torch
from torch import Tensor

from ckpd_fast import files
from ckpd_fast.adapt.calibration.few_rows import as_held, as_matrix

_TENSOR_FIELDS = ("covariance", "cross", "mean_square", "magnitude", "fingerprints")
_MOMENTS = ("rows", "mean", "variance")
UNREACHED = "calibration never multiplied by its weight"
# Stored statistics may give that reason in these words.
_ALSO_UNREACHED = "the replay never multiplied by its weight"


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Statistics:
    """Input statistics of a model's linear layers, from `calibrate`. Tensors are float32 and keyed by layer name.

    With X the layer's input rows, C = XᵀX / images. A layer has either `covariance` or `cross`.

    Example:
        >>> import torch
        >>> import ckpd_fast as ckpd
        >>> model = torch.nn.Linear(16, 16)
        >>> first, second = (ckpd.calibrate(model, [torch.randn(8, 16)]) for _ in range(2))
        >>> (first + second).images
        16
    """

    layers: list[str]
    """The candidates for an adapter, in the model's order."""
    images: int
    scaling: str
    covariance: MutableMapping[str, Tensor]
    """C, (d_in, d_in). Layers that read the same input share one tensor.

    With `method="contrast"`, a wide layer that saw few rows holds those, and its C is formed each time it is read.
    """
    cross: dict[str, Tensor]
    """W C, (d_out, d_in), for layers with d_in > 2 d_out. It holds only for the W it was taken with."""
    mean_square: dict[str, Tensor]
    """mean(diag C), 0-dim, for the layers in `cross`."""
    magnitude: dict[str, Tensor]
    """Σ |X| / images, (d_in,). Only with `method="asvd"`."""
    fingerprints: dict[str, Tensor]
    """A sketch of W, (d_out,), for the layers in `cross`."""
    named: list[str]
    """The layers that were asked for by their full name, which `decompose` may not skip."""
    skipped: dict[str, str]
    """Why each remaining layer is no candidate."""
    mean: dict[str, Tensor] = dataclasses.field(default_factory=dict)
    """The mean of X over its rows, (d_in,), whatever `scaling` is. Empty for a file that was saved without it."""
    variance: dict[str, Tensor] = dataclasses.field(default_factory=dict)
    """The mean of (X − mean)² over the same rows, (d_in,)."""
    rows: dict[str, Tensor] = dataclasses.field(default_factory=dict)
    """How many rows those were, without padding: int64, 0-dim."""

    def __repr__(self) -> str:
        return f"Statistics({len(self.layers)} layers, {self.images} images, {self.nbytes / 1e6:.1f} MB)"

    def __add__(self, other: "Statistics") -> "Statistics":
        """As from one calibration of both sets of batches."""
        if not isinstance(other, Statistics):
            return NotImplemented
        self._check_alike(other)
        other._check_alike(self)
        images, shared = self.images + other.images, dict[tuple[int, ...], Tensor]()

        def mean(field: str, name: str) -> Tensor:
            terms = [(as_held(getattr(part, field)).get(name), part.images / images) for part in (self, other)]
            if (key := tuple(id(tensor) for tensor, _ in terms)) not in shared:
                first, *rest = (_whole(field, tensor) * share for tensor, share in terms if tensor is not None)
                shared[key] = first.add_(rest[0].to(first.device)) if rest else first
            return shared[key]

        fields = {
            field: {name: mean(field, name) for name in dict.fromkeys([*getattr(self, field), *getattr(other, field)])}
            for field in _TENSOR_FIELDS[:-1]
        }
        layers = list(dict.fromkeys(self.layers + other.layers))
        return Statistics(
            layers=layers,
            images=images,
            scaling=self.scaling,
            fingerprints=other.fingerprints | self.fingerprints,
            named=list(dict.fromkeys(self.named + other.named)),
            skipped={name: why for name, why in (other.skipped | self.skipped).items() if name not in layers},
            **fields,
            **_pooled(self, other),
        )

    def __radd__(self, other: int) -> "Statistics":
        """For `sum`, which starts from 0."""
        return self if isinstance(other, int) and other == 0 else NotImplemented

    def _check_alike(self, other: "Statistics") -> None:
        if self.scaling != other.scaling:
            raise ValueError(f"stats: one was taken with scaling={self.scaling!r}, the other with {other.scaling!r}")
        for name in (name for name in self.layers if other.skipped.get(name) not in (UNREACHED, _ALSO_UNREACHED)):
            if name not in other.layers:
                raise ValueError(f"stats: only one of them has the layer {name!r}; calibrate both on the same layers")
            ours, theirs = (
                {f: getattr(s, f)[name].shape for f in _TENSOR_FIELDS if name in getattr(s, f)} for s in (self, other)
            )
            if ours != theirs:
                raise ValueError(f"stats: they were taken for other methods or sizes in layer {name!r}")
            sketch = self.fingerprints.get(name)
            if sketch is not None and (sketch - other.fingerprints[name].to(sketch)).norm() > 1e-4 * sketch.norm():
                raise ValueError(f"stats: they were taken with different weights in layer {name!r}")

    @property
    def nbytes(self) -> int:
        """Memory held, with shared tensors counted once."""
        held = (tensor for field in _TENSOR_FIELDS + _MOMENTS for tensor in as_held(getattr(self, field)).values())
        return sum({id(tensor): tensor.nbytes for tensor in held}.values())

    def save(self, path: files.PathLike) -> None:
        """Write one safetensors file, atomically."""
        tensors: dict[str, Tensor] = {}
        keys: dict[int, str] = {}
        index: dict[str, dict[str, str]] = {field: {} for field in _TENSOR_FIELDS + _MOMENTS}
        for field, entries in index.items():
            for name, tensor in as_held(getattr(self, field)).items():
                entries[name] = keys.setdefault(id(tensor), f"{field}/{name}")
                # The moments of several layers are views of one tensor, which a file cannot hold.
                tensors[entries[name]] = tensor.clone() if field in _MOMENTS else _whole(field, tensor)
        header = {field: getattr(self, field) for field in ("layers", "images", "scaling", "named", "skipped")}
        files.write(path, "statistics", header | index, tensors)

    @classmethod
    def load(cls, path: files.PathLike) -> "Statistics":
        """Read a file from `save` onto the CPU. `decompose` moves each tensor to its layer's device."""

        def build(header: Any, tensors: dict[str, Tensor]) -> "Statistics":
            for field in (*_TENSOR_FIELDS, *(field for field in _MOMENTS if field in header)):
                header[field] = {name: tensors[key] for name, key in header[field].items()}
            return cls(**header)

        return files.read(path, "statistics", build)


def _whole(field: str, held: Tensor) -> Tensor:
    return as_matrix(held) if field == "covariance" else held


def _pooled(first: Statistics, second: Statistics) -> dict[str, dict[str, Tensor]]:
    """The moments of both sets of rows together; none unless both have theirs."""
    if not (first.rows and second.rows):
        return {}
    pooled = {field: getattr(first, field) | getattr(second, field) for field in _MOMENTS}
    pooled_as: dict[tuple[int, int], str] = {}
    for name in first.rows.keys() & second.rows.keys():
        if (twin := pooled_as.setdefault((id(first.mean[name]), id(second.mean[name])), name)) != name:
            for tensors in pooled.values():
                tensors[name] = tensors[twin]
            continue
        device = first.mean[name].device
        rows, means, variances = (
            torch.stack([getattr(part, field)[name].to(device, torch.float64) for part in (first, second)])
            for field in _MOMENTS
        )
        shares = rows / rows.sum().clamp_min(1)
        mean = shares @ means
        pooled["rows"][name], pooled["mean"][name] = rows.sum().long(), mean.float()
        pooled["variance"][name] = (shares @ (variances + (means - mean).square())).float()
    return pooled
