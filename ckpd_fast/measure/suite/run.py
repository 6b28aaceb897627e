"""Runs the suite's stages, each in a process of its own, so that one which crashes or hangs loses no other."""

import os
import signal
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Iterator, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from importlib import import_module
from pathlib import Path
from typing import Any

import torch

from ckpd_fast import files
from ckpd_fast.heap import keep_freed_memory
from ckpd_fast.measure.environment import describe, machine_name
from ckpd_fast.measure.suite.race import Bench, Record, Skipped
from ckpd_fast.measure.suite.targets import TARGETS
from ckpd_fast.ops import gemm, tuning

STAGES = {"checks": 2, "covariance": 1, "scan": 2, "adapter": 3, "decomposition": 3, "training": 3, "mamba": 1}
"""From the most important down, each with its share of the time. What one leaves over goes to those after it."""
PASSED = "passed"
_BORROWED = 1.5  # A stage may take this many times its share, since most take less.
_LOG_LINES = 30


def header(device: torch.device, quick: bool) -> Record:
    return {
        "device": device.type,
        "machine": machine_name(device),
        "quick": quick,
        "date": datetime.now(UTC).date().isoformat(),
        "environment": describe(device),
        "tuned": bool(tuning.entries(device)),
    }


def run(names: Sequence[str], device: torch.device, quick: bool, seconds: float, out: Path) -> Iterator[Record]:
    """Each stage's record, once `out` holds it. The last one ends within `seconds`."""
    if unknown := [name for name in names if name not in STAGES]:
        raise ValueError(f"--stage: expected one of {', '.join(STAGES)}, got {unknown[0]!r}")
    end, left = time.monotonic() + seconds, [name for name in STAGES if name in (names or STAGES)]
    results: Record = {"kind": "suite", **header(device, quick), "titles": TARGETS, "stages": []}
    while left:
        share = min(1, _BORROWED * STAGES[left[0]] / sum(STAGES[name] for name in left))
        results["stages"].append(_run_apart(left.pop(0), device, quick, share * (end - time.monotonic())))
        files.write_json(out, results)
        yield results["stages"][-1]


def _empty(name: str) -> Record:
    return {"suite": name, "cases": [], "figures": [], "checks": [], "failures": [], "skipped": []}


def _run_apart(name: str, device: torch.device, quick: bool, seconds: float) -> Record:
    start = time.monotonic()
    environment = os.environ | {"HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": str(torch.get_num_threads())}
    with tempfile.TemporaryDirectory() as folder, (log := Path(folder, "log")).open("w") as output:
        path = Path(folder, "stage.json")
        # -P keeps the user's own files from standing in for modules.
        command = [sys.executable, "-P", "-m", __name__, name, str(device), str(int(quick)), str(path)]
        options: dict[str, Any] = {"env": environment, "stdout": output, "stderr": output, "start_new_session": True}
        with subprocess.Popen(command, **options) as process:
            try:
                status = process.wait(max(seconds, 0))
            except subprocess.TimeoutExpired:
                status = None
            finally:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)  # with the compilers that it has started
        stage = files.read_json(path, ()) if path.exists() else _empty(name)
        if status:
            last = log.read_text(errors="replace").splitlines()[-_LOG_LINES:]
            stage["failures"].append("\n".join([*last, f"the process ended with status {status}"]))
    stage.pop("format_version", None)
    outcome = "FAILED" if stage["failures"] else "out of time" if status is None else PASSED
    return stage | {"outcome": outcome, "seconds": round(time.monotonic() - start, 1)}


def prepare() -> None:
    """Before each case."""
    torch.manual_seed(0)
    # Past its limit of recompilations, torch.compile would run a peer eagerly.
    if "torch._dynamo" in sys.modules:
        torch.compiler.reset()


def run_stage(name: str, device: torch.device, quick: bool, path: Path) -> None:
    """`path` is rewritten after every record, so that a stage which is stopped keeps what it had."""
    stage = _empty(name)

    def keep(kind: str, record: object) -> None:
        stage[kind].append(record)
        files.write_json(path, stage)

    bench = Bench(device, quick, 0.0 if quick else 1.0, keep)
    for case in import_module(f"{__package__}.{name}").cases(bench):
        prepare()
        try:
            case()
        except Skipped as reason:
            keep("skipped", str(reason))
        except Exception:
            keep("failures", traceback.format_exc().strip())


if __name__ == "__main__":
    keep_freed_memory()
    # Both sides get PyTorch's default matmul library, also on the processors where we would take another.
    with gemm.default_library(), torch.cuda.device_of(torch.empty(0, device=sys.argv[2])):
        run_stage(sys.argv[1], torch.device(sys.argv[2]), sys.argv[3] == "1", Path(sys.argv[4]))
