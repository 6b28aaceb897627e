"""The state of a session's training, saved now and then so that a killed run loses little."""

from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from ckpd_fast import _files
from ckpd_fast.sessions import world
from ckpd_fast.sessions.step import Stepper

_KIND = "checkpoint"


@dataclass(frozen=True)
class Checkpoint:
    """Holds only what training changes. The rest of a session's set-up is recomputed, and comes out the same."""

    path: Path
    identity: str
    """Of the session: the model before it, its settings and its images."""
    resume: bool

    def save(self, stepper: Stepper, step: int) -> None:
        tensors: dict[str, Tensor] = {f"parameter/{index}": value for index, value in enumerate(stepper.parameters)}
        for index, state in stepper.optimizer.state_dict()["state"].items():
            tensors |= _files.prefixed(f"optimizer/{index}", state)
        _files.write(self.path, _KIND, {"identity": self.identity, "step": step}, tensors)

    def restore(self, stepper: Stepper) -> int:
        """The number of steps already taken; 0 if there is nothing to resume."""
        header, tensors = world.on_leader(self._read)
        if not header:
            return 0
        if header["identity"] != self.identity:
            raise ValueError(f"{self.path} is from other images or settings; use those, or start again without resume")
        state = {}
        with torch.no_grad():
            for index, parameter in enumerate(stepper.parameters):
                parameter.copy_(tensors[f"parameter/{index}"])
                state[index] = _files.under(f"optimizer/{index}", tensors)
        stepper.optimizer.load_state_dict(stepper.optimizer.state_dict() | {"state": state})
        return header["step"]

    def _read(self) -> tuple[dict, dict[str, Tensor]]:
        if not (self.resume and self.path.is_file()):
            return {}, {}
        return _files.read(self.path, _KIND, lambda header, tensors: (header, tensors))
