"""The GPU tests and `ckpd bench --suite` from a bare checkout, with no network, inside ten minutes.

    python -m bench.offline [--results DIR]

It needs torch and Triton. Packages that are missing come from `wheels/` (see `make wheels`), and a test that still
lacks one is skipped by name. Without a GPU this is a dry run of the quick suite on the CPU.

It is also the pytest plugin of those tests.
"""

import argparse
import importlib.metadata
import importlib.util
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
import zipfile
from contextlib import suppress
from pathlib import Path

ROOT = Path(__file__).parents[1]
GRACE_SECONDS = 8


def stages(gpu, results):
    """(name, deadline in seconds from the start, Python's arguments for the seconds that are left until then)."""
    pytest = ["-m", "pytest", "-p", "bench.offline", "-v", "-rsf", "--tb=short", "--continue-on-collection-errors"]
    # Most of the tests' time goes to compiling kernels, which processes can do side by side.
    workers = [f"-n{min(os.cpu_count() or 1, 12)}"] if gpu and importlib.util.find_spec("xdist") else []
    suite = ["-m", "ckpd_fast", "bench", "--suite", "--out", str(results / "suite.json"), *["--quick"] * (not gpu)]
    return [
        ("GPU tests", 220, lambda _: [*pytest, *workers, "-m", "gpu and not weights and not install", "tests"]),
        ("suite", 585, lambda left: [*suite, f"--minutes={max(left - 20, 6) / 60:.2f}"]),
    ]


def unpack_missing(wheels, site):
    """A wheel is a zip file, so this needs no pip."""
    for wheel in sorted(wheels.glob("*.whl")):
        if not any(importlib.metadata.distributions(name=wheel.name.partition("-")[0])):
            with zipfile.ZipFile(wheel) as archive:
                archive.extractall(site)


def run_stage(arguments, seconds, environment, log):
    options = {"cwd": ROOT, "env": environment, "stdout": log, "stderr": log, "start_new_session": True}
    with subprocess.Popen([sys.executable, *arguments], **options) as stage:
        try:
            return "passed" if stage.wait(max(seconds, 0)) in (0, 5) else "FAILED"  # 5: pytest found nothing to run
        except subprocess.TimeoutExpired:
            # An interrupted pytest still prints its summary.
            stage.send_signal(signal.SIGINT)
            with suppress(subprocess.TimeoutExpired):
                stage.wait(GRACE_SECONDS)
            return "out of time"
        finally:
            with suppress(ProcessLookupError):
                os.killpg(stage.pid, signal.SIGKILL)


def main():
    start = time.monotonic()
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--results", type=Path, metavar="DIR", default=os.environ.get("RESULTS"))
    given = parser.parse_args().results
    import torch

    gpu = torch.cuda.is_available()
    results = (given or ROOT / "runs/offline").resolve()
    results.mkdir(parents=True, exist_ok=True)
    if (results / "suite.json").exists():
        sys.exit(f"{results} holds an earlier run; name another folder with RESULTS=DIR")
    outcomes = {}
    with tempfile.TemporaryDirectory() as site, (results / "log.txt").open("w", encoding="utf-8") as log:
        unpack_missing(ROOT / "wheels", site)
        paths = os.pathsep.join(filter(None, (str(ROOT), os.environ.get("PYTHONPATH"), site)))
        environment = os.environ | {"PYTHONPATH": paths, "HF_HUB_OFFLINE": "1", "PYTHONUNBUFFERED": "1"}
        for name, deadline, arguments in stages(gpu, results):
            print(f"\n# {name}", file=log, flush=True)
            left = start + deadline - time.monotonic()
            outcomes[name] = run_stage(arguments(left), left, environment, log)
            print(f"{time.monotonic() - start:4.0f} s  {name}: {outcomes[name]}", flush=True)
            (results / "stages.json").write_text(json.dumps(outcomes, indent=1) + "\n")
    print(f"The log is {results / 'log.txt'}")
    sys.exit(any(outcome != "passed" for outcome in outcomes.values()))


def _skip_if_missing(report, error):
    cause = error.__cause__ or error
    if isinstance(cause, ModuleNotFoundError) and cause.name.partition(".")[0] not in ("ckpd_fast", "tests", "bench"):
        report.outcome, report.longrepr = "skipped", (report.nodeid, 0, f"needs {cause.name}")


def pytest_configure(config):
    import pytest

    class Missing:
        @pytest.hookimpl(wrapper=True)
        def pytest_runtest_makereport(self, call):
            report = yield
            if call.excinfo:
                _skip_if_missing(report, call.excinfo.value)
            return report

        @pytest.hookimpl(wrapper=True)
        def pytest_make_collect_report(self):
            report = yield
            if report.failed:
                _skip_if_missing(report, report.call.excinfo.value)
            return report

    class FailuresAtOnce:
        """pytest keeps tracebacks for its summary, which a stage that has to be killed never prints."""

        def pytest_runtest_logreport(self, report):
            if report.failed and (terminal := config.pluginmanager.get_plugin("terminalreporter")):
                terminal.write(f"\n{report.nodeid}\n{report.longreprtext}\n", flush=True)

    config.pluginmanager.register(Missing())
    config.pluginmanager.register(FailuresAtOnce())


if __name__ == "__main__":
    main()
