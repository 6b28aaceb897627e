"""Against the reference functions of mamba-ssm and causal-conv1d. `make test` installs them without their kernels."""

from functools import partial

import pytest
import torch

from bench.peers import reference_of
from ckpd_fast import ops
from tests.compare import results
from tests.ops.test_scan import sequence


def theirs(package):
    return reference_of(package) or pytest.skip(f"{package} is not installed")


@pytest.mark.parametrize("form", ["variable", "grouped", "fixed"])
@pytest.mark.parametrize("extras", [False, True])
def test_selective_scan(device, form, extras):
    inputs = sequence(groups=3 if form == "grouped" else None, device=device)
    if form == "fixed":
        inputs[3:5] = torch.randn(2, 6, 5, device=device)
    inputs = inputs if extras else [inputs[0], inputs[1].abs(), *inputs[2:5]]
    options = {"delta_softplus": extras, "return_last_state": extras}
    ours, expected = (results(partial(op, **options), inputs) for op in (ops.selective_scan, theirs("mamba_ssm")))
    torch.testing.assert_close(ours, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("width", [2, 3, 4])
@pytest.mark.parametrize("activation", [None, "silu"])
def test_causal_conv1d(width, activation):
    inputs = [torch.randn(2, 5, 11), torch.randn(5, width), torch.randn(5) if activation else None]
    both = ops.causal_conv1d, theirs("causal_conv1d")
    torch.testing.assert_close(*(results(partial(op, activation=activation), inputs) for op in both))


@pytest.mark.gpu
def test_their_kernels_are_selectable():
    pytest.importorskip("selective_scan_cuda")
    inputs = sequence(device="cuda")
    ours, other = (ops.selective_scan(*inputs, True, backend=backend) for backend in ("auto", "mamba"))
    torch.testing.assert_close(ours, other, rtol=1e-3, atol=1e-3)
