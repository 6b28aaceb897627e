"""What a command may do with a folder that holds earlier work. `run`, `sweep` and `train` all decide here."""

from pathlib import Path

from ckpd_fast import runtime
from ckpd_fast.storage import model_folder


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
