"""Decisions between routes or tiles that give the same result, made from a table of timings.

Code that has such a decision calls `choose`. `ckpd tune` finds the decisions by watching a workload, forces each
candidate in turn, and stores the winners. Nothing is timed at any other moment, so the same table gives the same bits.
"""

import math
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

import torch

from ckpd_fast import files
from ckpd_fast.ops import machine

SHIPPED = Path(__file__).parent / "tuned"
REVISION = 1
"""Raised when a decision's sizes, or a candidate's name, come to mean something else."""
# An entry speaks for calls whose every size is within this factor of its own.
_REACH = 4
_MOST_BYTES = 4 << 20


@dataclass(frozen=True)
class Question:
    decision: str
    dtype: str
    sizes: tuple[int, ...]
    """On a CPU, the last is the number of threads."""
    candidates: tuple[str, ...]
    default: str


@dataclass(frozen=True)
class Entry:
    decision: str
    dtype: str
    sizes: tuple[int, ...]
    winner: str
    seconds: dict[str, float]
    """Of the whole workload, with each candidate that passed its check."""


# Not by thread: autograd runs a GPU's backward pass on its own. Any candidate is right for any other thread too.
_forced: dict[str, str] = {}
_watchers: list[dict[str, Question]] = []


def choose(
    decision: str,
    candidates: Iterable[str],
    default: str,
    device: torch.device,
    dtype: torch.dtype,
    sizes: tuple[int, ...],
) -> str:
    """The winner of the table's nearest entry, if it is among the `candidates` that can take this call."""
    if torch.compiler.is_compiling():
        return default
    if device.type == "cpu":
        sizes = (*sizes, torch.get_num_threads())
    if _watchers:
        candidates = tuple(candidates)
        for asked in _watchers:
            asked.setdefault(decision, Question(decision, _name(dtype), sizes, candidates, default))
    winner = _forced.get(decision) or _nearest(decision, device, dtype, sizes)
    return winner if winner is not None and winner != default and winner in candidates else default


def _name(dtype: torch.dtype) -> str:
    """Both half precisions run at one speed."""
    return "half" if dtype.itemsize == 2 else str(dtype).removeprefix("torch.")


@lru_cache(4096)
def _nearest(decision: str, device: torch.device, dtype: torch.dtype, sizes: tuple[int, ...]) -> str | None:
    near = []
    for entry in entries(device):
        if (entry.decision, entry.dtype, len(entry.sizes)) == (decision, _name(dtype), len(sizes)):
            gaps = [abs(math.log2(max(size, 1) / own)) for size, own in zip(sizes, entry.sizes, strict=True)]
            if max(gaps) <= math.log2(_REACH):
                near.append((math.hypot(*gaps), entry.winner))
    return min(near)[1] if near else None


@contextmanager
def watching() -> Iterator[dict[str, Question]]:
    """The first question of each decision that is asked inside the block, in the order of asking."""
    _watchers.append(asked := dict[str, Question]())
    try:
        yield asked
    finally:
        _watchers[:] = [other for other in _watchers if other is not asked]


@contextmanager
def forcing(winners: dict[str, str]) -> Iterator[None]:
    """Give these answers, by decision, whatever the table says."""
    before = dict(_forced)
    _forced.update(winners)
    try:
        yield
    finally:
        _forced.clear()
        _forced.update(before)


def own_table(device: torch.device) -> Path:
    """Where `ckpd tune` stores its winners. They come before those that the package ships."""
    return machine.cache_folder() / "tuned" / f"{machine.slug(machine.kind_of(device))}.json"


def tables(device: torch.device) -> dict[Path, list[Entry]]:
    """The usable tables for this kind of device, the shipped one first."""
    found = {}
    for path in filter(Path.exists, (SHIPPED / own_table(device).name, own_table(device))):
        try:
            found[path] = _read(path, machine.kind_of(device))
        except (ValueError, OSError) as error:
            warnings.warn(f"a tuned table is ignored: {error}; `ckpd tune` makes a new one", stacklevel=1)
    return found


@cache
def entries(device: torch.device) -> list[Entry]:
    return _latest(entry for table in tables(device).values() for entry in table)


def _latest(every: Iterable[Entry]) -> list[Entry]:
    return list({(entry.decision, entry.dtype, entry.sizes): entry for entry in every}.values())


def _read(path: Path, kind: str) -> list[Entry]:
    if path.stat().st_size > _MOST_BYTES:
        raise ValueError(f"{path} is larger than {_MOST_BYTES >> 20} MB")
    content = files.read_json(path, ("device", "revision", "entries"))
    if content["device"] != kind:
        raise ValueError(f"{path} was timed on {content['device']!r}, and this is {kind!r}")
    if content["revision"] != REVISION:
        raise ValueError(f"{path} was timed with other kernels than this release's")
    with files.damage_named(path):
        return [_entry(**stored) for stored in content["entries"]]


def _entry(decision: Any, dtype: Any, sizes: Any, winner: Any, seconds: Any) -> Entry:
    named = all(isinstance(text, str) for text in (decision, dtype, winner))
    if not (named and sizes and all(type(size) is int and 0 < size < 2**63 for size in sizes) and winner in seconds):
        raise TypeError(f"the entry of {decision!r} is not one that `ckpd tune` writes")
    return Entry(decision, dtype, tuple(sizes), winner, seconds)


def store(device: torch.device, new: Sequence[Entry], versions: dict[str, Any]) -> None:
    """Add to this device's own table, and use it from now on."""
    with warnings.catch_warnings(action="ignore"):  # a table that cannot be read is replaced
        kept = tables(device).get(own_table(device), [])
    header = {"kind": "tuning", "device": machine.kind_of(device), "revision": REVISION, "versions": versions}
    files.write_json(own_table(device), header | {"entries": list(map(asdict, _latest([*kept, *new])))})
    reread()


def reread() -> None:
    entries.cache_clear()
    _nearest.cache_clear()
