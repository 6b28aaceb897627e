"""The Triton kernels through the real compiler. tests/ops checks their values."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest


def test_kernels_compile_for_sm_80_and_sm_90(tmp_path):
    pytest.importorskip("triton")
    command = [sys.executable, "-m", "bench.triton_figures", "--store", tmp_path / "figures.json"]
    subprocess.run(command, cwd=Path(__file__).parents[2], env=os.environ | {"TRITON_INTERPRET": "0"}, check=True)
    kernels = json.loads((tmp_path / "figures.json").read_bytes())["kernels"]
    products = ("product_kernel", "merge_kernel", "fused_kernel")
    names = (*products, "parts_kernel", "reduce_kernel", "tridiagonal_kernel", "bisection_kernel")
    assert {(k["kernel"], k["architecture"]) for k in kernels} == {(n, a) for n in names for a in ("sm_80", "sm_90")}
    for kernel in kernels:
        assert kernel["tensor_cores"] or kernel["kernel"] not in products, kernel
        assert kernel["spill_bytes"] == 0, kernel
        assert (kernel["async_copies"] and not kernel["serialised"]) or kernel["kernel"] != "product_kernel", kernel
        # sm_86 and sm_89 run the code for sm_80, with at most 99 KB a block.
        assert kernel["shared_bytes"] <= 1024 * (99 if kernel["architecture"] == "sm_80" else 227), kernel
