"""What NVRTC makes of the CUDA source. These are counts in machine code, not results from a GPU."""

import pytest
import torch

from ckpd_fast.ops.cuda import catalogue, compiler

pytestmark = pytest.mark.skipif(not torch.version.cuda, reason="needs the NVRTC of a CUDA build of torch")


@pytest.fixture(scope="module")
def kernels():
    from bench.scan_instructions import count

    return count()


def test_every_kernel_compiles_for_both_architectures_without_spills(kernels):
    assert len(kernels) == 2 * len(catalogue.every_kernel())
    assert [kernel for kernel in kernels if kernel["spill_bytes"]] == []


@pytest.mark.parametrize(
    ("name", "most"),
    [
        ("lane_forward_packed", 8),
        ("tile_forward_128", 8),
        ("lane_backward_packed", 30),
        ("tile_backward_64", 30),
    ],
)
def test_instructions_for_each_state_update(kernels, name, most):
    assert 5 < max(kernel["instructions_per_update"] for kernel in kernels if kernel["kernel"] == name) <= most


def test_code_is_compiled_once_and_a_home_that_cannot_be_written_is_no_error(tmp_path, monkeypatch):
    source = catalogue.CHAIN.source()
    (tmp_path / "file").touch()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "file"))
    code = compiler.machine_code(source, 75)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert code.startswith(b"\x7fELF") and compiler.machine_code(source, 75) == code != compiler.machine_code(
        source, 86
    )
    monkeypatch.delattr(compiler, "_compile")
    assert compiler.machine_code(source, 75) == code


def test_a_failure_carries_the_compilers_message():
    with pytest.raises(RuntimeError, match='identifier "nonsense" is undefined'):
        compiler.machine_code("int x = nonsense;", 80)
