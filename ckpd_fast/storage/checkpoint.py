"""The state of a session's training, saved now and then so that a killed run loses little."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from ckpd_fast import files, runtime

KIND = "checkpoint"


@dataclass(frozen=True)
class Start:
    """What a session started from. A checkpoint's header holds it."""

    identity: str
    """The session's name."""
    config: dict[str, Any]
    given: list[str]
    """The settings that the user chose. The others came from a preset or from the model."""
    base: bool
    parent: str | None
    """The last session or edit of the model that this one builds on, or that a base session will replace."""
    digest: str
    lent: str | None
    """The digests of the session's images, and of those that it rehearses."""
    layout: str
    """Of the parameters' names, which a library's next version may order differently."""


_CHANGES = {
    "base": "it belongs to another kind of session",
    "parent": "the model has been edited or taught since that session began",
    "digest": "the images or their class names have changed",
    "lent": "the images to rehearse have changed",
    "layout": "the backbone's library has changed its version",
}


def refusal(path: Path, reason: str) -> ValueError:
    return ValueError(f"{path} cannot be resumed: {reason}. Go back to what it began with, or delete it to start again")


@dataclass(frozen=True)
class Checkpoint:
    """Holds only what training changes. The rest of a session's set-up is recomputed, and comes out the same."""

    path: Path
    start: Start
    resume: bool
    extras: tuple[Tensor, ...] = ()
    """Other tensors that the steps change in place."""

    def check(self) -> None:
        """Refuse, before any work, a file that is not ours to replace or that belongs to another session."""
        runtime.on_leader(self._check)

    def _check(self) -> None:
        if self.path.exists() and self.path.stat().st_size and files.kind_of(self.path) != KIND:
            raise FileExistsError(f"{self.path} is not a checkpoint of ours, or is damaged; move it away")
        if self.resume and (header := files.header_of(self.path, KIND)):
            for key, reason in _CHANGES.items():
                if header.get(key) != getattr(self.start, key):
                    raise refusal(self.path, reason)

    def save(self, optimizer: Optimizer, step: int) -> None:
        tensors: dict[str, Tensor] = {f"parameter/{index}": value for index, value in enumerate(_parameters(optimizer))}
        tensors |= {f"extra/{index}": value for index, value in enumerate(self.extras)}
        for index, state in optimizer.state_dict()["state"].items():
            tensors |= files.prefixed(f"optimizer/{index}", state)
        files.write(self.path, KIND, asdict(self.start) | {"step": step}, tensors)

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
        return files.read(self.path, KIND, lambda header, tensors: (header, tensors))


def _parameters(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]
