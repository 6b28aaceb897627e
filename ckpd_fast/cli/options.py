"""Options that several commands share."""

import os
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

Set = Annotated[
    list[str] | None, Option("--set", metavar="KEY=VALUE", help="Change a setting, such as adapt.rank=64. Repeatable.")
]
Device = Annotated[
    str | None, Option(metavar="NAME", help="Where to compute: auto (a GPU if there is one), cpu, cuda or cuda:N.")
]
Seed = Annotated[int | None, Option(metavar="N", help="Seeds the choice of images, their order and new weights.")]
Resume = Annotated[bool, Option("--resume", help="Continue from the last checkpoint, if there is one.")]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace what the output folder holds.")]
TensorBoard = Annotated[Path | None, Option(metavar="DIR", help="Log steps and sessions there for TensorBoard.")]
AsJson = Annotated[bool, Option("--json", help="Print JSON in place of tables.")]
Model = Annotated[Path, Argument(metavar="MODEL", help="A model folder.")]
Level = Annotated[
    int | None,
    Option(min=1, metavar="N", help="Where folders lie within folders, how deep the classes are: 1 for the top ones."),
]
TrustLabels = Annotated[
    bool, Option("--trust-labels", help="Go on even if the labels contradict what the model knows.")
]
Folder = Annotated[Path, Argument(metavar="FOLDER", help="A folder with one subfolder of images for each class.")]


def check_output(option: str, path: Path | None, *, folder: bool = False) -> None:
    """Refuse, before any work, a file or a `folder` that cannot be written."""
    if path is None:
        return
    if path.exists() and path.is_dir() != folder:
        raise ValueError(f"{option}: {path} is a {'file; name a folder' if folder else 'folder; name a file'}")
    place = path.absolute() if folder else path.absolute().parent
    nearest = next(parent for parent in (place, *place.parents) if parent.exists())
    if not (nearest.is_dir() and os.access(nearest, os.W_OK)):
        raise ValueError(f"{option}: cannot write {path}, since {nearest} is not a folder that you may write to")


def check_replaceable(option: str, path: Path | None, overwrite: bool = False) -> None:
    """Refuse, before any work, to replace a file that no command of ours wrote. A model's own files never go."""
    from ckpd_fast.files import is_ours

    if path is None or is_ours(path):
        return
    if path.resolve().name == "model.json" or path.resolve().suffix == ".safetensors":
        raise FileExistsError(f"{option}: {path} is part of a model; name another file")
    if not overwrite:
        raise FileExistsError(f"{option}: {path} was not written by this command; name another, or pass --overwrite")


def check_plot(option: str, path: Path | None) -> None:
    from matplotlib.backend_bases import FigureCanvasBase

    check_output(option, path)
    if path and path.suffix and path.suffix[1:].lower() not in FigureCanvasBase.get_supported_filetypes():
        raise ValueError(f"{option}: cannot draw a {path.suffix} file; use .png, .svg or .pdf")


def split_pair(option: str, text: str) -> tuple[str, str]:
    key, equals, value = text.partition("=")
    if not (equals and key.strip() and value.strip()):
        raise ValueError(f"{option}: expected KEY=VALUE, got {text!r}")
    return key.strip(), value.strip()


def settings(pairs: list[str] | None, device: str | None, flags: dict[str, Any] | None = None) -> dict[str, Any]:
    """The `--set` pairs, then the flags that were given, under dotted keys."""
    from ckpd_fast.config.loading import parse_value

    typed = {key: parse_value(value) for key, value in (split_pair("--set", pair) for pair in pairs or [])}
    named = {"runtime.device": device} | (flags or {})
    return typed | {key: value for key, value in named.items() if value is not None}
