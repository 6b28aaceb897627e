"""What a command may do with a folder that holds earlier work. Every command that writes a model decides here."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ckpd_fast import runtime
from ckpd_fast.state import lineage
from ckpd_fast.storage import model_folder
from ckpd_fast.storage.manifest import read_checkpoint_header, read_manifest


@contextmanager
def adding_session(folder: Path, *, resume: bool, overwrite: bool) -> Iterator[None]:
    """Claim a folder for an incremental session, whose checkpoint will take the place of any that is there."""

    def check() -> None:
        stopped = read_checkpoint_header(folder)
        if stopped and (stopped.get("base") if resume else not overwrite):
            raise FileExistsError(
                f"{folder} holds a stopped `ckpd {'train' if stopped.get('base') else 'learn'}`, whose checkpoint "
                "would be lost; repeat that command with --resume, or pass --overwrite alone to give it up"
            )

    with model_folder.claimed(folder):
        runtime.on_leader(check)
        yield


@contextmanager
def editing_model(folder: Path) -> Iterator[None]:
    """Claim a folder for a change that does not train. Says what the change means for a stopped session."""

    def report() -> None:
        stopped, after = read_checkpoint_header(folder), read_manifest(folder)
        if stopped and after != before and stopped.get("parent") != lineage(after["sessions"])[-1]:
            warnings.warn(
                f"{folder} holds a stopped session that began before this change, so it cannot be resumed now; "
                "repeat its command with --overwrite",
                stacklevel=1,
            )

    runtime.on_leader(lambda: read_manifest(folder))  # before the lock, which would create a mistyped folder
    with model_folder.claimed(folder):
        before = runtime.on_leader(lambda: read_manifest(folder))
        yield
        runtime.on_leader(report)


def continues(folder: Path, *, resume: bool, overwrite: bool, results: Path | None = None) -> bool:
    """Whether to go on from what the model folder holds, or else start afresh. Work is never replaced unasked.

    `results` is the file of a run that has scored a session. With both flags, what can be resumed is.
    """

    def earlier_work() -> str | None:
        if results:
            return f"{results.parent} already holds a run"
        if model_folder.holds_checkpoint(folder) and not model_folder.holds_model(folder):
            return f"{folder} holds a training that was stopped"
        return f"{folder} already holds a model" if model_folder.holds_model(folder) else None

    work = runtime.on_leader(earlier_work)
    if work and not (resume or overwrite):
        raise FileExistsError(
            f"{work}; pass --resume, --overwrite or another --out. `ckpd learn` adds classes to a model"
        )
    return bool(work) and resume
