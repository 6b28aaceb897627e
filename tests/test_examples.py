import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest


def example(name):
    return runpy.run_path(str(Path(__file__).parents[1] / "examples" / f"{name}.py"))


def test_plain_loop():
    found = example("plain_loop")
    assert found["after"] > found["before"] and found["new"] > 40


@pytest.mark.weights
def test_text_model():
    found = example("text_model")
    assert found["loss_after"] < found["loss_before"] / 2


def test_peft_init():
    found = example("peft_init")
    assert found["change"] < 1e-5 < 1e-2 < found["learned"]


def test_mamba_swap():
    found = example("mamba_swap")
    assert found["difference"] < 1e-4 and found["mixer"].log_rates.grad.all()


def test_sharded(tmp_path):
    script = Path(__file__).parents[1] / "examples" / "sharded.py"
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    options = {"capture_output": True, "text": True, "env": os.environ | {"CUDA_VISIBLE_DEVICES": ""}}
    done = subprocess.run([*torchrun, "--nproc-per-node=2", script, tmp_path], **options)
    assert done.returncode == 0, done.stderr
    before, after = map(float, re.findall(r"\d+\.\d+", done.stdout.splitlines()[-1]))
    assert after < before - 0.2 and (tmp_path / "adapter" / "adapter_model.safetensors").is_file()
