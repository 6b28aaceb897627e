"""The state of a session's training, saved now and then so that a killed run loses little."""

from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor
from torch.optim import Optimizer

from ckpd_fast import files, runtime
from ckpd_fast.config.names import EARLIER_PRESETS

_KIND = "checkpoint"


@dataclass(frozen=True)
class Checkpoint:
    """Holds only what training changes. The rest of a session's set-up is recomputed, and comes out the same."""

    path: Path
    identity: str
    """Of the session: the model before it, its settings and its images."""
    resume: bool
    layout: str = ""
    """Of the parameters' names, which a library's next version may order differently."""
    extras: tuple[Tensor, ...] = ()
    """Other tensors that the steps change in place."""
    base: bool = False
    """Whether the session is a base session, which does not build on the model beside the file."""

    def check(self) -> None:
        """Refuse, before any work, a file that is not ours to replace or that belongs to another session."""
        runtime.on_leader(self._check)

    def _check(self) -> None:
        if self.path.exists() and self.path.stat().st_size and files.kind_of(self.path) != _KIND:
            raise FileExistsError(f"{self.path} is not a checkpoint of ours, or is damaged; move it away")
        if header := self._read()[0]:
            if header["identity"] != self.identity:
                raise ValueError(
                    f"{self.path} is from other images or settings; use those, or start again without resume"
                    + (f". {EARLIER_PRESETS}" if self.base else "")
                )
            if header.get("layout", self.layout) != self.layout:
                raise ValueError(
                    f"{self.path} is from another version of the backbone's library; use that, or start again"
                )

    def save(self, optimizer: Optimizer, step: int) -> None:
        tensors: dict[str, Tensor] = {f"parameter/{index}": value for index, value in enumerate(_parameters(optimizer))}
        tensors |= {f"extra/{index}": value for index, value in enumerate(self.extras)}
        for index, state in optimizer.state_dict()["state"].items():
            tensors |= files.prefixed(f"optimizer/{index}", state)
        header = {"identity": self.identity, "layout": self.layout, "step": step, "base": self.base}
        files.write(self.path, _KIND, header, tensors)

    def restore(self, optimizer: Optimizer) -> int:
        """The number of steps already taken; 0 if there is nothing to resume."""
        header, tensors = runtime.on_leader(self._read)
        if not header:
            return 0
        state = {}
        with torch.no_grad():
            for index, parameter in enumerate(_parameters(optimizer)):
                parameter.copy_(tensors[f"parameter/{index}"])
                state[index] = files.under(f"optimizer/{index}", tensors)
        for index, extra in enumerate(self.extras):
            extra.copy_(tensors[f"extra/{index}"])
        optimizer.load_state_dict(optimizer.state_dict() | {"state": state})
        return header["step"]

    def _read(self) -> tuple[dict, dict[str, Tensor]]:
        if not (self.resume and self.path.is_file() and self.path.stat().st_size):
            return {}, {}
        return files.read(self.path, _KIND, lambda header, tensors: (header, tensors))


def _parameters(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]
