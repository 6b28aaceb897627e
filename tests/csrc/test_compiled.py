"""What nvcc made of the CUDA source at install time."""

import shutil

import pytest

from ckpd_fast.ops.bridges import libraries

pytestmark = pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")


def test_every_kernel_is_built_for_both_architectures_without_spills():
    from bench.scan_instructions import resources

    usage = resources(libraries.locate("cuda"))
    assert {architecture for architecture, _ in usage} == {"sm_80", "sm_90"}
    assert {name: spilled for name, (_, spilled) in usage.items() if spilled} == {}
