"""The two stored forms, safetensors with a JSON header and plain JSON: versioned, and replaced atomically."""

from __future__ import annotations

import json
import os
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from safetensors import SafetensorError, safe_open

from ckpd_fast import limits

if TYPE_CHECKING:
    from torch import Tensor

T = TypeVar("T")
PathLike = str | os.PathLike[str]

FORMAT_VERSION = 1
MARK = "Written by ckpd_fast"
"""Stands in the metadata of our plots."""
MISTAKES_HEADER = "\ufeffpath,label,predicted\n"
"""Without the byte-order mark, Excel garbles accents."""
# Our pages are known by their titles.
_MARKS = (MARK.encode(), b"<title>Confused classes</title>", b"<title>ckpd_fast: ")
_DRAFTS = ".ckpd-drafts"


@contextmanager
def drafting(path: Path) -> Iterator[Path]:
    """A folder beside `path` for drafts of it. All that libraries leave there is ours, and goes when the block ends.

    The drafts that killed writers have left beside `path` go first. Those of writers that still run are locked.
    """
    from filelock import FileLock

    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        # `work` is made under the lock, so an unlocked one has no writer.
        for work in list(path.parent.glob(f".*{_DRAFTS}/work")):
            with suppress(OSError, NotImplementedError):
                with FileLock(work.with_name("lock"), timeout=0):
                    shutil.rmtree(work, ignore_errors=True)
                shutil.rmtree(work.parent)
        scratch = tempfile.TemporaryDirectory(_DRAFTS, ".", path.parent, ignore_cleanup_errors=True)
        with scratch, ExitStack() as held:
            with suppress(OSError, NotImplementedError):  # some file systems have no locks
                held.enter_context(FileLock(Path(scratch.name, "lock")))
            (work := Path(scratch.name, "work")).mkdir()
            held.callback(shutil.rmtree, work, ignore_errors=True)
            yield work
    except (SafetensorError, OSError) as error:
        raise OSError(f"cannot write {path}: {error}") from error


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A draft to write, which takes the place of `path` once it is whole and on the disk."""
    with drafting(path) as scratch:
        # safetensors makes files that only their owner can read; this one has the user's usual permissions.
        (draft := scratch / path.name).touch()
        mode = draft.stat().st_mode
        yield draft
        draft.chmod(mode)
        with draft.open("rb+") as file:
            os.fsync(file.fileno())
        draft.replace(path)


def is_ours(path: Path) -> bool:
    """Whether a page, a plot or a list of mistakes may be replaced: nothing is there, or only what a command wrote."""
    if not path.is_file():
        return not path.exists()
    with path.open("rb") as file:
        start = file.read(1 << 12)
        file.seek(max(0, path.stat().st_size - (1 << 16)))
        ends = start + file.read()
    # A spreadsheet saves the list with other line endings, and perhaps with the user's notes.
    return not ends or start.startswith(MISTAKES_HEADER.encode()) or any(mark in ends for mark in _MARKS)


def remove_drafts(folder: Path) -> None:
    """What killed writers have left. The caller must be the folder's only writer."""
    for scratch in folder.glob(f".*{_DRAFTS}"):
        shutil.rmtree(scratch, ignore_errors=True)


def check_name(path: PathLike) -> None:
    """Such a name makes no class name, and safetensors would write to such a path but not read from it."""
    if any("\ud800" <= character <= "\udfff" for character in os.fspath(path)):
        raise ValueError(f"the name {os.fsencode(path)!r} is not UTF-8; rename it")


def kind_of(path: Path) -> str | None:
    """The kind of a safetensors file of ours; None for any other file."""
    return _metadata(path).get("kind")


def header_of(path: Path, kind: str) -> dict[str, Any] | None:
    """The header of a safetensors file of ours, without its tensors; None for a file of any other kind."""
    metadata = _metadata(path)
    with damage_named(path):
        return json.loads(metadata["header"]) if metadata.get("kind") == kind else None


def _metadata(path: Path) -> dict[str, str]:
    try:
        with safe_open(path, "np") as file:
            return file.metadata() or {}
    except (SafetensorError, OSError):
        return {}


@contextmanager
def damage_named(path: PathLike) -> Iterator[None]:
    try:
        yield
    except RecursionError:
        raise limits.too_deep(path) from None
    except (SafetensorError, json.JSONDecodeError, UnicodeDecodeError, KeyError, TypeError) as error:
        raise ValueError(f"{path} is damaged or truncated ({type(error).__name__}: {error})") from error


def _check_version(path: PathLike, version: object, newest: int = FORMAT_VERSION) -> None:
    if str(version) not in map(str, range(1, newest + 1)):
        raise ValueError(f"{path} has format version {version}; this release of ckpd_fast reads up to {newest}")


def write(path: PathLike, kind: str, header: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> None:
    from safetensors.torch import save_file  # `ckpd info` reads JSON through this module, without torch

    check_name(path)
    metadata = {"kind": kind, "format_version": str(FORMAT_VERSION), "header": json.dumps(header)}
    with replacing(Path(path)) as draft:
        save_file({key: tensor.detach().cpu().contiguous() for key, tensor in tensors.items()}, draft, metadata)


def read(path: PathLike, kind: str, build: Callable[[Any, dict[str, Tensor]], T]) -> T:
    """Check the file's kind and version, then return `build(header, tensors)` with the tensors on the CPU."""
    check_name(path)
    if not Path(path).is_file():
        raise FileNotFoundError(f"no {kind} file at {path}")
    with damage_named(path), safe_open(path, "pt") as file:
        metadata = file.metadata() or {}
        if metadata.get("kind") != kind:
            raise ValueError(f"{path} is not a {kind} file")
        _check_version(path, metadata.get("format_version"))
        tensors = {key: file.get_tensor(key).to("cpu", copy=True) for key in file.keys()}  # noqa: SIM118
        return build(json.loads(metadata["header"]), tensors)


def write_text(path: Path, text: str) -> None:
    with replacing(path) as draft:
        # A file name that is not UTF-8 becomes an escape, which JSON reads back.
        draft.write_text(text, encoding="utf-8", errors="backslashreplace")


def write_json(path: Path, content: Mapping[str, Any]) -> None:
    write_text(path, json.dumps({"format_version": FORMAT_VERSION, **content}, indent=1, ensure_ascii=False) + "\n")


def read_json(path: Path, required: Iterable[str], newest: int = FORMAT_VERSION) -> dict[str, Any]:
    limits.check(path, path.stat().st_size, limits.TEXT_BYTES, "bytes")
    with damage_named(path):
        limits.check_nesting(path, content := json.loads(path.read_bytes()))
        _check_version(path, content["format_version"], newest)
        return content | {key: content[key] for key in required}


def prefixed(prefix: str, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {f"{prefix}/{name}": tensor for name, tensor in tensors.items()}


def under(prefix: str, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The inverse of `prefixed`."""
    return {key.removeprefix(f"{prefix}/"): tensor for key, tensor in tensors.items() if key.startswith(f"{prefix}/")}
