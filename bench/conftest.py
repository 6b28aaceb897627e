"""Options and fixtures of the benchmark suites; `bench/harness.py` shows how a suite uses them."""

from pathlib import Path

import pytest
import torch

from bench.harness import race
from bench.store import Store
from bench.targets import TARGETS
from ckpd_fast.measure.timing import milliseconds
from ckpd_fast.ops import gemm

_LINES = pytest.StashKey[list[str]]()


def pytest_addoption(parser):
    group = parser.getgroup("ckpd", "ckpd_fast benchmarks")
    group.addoption("--quick", action="store_true", help="smaller workloads and fewer rounds")
    group.addoption("--device", help="cpu or cuda (default: cuda if there is one)")
    group.addoption("--store", type=Path, metavar="DIR", help="write the results there, as JSON")


def pytest_terminal_summary(terminalreporter, config):
    if lines := config.stash.get(_LINES, []):
        terminalreporter.section("ours against the peers")
        terminalreporter.line("\n".join(lines))


@pytest.fixture(scope="session")
def device(pytestconfig):
    return torch.device(pytestconfig.getoption("device") or ("cuda" if torch.cuda.is_available() else "cpu"))


@pytest.fixture(scope="session")
def quick(pytestconfig):
    return pytestconfig.getoption("quick")


@pytest.fixture(autouse=True)
def _fresh(monkeypatch):
    # Both sides get PyTorch's default matmul library, also on the processors where we would take another.
    monkeypatch.setattr(gemm, "onednn_is_faster", lambda: False)
    torch.manual_seed(0)
    # Past its limit of recompilations, torch.compile would run a peer eagerly.
    torch.compiler.reset()


@pytest.fixture(scope="session")
def _store(pytestconfig, device, quick):
    folder = pytestconfig.getoption("store")
    return folder and Store(folder, device, quick)


@pytest.fixture
def _keep(request, _store):
    def keep(kind, record, lines):
        request.config.stash.setdefault(_LINES, []).extend(lines)
        if _store:
            _store.add(request.path.stem.removeprefix("test_"), kind, record)

    return keep


@pytest.fixture
def compare(benchmark, device, quick, _keep):
    def run(case, **arguments):
        record = race(benchmark, device, 1.0 if quick or device.type == "cuda" else 8.0, case, **arguments)
        ours = record["ours"]["seconds"]
        lines = [f"{case}: {milliseconds(record['ours'])} ms"]
        for name, peer in (record["also"] | record["peers"]).items():
            lines.append(f"    {name}: {milliseconds(peer)} ms, {peer['seconds'] / ours:.2f}× ours")
            if "loop_seconds" in peer and "loop_seconds" in record["ours"]:
                lines[-1] += f"; back to back, {peer['loop_seconds'] / record['ours']['loop_seconds']:.2f}×"
        lines += [f"    {name}: not measured ({reason})" for name, reason in record["absent"].items()]
        _keep("cases", record, lines)
        return record

    return run


@pytest.fixture
def figure(_keep):
    def keep(name, value, unit, target=None):
        if target is not None and target not in TARGETS:
            raise ValueError(f"target: {target!r} is not one of {', '.join(TARGETS)}")
        _keep(
            "figures", {"name": name, "value": value, "unit": unit, "target": target}, [f"{name}: {value:.4g} {unit}"]
        )

    return keep
