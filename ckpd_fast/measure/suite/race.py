"""Check a result, then time it side by side with its peers. `measure/timing.py` has the method."""

import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from ckpd_fast.measure import ceiling, timing
from ckpd_fast.measure.suite.targets import TARGETS
from ckpd_fast.measure.timing import Contender
from ckpd_fast.ops.backends import recording
from ckpd_fast.runtime import has_fast_bf16

Record = dict[str, Any]
Case = Callable[[], object]

_LEAST_ROUNDS = 3


class Skipped(Exception):
    """A case does not apply to this machine."""


def _check_target(target: str | None) -> None:
    if target is not None and target not in TARGETS:
        raise ValueError(f"target: {target!r} is not one of {', '.join(TARGETS)}")


@dataclass(frozen=True)
class Peer:
    run: Callable[[], Any]
    target: str | None = None
    """The comparison that it belongs to. Where several peers name one, the fastest counts."""
    warm_up: Callable[[], Any] | None = None
    """For a call of minutes: less of the same work."""

    def __post_init__(self) -> None:
        _check_target(self.target)


@dataclass(frozen=True)
class Bench:
    device: torch.device
    quick: bool
    """Smaller workloads on a CPU, and no compiled peers."""
    budget: float
    """Seconds for which a race goes on after its first three rounds."""
    keep: Callable[[str, Record], None]
    """Takes "cases" or "figures", and a record."""

    @property
    def on_gpu(self) -> bool:
        return self.device.type == "cuda"

    @property
    def dtypes(self) -> list[torch.dtype]:
        """Where bf16 is emulated, a ratio would only show who avoids the emulation."""
        return [torch.float32, *[torch.bfloat16] * has_fast_bf16(self.device)]

    def compiled(self, peer: Callable[[], Peer]) -> Peer | str:
        return "left out of the quick form" if self.quick else peer()

    def compare(
        self,
        case: str,
        *,
        ours: Callable[[], Any] | Peer,
        error: Callable[[Any], Any],
        tolerance: float,
        peers: Mapping[str, Peer | str],
        also: Mapping[str, Peer] | None = None,
        flops: float | None = None,
        dtype: torch.dtype = torch.float32,
        bytes_moved: float | None = None,
    ) -> Record:
        """Race `ours` against `peers`, unless the `error` of its result is above `tolerance`.

        A string in place of a peer says why it is absent, and a peer that raises is recorded as absent. `also` names
        other calls of ours to set against the same peers. `flops`, counted in `dtype`, and `bytes_moved` give the share
        of the machine's ceiling.
        """
        if dtype not in self.dtypes:
            raise Skipped("this device emulates bf16")
        ours, also = ours if isinstance(ours, Peer) else Peer(ours), also or {}
        we, errors = [Contender(call.run, self.device, call.warm_up) for call in (ours, *also.values())], []
        for contender in we:
            with recording() as choices:
                result = contender.start()
            errors.append(float(error(result)))
            del result
            if not errors[-1] <= tolerance:
                raise AssertionError(f"{case}: error {errors[-1]:.3g} is above {tolerance:.3g}, so nothing was timed")

        present = {name: peer for name, peer in peers.items() if isinstance(peer, Peer)}
        rivals, failed = _start(present, self.device)
        timing.race([*we, *rivals.values()], _LEAST_ROUNDS, self.budget)
        record: Record = {
            "case": case,
            "error": max(errors),
            "backends": {op: choice.backend for op, choice in choices.items()},
            "ours": we[0].record(),
            "also": {name: c.record() | {"target": also[name].target} for name, c in zip(also, we[1:], strict=True)},
            "peers": {name: rival.record() | {"target": present[name].target} for name, rival in rivals.items()},
            "absent": {name: why for name, why in peers.items() if isinstance(why, str)} | failed,
        }
        record["ceiling"] = _share(record["ours"]["seconds"], self.device, flops, dtype, bytes_moved)
        self.keep("cases", record)
        return record

    def figure(self, name: str, value: float, unit: str, target: str | None = None) -> None:
        """Any number that is not a race."""
        _check_target(target)
        self.keep("figures", {"name": name, "value": value, "unit": unit, "target": target})


def _start(peers: Mapping[str, Peer], device: torch.device) -> tuple[dict[str, Contender], dict[str, str]]:
    rivals, failed = {}, {}
    for name, peer in peers.items():
        rival = Contender(peer.run, device, peer.warm_up)
        try:
            rival.start()
        except Exception as failure:  # Out of memory, say: the other results are still worth having.
            failed[name] = f"{type(failure).__name__}: {failure}".splitlines()[0]
            warnings.warn(f"peer {name} failed: {failed[name]}", stacklevel=1)
        else:
            rivals[name] = rival
    return rivals, failed


def _share(
    seconds: float, device: torch.device, flops: float | None, dtype: torch.dtype, bytes_moved: float | None
) -> Record | None:
    """The share of whichever ceiling bounds the case."""
    bounds = []
    if flops is not None:
        bounds.append(("matmul", flops, ceiling.flops_per_second(device, dtype)))
    if bytes_moved is not None:
        bounds.append(("bandwidth", bytes_moved, ceiling.bytes_per_second(device)))
    shares: list[Record] = [
        {"kind": kind, "per_second": peak, "share": work / seconds / peak} for kind, work, peak in bounds
    ]
    return max(shares, key=lambda bound: bound["share"], default=None)


def named(dtype: torch.dtype) -> str:
    return "bf16" if dtype == torch.bfloat16 else "fp32"
