"""Doctor, the GPU tests and the benchmarks from a bare checkout, with no network, inside ten minutes.

    python -m bench.offline [--results DIR]

It needs torch and Triton. Packages that are missing come from `wheels/` (see `make wheels`), and a test that still
lacks one is skipped by name. Stages run from the most important down, each until its deadline at the latest. Results
and the log are written as they come. Without a GPU this is a dry run, with the quick benchmarks on the CPU.

It is also the pytest plugin of those stages.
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
    """(name, deadline in seconds from the start, Python's arguments). What one leaves over goes to the next."""
    pytest = ["-m", "pytest", "-p", "bench.offline", "-v", "-rsf", "--tb=short", "--continue-on-collection-errors"]
    # Most of the tests' time goes to compiling kernels, which processes can do side by side.
    workers = [f"-n{min(os.cpu_count() or 1, 12)}"] if gpu and importlib.util.find_spec("xdist") else []
    tests = [*pytest, *workers, "-m", "gpu and not weights", "tests/gpu", "tests/ops", "tests/adapt", "tests/training"]

    def bench(suite, *options):
        return [*pytest, "--store", str(results), *([] if gpu else ["--quick"]), f"bench/test_{suite}.py", *options]

    return [
        ("doctor", 70, ["-c", "from bench.offline import doctor; doctor()"]),
        ("GPU tests", 200, tests),
        ("covariance", 240, bench("covariance")),
        ("scan", 290, bench("scan")),
        ("adapter", 350, bench("adapter", "-k", "not boundary")),
        ("decomposition", 460, bench("decomposition", "-k", "not larger and not ten_times")),
        ("a short whole job", 530, bench("job")),
        ("a session of the paper's recipe", 580, bench("session", "-k", "not ten_times")),
    ]


def doctor():
    """First compiles every CUDA kernel side by side, which the tests would otherwise do one at a time."""
    from concurrent.futures import ThreadPoolExecutor

    import torch

    from ckpd_fast.cli import main
    from ckpd_fast.ops.cuda import catalogue, compiler

    if torch.cuda.is_available():
        major, minor = torch.cuda.get_device_capability()
        with ThreadPoolExecutor() as pool:
            for kernel in catalogue.every_kernel():  # doctor reports one that fails
                pool.submit(compiler.machine_code, kernel.source(), 10 * major + minor)
    main(["doctor"])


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
    results = (given or ROOT / ("bench/results" if gpu else "runs/dry-run")).resolve()
    (results / "offline").mkdir(parents=True, exist_ok=True)
    outcomes = {}
    with tempfile.TemporaryDirectory() as site, (results / "offline/log.txt").open("w", encoding="utf-8") as log:
        unpack_missing(ROOT / "wheels", site)
        paths = os.pathsep.join(filter(None, (str(ROOT), os.environ.get("PYTHONPATH"), site)))
        environment = os.environ | {"PYTHONPATH": paths, "HF_HUB_OFFLINE": "1", "PYTHONUNBUFFERED": "1"}
        for name, deadline, arguments in stages(gpu, results):
            print(f"\n# {name}", file=log, flush=True)
            outcomes[name] = run_stage(arguments, start + deadline - time.monotonic(), environment, log)
            print(f"{time.monotonic() - start:4.0f} s  {name}: {outcomes[name]}", flush=True)
            (results / "offline/stages.json").write_text(json.dumps(outcomes, indent=1) + "\n")
    print(f"The log is {results / 'offline/log.txt'}")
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
