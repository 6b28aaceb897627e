"""A cached launch hands the driver what Triton's own launch does. The interpreter never takes that path."""

import os
import subprocess
import sys
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch


def launch_on_a_mock_driver():
    import triton
    from triton.backends.compiler import GPUTarget

    from ckpd_fast.kernels import covariance

    driver = Mock(get_current_device=lambda: 0, get_current_target=lambda: GPUTarget("cuda", 90, 32))
    driver.utils.get_device_properties.return_value = {"max_shared_mem": 1 << 20}
    driver.utils.load_binary.side_effect = lambda *_: (Mock(), Mock(), 0, 0, 1024)
    triton.runtime.driver.set_active(driver)
    launcher, memory = driver.launcher_cls.return_value, torch.zeros(4 * 128 + 1)
    launch, parts = covariance._parts_launch(memory.device, (4, 128), (128, 1)), torch.zeros(4, 384).bfloat16()

    def arguments(x):
        launch(parts=parts, x=x, scale=None)
        # Triton makes a new, lazy record of each launch for its profiler's hooks.
        given = (value for value in launcher.call_args.args if type(value).__name__ != "LazyDict")
        return [id(value) if isinstance(value, torch.Tensor) else value for value in given]

    aligned, shifted = memory[:-1], memory[1:]
    first = arguments(aligned), arguments(shifted)
    assert driver.utils.load_binary.call_count == 2, "each alignment has its own code"
    launch._kernel = None
    assert (arguments(aligned), arguments(shifted)) == first and launcher.call_count == 4


def test_a_cached_launch_repeats_the_first():
    pytest.importorskip("triton")
    code = "from tests.kernels.test_launch import *; launch_on_a_mock_driver()"
    options = {"cwd": Path(__file__).parents[2], "env": os.environ | {"TRITON_INTERPRET": "0"}}
    subprocess.run([sys.executable, "-c", code], check=True, **options)
