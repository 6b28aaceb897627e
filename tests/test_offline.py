import json
import os
import subprocess
import sys
import time
import zipfile

import pytest

from bench import offline

HANGS = """
import signal, time
def test_fails(): assert "the reason" == ""
def test_hangs():
    signal.signal(signal.SIGINT, {})
    open("hanging", "w").close()
    time.sleep(600)
"""


@pytest.mark.parametrize("handler", ["signal.default_int_handler", "signal.SIG_IGN"])
def test_a_stage_that_runs_out_of_time_keeps_its_failures_and_names_the_test_that_hung(tmp_path, monkeypatch, handler):
    (tmp_path / "test_a.py").write_text(HANGS.format(handler))
    wait = subprocess.Popen.wait

    def until_it_hangs(stage, timeout=None):
        while not (tmp_path / "hanging").exists() and stage.poll() is None:
            time.sleep(0.05)
        return wait(stage, timeout)

    environment = os.environ | {"PYTHONPATH": str(offline.ROOT), "PYTHONUNBUFFERED": "1"}
    monkeypatch.setattr(subprocess.Popen, "wait", until_it_hangs)
    monkeypatch.setattr(offline, "ROOT", tmp_path)
    monkeypatch.setattr(offline, "GRACE_SECONDS", 1 if "IGN" in handler else 60)
    with (tmp_path / "log").open("w") as log:
        assert offline.run_stage(["-m", "pytest", "-p", "bench.offline", "-v"], 0, environment, log) == "out of time"
    log = (tmp_path / "log").read_text()
    assert "the reason" in log and "::test_hangs" in log and ("1 failed" in log) != ("IGN" in handler)


def test_stages_use_carried_wheels_skip_what_is_missing_and_keep_to_their_deadlines(tmp_path, monkeypatch):
    (tmp_path / "wheels").mkdir()
    for package in ("carried", "pytest"):  # one that is installed must not be shadowed
        with zipfile.ZipFile(tmp_path / f"wheels/{package}-1-py3-none-any.whl", "w") as wheel:
            wheel.writestr(f"{package}/__init__.py", "")
    (tmp_path / "test_a.py").write_text("import carried\ndef test_a(): pass\ndef test_b(): import absent_too")
    (tmp_path / "test_b.py").write_text("import absent")
    (tmp_path / "test_c.py").write_text("import ckpd_fast.absent")
    tests = ["-m", "pytest", "-p", "bench.offline", "-rs"]
    stages = [
        ("good", 200, [*tests, "test_a.py", "test_b.py"]),
        ("ours is missing", 200, [*tests, "test_c.py"]),
        ("slow", 0, ["-c", "import time; time.sleep(600)"]),
        ("after", 200, ["-c", "pass"]),
    ]
    monkeypatch.setenv("PYTHONPATH", str(offline.ROOT))
    monkeypatch.setattr(offline, "ROOT", tmp_path)
    monkeypatch.setattr(
        offline, "stages", lambda *_: [(*stage[:2], lambda _, given=stage[2]: given) for stage in stages]
    )
    monkeypatch.setattr(sys, "argv", ["offline", "--results", str(tmp_path / "out")])
    with pytest.raises(SystemExit) as stopped:
        offline.main()
    outcomes = json.loads((tmp_path / "out/stages.json").read_bytes())
    assert stopped.value.code and list(outcomes.values()) == ["passed", "FAILED", "out of time", "passed"]
    log = (tmp_path / "out/log.txt").read_text()
    assert "1 passed, 2 skipped" in log and "needs absent\n" in log and "needs absent_too\n" in log


def test_the_suite_ends_before_its_deadline_and_that_is_inside_ten_minutes(tmp_path):
    *_, (_, deadline, arguments) = offline.stages(True, tmp_path)
    assert deadline + offline.GRACE_SECONDS < 600 and 60 * float(arguments(300)[-1].partition("=")[2]) < 300
