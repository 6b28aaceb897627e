import sys
import warnings
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch

from ckpd_fast import ops
from ckpd_fast.ops import machine, selfcheck
from ckpd_fast.ops.bridges import libraries
from ckpd_fast.ops.conv import native as conv_native
from ckpd_fast.ops.scan import native as scan_native
from tests.ops.test_scan import sequence, textbook


@pytest.fixture
def reopened():
    libraries._open.cache_clear()
    yield
    libraries._open.cache_clear()


def test_auto_says_what_it_took_and_why():
    ops.selective_scan(*sequence())
    assert ops.last_choices()["selective_scan"].backend == "native"
    ops.selective_scan(*(x.double() for x in sequence()))
    choice = ops.last_choices()["selective_scan"]
    assert choice.backend == "reference" and "float32, float16 and bfloat16 only" in choice.reason
    with ops.reference_only():
        ops.selective_scan(*sequence())
    assert ops.last_choices()["selective_scan"].backend == "reference"


@pytest.mark.parametrize(("backend", "message"), [("mamba", "needs CUDA"), ("fastest", "choose from 'auto'")])
def test_forcing_a_backend_that_cannot_run_raises(backend, message):
    with pytest.raises(ValueError, match=message):
        ops.selective_scan(*sequence(), backend=backend)


def test_an_axis_past_the_limit_is_refused_at_once():
    with pytest.raises(ValueError, match="at most 1073741824"):
        ops.causal_conv1d(torch.zeros(1).expand(1, 1, 2**30 + 1), torch.zeros(1, 4), backend="native")


@pytest.mark.parametrize(("content", "reason"), [(None, "was not built"), (b"junk", "does not load")])
def test_a_missing_or_broken_library_gives_one_warning_and_right_results(
    reopened, monkeypatch, tmp_path, content, reason
):
    (tmp_path / "lib.so").write_bytes(content or b"")
    monkeypatch.setattr(libraries, "locate", lambda: content and tmp_path / "lib.so")
    inputs = sequence()
    with warnings.catch_warnings(record=True, action="always") as caught:
        for _ in range(2):
            torch.testing.assert_close(ops.selective_scan(*inputs, True), textbook(*inputs))
    assert [reason in str(warning.message) for warning in caught] == [True]


@pytest.mark.parametrize("op", selfcheck.OPS)
def test_every_available_backend_passes_its_check(device, op):
    checks = [check for check in selfcheck.check_all(op, device) if check.available]
    # On a GPU, these are left to PyTorch.
    least = 1 if device.type == "cuda" and op in ("attention", "activation", "rms_norm") else 2
    assert len({check.backend for check in checks}) >= least and all(check.passed for check in checks), checks


@pytest.mark.parametrize("fault", [lambda out: 1.01 * out, lambda out: 1 / 0])
def test_a_kernel_that_fails_its_check_is_replaced(monkeypatch, fault, pardoned):
    right = scan_native.forward
    monkeypatch.setattr(scan_native, "forward", lambda *a: (fault(right(*a)[0]), *right(*a)[1:]))
    with pytest.warns(RuntimeWarning, match="native backend of selective_scan failed its check"):
        assert selfcheck.settle("selective_scan", torch.device("cpu")).backend == "reference"
    inputs = sequence()
    torch.testing.assert_close(ops.selective_scan(*inputs, True), textbook(*inputs))


def test_a_kernel_that_is_wrong_in_bfloat16_alone_is_replaced(monkeypatch, pardoned):
    right = scan_native.forward
    monkeypatch.setattr(
        scan_native, "forward", lambda x, keep: right(x._replace(u=x.u * (1 + (x.u.dtype == torch.bfloat16))), keep)
    )
    with pytest.warns(RuntimeWarning, match="failed its check on cpu in torch.bfloat16"):
        assert selfcheck.settle("selective_scan", torch.device("cpu")).backend == "reference"


def test_native_code_is_given_the_current_stream(monkeypatch):
    monkeypatch.setattr(torch.cuda, "current_stream", lambda device: SimpleNamespace(cuda_stream=70 + device.index))
    place = libraries.Library(None, torch.device("cuda", 3), ()).place()
    assert (place.device, place.stream) == (3, 73)


def scan_backend():
    ops.selective_scan(*sequence())
    return ops.last_choices()["selective_scan"].backend


def test_reference_only_belongs_to_its_thread():
    with ThreadPoolExecutor(1) as other:
        block = ops.reference_only()
        with ops.reference_only():
            assert other.submit(scan_backend).result() == "native"
            other.submit(block.__enter__).result()
            assert scan_backend() == "reference"
        assert (scan_backend(), other.submit(scan_backend).result()) == ("native", "reference")
        assert ops.last_choices()["selective_scan"].backend == "native"
        other.submit(block.__exit__, None, None, None).result()
        assert other.submit(scan_backend).result() == "native"


def test_reference_only_reaches_a_backward_pass_on_another_thread():
    with ops.reference_only():
        loss = ops.selective_scan(*(x.requires_grad_() for x in sequence())).sum()
    with ThreadPoolExecutor(1) as other:
        other.submit(loss.backward).result()
        assert other.submit(ops.last_choices).result()["selective_scan"].backend == "reference"


def test_mamba_ssm_without_its_kernels_is_unavailable(monkeypatch):
    for module in ("mamba_ssm", "mamba_ssm.ops", "mamba_ssm.ops.selective_scan_interface"):
        monkeypatch.setitem(sys.modules, module, SimpleNamespace())
    monkeypatch.setitem(sys.modules, "selective_scan_cuda", None)
    refusal = selfcheck.OPS["selective_scan"][0].backends["mamba"].refusal(SimpleNamespace(is_cuda=True))
    assert "MAMBA_KEEP_CUDA_BUILD=TRUE" in refusal


@pytest.fixture
def new_process(monkeypatch, tmp_path, pardoned):
    """A call that makes the convolution forget its checks, in a home that has seen none."""
    monkeypatch.setattr(machine, "cache_folder", lambda: tmp_path)
    vetted = selfcheck.OPS["causal_conv1d"][0].vetted
    vetted.clear()
    yield vetted.clear
    vetted.clear()


def convolve(**options):
    return ops.causal_conv1d(
        torch.arange(24.0, device="cuda").view(1, 3, 8), torch.ones(3, 4, device="cuda"), **options
    )


@pytest.mark.gpu
def test_a_gpu_kernel_is_checked_before_its_first_call_and_then_remembered(new_process, monkeypatch):
    check, checked = selfcheck.check, []
    monkeypatch.setattr(selfcheck, "check", lambda *arguments: checked.append(arguments) or check(*arguments))
    with torch.inference_mode(), torch.autocast("cuda"):
        convolve()
    assert checked and ops.last_choices()["causal_conv1d"].backend == "native"
    checked.clear()
    new_process()
    convolve()
    assert not checked
    monkeypatch.setattr(selfcheck, "_code", lambda: "another version")
    new_process()
    convolve()
    assert checked


@pytest.mark.gpu
def test_a_wrong_gpu_kernel_never_answers_a_direct_call(new_process, monkeypatch, tmp_path):
    right = conv_native.forward
    monkeypatch.setattr(conv_native, "forward", lambda *arguments: 1.01 * right(*arguments))
    with pytest.warns(RuntimeWarning, match="native backend of causal_conv1d failed its check"):
        assert torch.equal(convolve(), convolve(backend="reference"))
    assert not list(tmp_path.glob("checked/*"))
