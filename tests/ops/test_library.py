"""The ops as citizens of `torch.library`."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from ckpd_fast import ops
from tests.compare import results
from tests.ops.test_adapter import layer
from tests.ops.test_scan import grid, sequence


def op_arguments(device):
    def leaves(*shapes):
        return [torch.randn(shape, device=device, requires_grad=True) for shape in shapes]

    def plain(*shapes):
        return [leaf.detach() for leaf in leaves(*shapes)]

    tokens, weights = (2, 5, 2, 3), (2, 5, 2, 1, 4)
    scan = tokens, tokens, (2, 3, 4), weights, weights, (2, 3), (2, 3), tokens
    seq_idx, step = torch.arange(14, device=device).view(2, 7) // 3, ((2, 3), (2, 3), (3, 4), (2, 4), (2, 4))
    return {
        "selective_scan from a state": (*leaves(*scan), True, 0, True, "auto", *leaves((2, 2, 3, 4))),
        "causal_conv1d packed": (*leaves((2, 3, 7), (5, 3)), True, "auto", seq_idx),
        "selective_state_update": (*plain((2, 3, 4), *step, (3,)), None, None, True, "auto"),
        "causal_conv1d_update": (*plain((2, 3, 4), (2, 3, 2), (3, 4)), None, True, "auto"),
        "accumulate_covariance": (*plain((5, 5), (3, 4, 5), (3,)), "auto"),
        "accumulate_cross": (*plain((2, 5), (), (3, 4, 2), (3, 4, 5)), None, "auto"),
        "adapter_linear": (*leaves((2, 3, 5), (4, 5), (4, 2), (2, 5), (4,)), "auto"),
        "batched_svd": (plain((4, 6), (7, 4)), 2, "auto"),
        "selective_scan": (*leaves(*scan), True, 0, True, "auto"),
        "selective_scan_backward": (*plain(*scan), True, 0, *plain(tokens, tokens), None, "auto"),
        "causal_conv1d": (*leaves((2, 3, 7), (5, 3)), True, "auto"),
        "causal_conv1d_backward": (*plain((2, 3, 7), (5, 3)), True, *plain((2, 3, 7)), "auto"),
    }


@pytest.mark.parametrize("name", op_arguments("cpu"))
def test_opcheck(device, name):
    report = torch.library.opcheck(getattr(torch.ops.ckpd_fast, name.split()[0]).default, op_arguments(device)[name])
    assert set(report.values()) == {"SUCCESS"}


DIFFERENTIABLE = {
    "adapter": (ops.adapter_linear, lambda n: layer(n, 4, 5, 2)),
    "scan": (lambda *x: ops.selective_scan(*x, True), lambda n: sequence(n, groups=2)),
    "grid": (ops.selective_scan_2d, grid),
    "conv": (lambda *x: ops.causal_conv1d(*x, activation="silu"), lambda n: [torch.randn(n, 3, 7), torch.randn(3, 4)]),
}


@pytest.mark.parametrize("name", DIFFERENTIABLE)
@pytest.mark.hardware
def test_compiled_at_two_batch_sizes_and_checkpointed(device, name):
    op, make = DIFFERENTIABLE[name]
    compiled = torch.compile(op, fullgraph=True, backend="inductor" if device.type == "cuda" else "aot_eager")
    for batch in (2, 3):
        inputs = [x.to(device) for x in make(batch)]
        expected = results(op, inputs)
        torch.testing.assert_close(results(compiled, inputs), expected, rtol=1e-4, atol=1e-4)
    checkpointed = results(lambda *x: checkpoint(op, *x, use_reentrant=False), inputs)
    torch.testing.assert_close(checkpointed, expected, rtol=1e-4, atol=1e-4)
