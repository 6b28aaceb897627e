import os
import shutil
import sys

import pytest
import torch

from ckpd_fast.ops import selfcheck, tuning

pytest_plugins = ["tests.tiny"]

if not torch.cuda.is_available():
    # Read when Triton is imported. "auto" still never picks Triton on a CPU.
    os.environ["TRITON_INTERPRET"] = "1"


# These compile code or start processes.
SLOW = (
    "adapt/test_ranks", "adapt/test_stacks", "cli/test_commands", "config/test_settings", "csrc/", "kernels/",
    "measure/test_suite", "patching/test_stacks", "storage/test_lost_work", "storage/test_stopped_work",
    "stored/test_stopped", "test_examples", "test_extending", "test_install", "test_offline", "test_simulated",
    "training/test_learner", "training/test_processes",
)  # fmt: skip


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if item.nodeid.removeprefix("tests/").startswith(SLOW):
            item.add_marker("slow")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def untuned(monkeypatch, tmp_path_factory):
    """No test reads or writes the table of whoever runs it."""
    own, folder = tuning.own_table, tmp_path_factory.getbasetemp() / "tuned"
    monkeypatch.setattr(tuning, "own_table", lambda device: folder / own(device).name)
    tuning.reread()
    yield
    shutil.rmtree(folder, ignore_errors=True)
    tuning.reread()


@pytest.fixture(autouse=True)
def own_import_path(monkeypatch):
    """A plugin adds its folder, and the processes that later tests spawn would inherit that."""
    monkeypatch.setattr(sys, "path", sys.path.copy())


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return torch.device(request.param)


@pytest.fixture
def pardoned():
    """Backends that the test makes fail their check are usable again afterwards."""
    yield
    for op, _ in selfcheck.OPS.values():
        op.failed.clear()
