"""What only a real GPU can show."""

import pytest
import torch

from ckpd_fast import ops
from tests.ops.test_adapter import layer
from tests.ops.test_scan import sequence

pytestmark = [pytest.mark.gpu, pytest.mark.hardware]


def inputs(device):
    torch.manual_seed(0)
    return [x.to(device) for x in (torch.ones(48, 48), *layer(100, 40, 48, 8), *sequence())]


def launch(tensors, backend):
    cov, linear, scan = tensors[0], tensors[1:6], tensors[6:]
    ops.accumulate_covariance(cov, linear[0], backend=backend)
    return cov, ops.adapter_linear(*linear, backend=backend), ops.selective_scan(*scan, True, backend=backend)


def everything(device, backend):
    return [y.cpu() for y in launch(inputs(device), backend)]


def test_on_a_side_stream():
    """The inputs are NaN until the side stream wakes and fills them, so a kernel on any other stream reads NaN."""
    everything("cuda", "auto")  # compiling would outlast the sleep
    values = inputs("cuda")
    late = [torch.full_like(x, torch.nan) for x in values]
    torch.cuda.synchronize()
    with torch.cuda.stream(side := torch.cuda.Stream()):
        torch.cuda._sleep(4 * 10**9)
        for target, source in zip(late, values, strict=True):
            target.copy_(source)
        found = launch(late, "auto")
        assert not side.query(), "something waited for the stream, so the order was not put to the test"
    torch.cuda.synchronize()
    torch.testing.assert_close([y.cpu() for y in found], everything("cpu", "reference"), rtol=1e-4, atol=1e-4)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_on_a_gpu_that_is_not_current():
    torch.testing.assert_close(everything("cuda:1", "auto"), everything("cpu", "reference"), rtol=1e-4, atol=1e-4)
    assert torch.cuda.current_device() == 0


def test_65536_channels():
    inputs = sequence(1, 65536, 8, 4, device="cuda")
    found, expected = (ops.selective_scan(*inputs, True, backend=backend) for backend in ("auto", "reference"))
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)


def test_more_tiles_of_tokens_than_a_grids_second_axis_takes():
    x, *weights = (t.to("cuda", torch.float16) for t in layer(1, 8, 8, 1))
    y = ops.adapter_linear(x.expand(65536 * 64 + 1, 8), *weights)
    torch.testing.assert_close(y[-1:], ops.adapter_linear(x, *weights, backend="reference"), rtol=1e-2, atol=1e-2)


def test_a_cached_launch_follows_the_alignment_of_its_tensors():
    memory = torch.randn(600 * 128 + 8, device="cuda").bfloat16()
    for offset in (0, 0, 1, 8, 1):
        x, cov = memory[offset:][: 600 * 128].view(600, 128), torch.zeros(128, 128, device="cuda")
        ops.accumulate_covariance(cov, x)
        torch.testing.assert_close(cov, x.float().T @ x.float(), rtol=1e-4, atol=1e-3)


def test_offsets_past_two_to_the_31():
    x = torch.empty(5, 2**29 + 64, dtype=torch.float16, device="cuda")[:, :64].normal_()
    found, expected = torch.zeros(2, 64, 64, device="cuda")
    ops.accumulate_covariance(found, x)
    ops.accumulate_covariance(expected, x.contiguous())
    torch.testing.assert_close(found, expected)
    u, rest = x.unflatten(1, (8, 8)), sequence(5, 8, 8, dtype=torch.float16, device="cuda")[1:]
    torch.testing.assert_close(ops.selective_scan(u, *rest, True), ops.selective_scan(u.contiguous(), *rest, True))
