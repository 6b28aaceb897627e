"""Options and fixtures of the benchmark suites; `bench/harness.py` shows how a suite uses them."""

from pathlib import Path

import pytest
import torch

from bench.harness import lines
from bench.store import Store
from ckpd_fast.measure.suite.race import Bench, Skipped
from ckpd_fast.measure.suite.run import prepare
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
def _fresh():
    prepare()
    with gemm.default_library():
        yield


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    try:
        return (yield)
    except Skipped as reason:
        pytest.skip(str(reason))


@pytest.fixture(scope="session")
def _store(pytestconfig, device, quick):
    folder = pytestconfig.getoption("store")
    return folder and Store(folder, device, quick)


@pytest.fixture
def bench(request, device, quick, _store):
    def keep(kind, record):
        request.config.stash.setdefault(_LINES, []).extend(lines(kind, record))
        if _store:
            _store.add(request.path.stem.removeprefix("test_"), kind, record)

    return Bench(device, quick, 1.0 if quick or device.type == "cuda" else 8.0, keep)


@pytest.fixture
def compare(bench):
    return bench.compare


@pytest.fixture
def figure(bench):
    return bench.figure


@pytest.fixture
def run_cases(bench):
    def run(stage):
        for case in stage.cases(bench):
            prepare()
            case()

    return run
