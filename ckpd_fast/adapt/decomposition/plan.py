"""Which layers get adapters, and the factors they start from."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from ckpd_fast import files

_START = ("start b", "start a", "start fingerprint")


@dataclass(frozen=True, repr=False, eq=False)
class Plan:
    """The result of `decompose`, and the input of `inject`. Everything is keyed by layer name.

    Example:
        >>> import torch
        >>> import ckpd_fast as ckpd
        >>> model, x = torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.Linear(16, 4)), torch.randn(32, 8)
        >>> plan = ckpd.decompose(model, ckpd.calibrate(model, [x]), rank=2, select=["0"])
        >>> plan
        Plan(ranks={'0': 2}, 2 candidates, 0 skipped)
    """

    scores: dict[str, float]
    """Each candidate's ASR, or its energy share with `select="energy"`. Lower is better."""
    selected: list[str]
    """The layers that get adapters, best first."""
    factors: dict[str, tuple[Tensor, Tensor]]
    """B (d_out, r) and A (r, d_in) of each selected layer: float32, or float64 for a float64 weight."""
    skipped: dict[str, str] = field(default_factory=dict)
    """Why each remaining layer or weight matrix was no candidate."""
    spectra: dict[str, Tensor] = field(default_factory=dict)
    """Each candidate's singular values of W Ĉ: float64 on the CPU, descending."""
    fingerprints: dict[str, Tensor] = field(default_factory=dict)
    """A sketch of each selected layer's weight, by which `inject` knows a plan from another model."""
    start: dict[str, tuple[Tensor, Tensor, Tensor]] = field(default_factory=dict)
    """From `merge` only: B, A and the fingerprint before training, by which `inject` trains a copy of the original."""
    guards: dict[str, Tensor] = field(default_factory=dict)
    """G (d_in, k) in bfloat16, for each layer whose A moves only by its optimizer's steps times I − G Gᵀ."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update({"guards": {}} | state)  # earlier releases pickled none

    def __repr__(self) -> str:
        ranks = {name: self.factors[name][0].shape[1] for name in self.selected}
        return f"Plan(ranks={ranks}, {len(self.scores)} candidates, {len(self.skipped)} skipped)"

    def save(self, path: files.PathLike) -> None:
        """Write one safetensors file, atomically.

        Example:
            >>> import tempfile
            >>> import ckpd_fast as ckpd
            >>> with tempfile.TemporaryDirectory() as folder:
            ...     ckpd.Plan(scores={"0": 1.5}, selected=[], factors={}).save(f"{folder}/plan.safetensors")
        """
        # Scores can be infinite, which JSON cannot hold.
        tensors = {"scores": torch.tensor(list(self.scores.values()), dtype=torch.float64)}
        tensors |= files.prefixed("b", {name: b for name, (b, _) in self.factors.items()})
        tensors |= files.prefixed("a", {name: a for name, (_, a) in self.factors.items()})
        tensors |= files.prefixed("spectra", self.spectra) | files.prefixed("fingerprints", self.fingerprints)
        tensors |= files.prefixed("guards", self.guards)
        for name, parts in self.start.items():
            # Copies: a factor that did not train may share its memory with its start.
            tensors |= {f"{key}/{name}": part.clone() for key, part in zip(_START, parts, strict=True)}
        header = {"candidates": list(self.scores), "selected": self.selected, "skipped": self.skipped}
        files.write(path, "plan", header, tensors)

    @classmethod
    def load(cls, path: files.PathLike) -> "Plan":
        """Read a file from `save` onto the CPU. `inject` moves each factor to its layer's device.

        Example:
            >>> import tempfile
            >>> import ckpd_fast as ckpd
            >>> with tempfile.TemporaryDirectory() as folder:
            ...     ckpd.Plan(scores={"0": 1.5}, selected=[], factors={}).save(f"{folder}/plan.safetensors")
            ...     ckpd.Plan.load(f"{folder}/plan.safetensors").scores
            {'0': 1.5}
        """

        def build(header: Any, tensors: dict[str, Tensor]) -> "Plan":
            spectra = files.under("spectra", tensors)
            return cls(
                scores=dict(zip(header["candidates"], tensors["scores"].tolist(), strict=True)),
                selected=header["selected"],
                factors={name: (tensors[f"b/{name}"], tensors[f"a/{name}"]) for name in header["selected"]},
                skipped=header["skipped"],
                spectra={name: spectra[name] for name in header["candidates"] if name in spectra},
                fingerprints=files.under("fingerprints", tensors),
                guards=files.under("guards", tensors),
                start={
                    name: (b, tensors[f"{_START[1]}/{name}"], tensors[f"{_START[2]}/{name}"])
                    for name, b in files.under(_START[0], tensors).items()
                },
            )

        return files.read(path, "plan", build)
