"""What only a real GPU can show."""

import pytest
import torch

from ckpd_fast import ops
from tests.ops.test_adapter import layer
from tests.ops.test_scan import sequence

pytestmark = pytest.mark.gpu


def everything(device, backend):
    torch.manual_seed(0)
    scan, linear = sequence(device=device), [x.to(device) for x in layer(100, 40, 48, 8)]
    cov = torch.ones(48, 48, device=device)
    ops.accumulate_covariance(cov, linear[0], backend=backend)
    outputs = cov, ops.adapter_linear(*linear, backend=backend), ops.selective_scan(*scan, True, backend=backend)
    return [y.cpu() for y in outputs]


def test_on_a_side_stream():
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(10**8)
        found = everything("cuda", "auto")
    torch.testing.assert_close(found, everything("cpu", "reference"), rtol=1e-4, atol=1e-4)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_on_a_gpu_that_is_not_current():
    torch.testing.assert_close(everything("cuda:1", "auto"), everything("cpu", "reference"), rtol=1e-4, atol=1e-4)
    assert torch.cuda.current_device() == 0


def test_65536_channels():
    inputs = sequence(1, 65536, 8, 4, device="cuda")
    found, expected = (ops.selective_scan(*inputs, True, backend=backend) for backend in ("auto", "reference"))
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)


def test_offsets_past_two_to_the_31():
    x = torch.empty(5, 2**29 + 64, dtype=torch.float16, device="cuda")[:, :64].normal_()
    found, expected = torch.zeros(2, 64, 64, device="cuda")
    ops.accumulate_covariance(found, x)
    ops.accumulate_covariance(expected, x.contiguous())
    torch.testing.assert_close(found, expected)
    u, rest = x.unflatten(1, (8, 8)), sequence(5, 8, 8, dtype=torch.float16, device="cuda")[1:]
    torch.testing.assert_close(ops.selective_scan(u, *rest, True), ops.selective_scan(u.contiguous(), *rest, True))
