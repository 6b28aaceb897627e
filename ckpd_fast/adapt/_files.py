"""One safetensors file with a JSON header: the stored form of statistics and plans."""

import json
import os
import uuid
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeVar

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

T = TypeVar("T")
PathLike = str | os.PathLike[str]

FORMAT_VERSION = 1


def write(path: PathLike, kind: str, header: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> None:
    """Replace `path` atomically, so that a failed write leaves the earlier file."""
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    metadata = {"kind": kind, "format_version": str(FORMAT_VERSION), "header": json.dumps(header)}
    draft = path.with_name(f".{path.name}.{uuid.uuid4().hex}")
    try:
        save_file({key: tensor.detach().cpu().contiguous() for key, tensor in tensors.items()}, draft, metadata)
        with draft.open("rb+") as file:
            os.fsync(file.fileno())
        draft.replace(path)
    except SafetensorError as error:
        raise OSError(f"cannot write {path}: {error}") from error
    finally:
        draft.unlink(missing_ok=True)


def read(path: PathLike, kind: str, build: Callable[[Any, dict[str, Tensor]], T]) -> T:
    """Check the file's kind and version, then return `build(header, tensors)` with the tensors on the CPU."""
    if not Path(path).is_file():
        raise FileNotFoundError(f"path: no {kind} file at {path}")
    try:
        with safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
            if metadata.get("kind") != kind:
                raise ValueError(f"path: {path} is not a {kind} file")
            if (version := metadata.get("format_version")) != str(FORMAT_VERSION):
                raise ValueError(f"path: {path} has format version {version}; this release reads {FORMAT_VERSION}")
            tensors = {key: file.get_tensor(key).to(torch.device("cpu"), copy=True) for key in file.keys()}  # noqa: SIM118
        return build(json.loads(metadata["header"]), tensors)
    except (SafetensorError, json.JSONDecodeError, KeyError, TypeError) as error:
        raise ValueError(f"path: {path} is damaged or truncated: {error}") from error


def prefixed(prefix: str, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {f"{prefix}/{name}": tensor for name, tensor in tensors.items()}


def under(prefix: str, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The inverse of `prefixed`."""
    return {key.removeprefix(f"{prefix}/"): tensor for key, tensor in tensors.items() if key.startswith(f"{prefix}/")}
