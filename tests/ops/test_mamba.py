"""Against the reference functions of mamba-ssm and causal-conv1d. `make test` installs them without their kernels."""

from functools import partial

import pytest
import torch

from bench.peers import reference_of
from ckpd_fast import ops
from tests.compare import results
from tests.ops.test_scan import sequence


def theirs(package, function=None):
    return reference_of(package, function) or pytest.skip(f"{package} is not installed")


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


@pytest.mark.parametrize("length", [1, 2, 11])
@pytest.mark.parametrize(("packed", "carried"), [(True, False), (True, True), (False, True), (False, False)])
def test_packed_sequences_and_carried_states_by_position(length, packed, carried):
    inputs = [torch.randn(2, 5, length), torch.randn(5, 4), torch.randn(5), torch.randn(2, 5, 3) if carried else None]
    seq_idx = torch.tensor([[0, 0, 1, 0, 2, 2, 2, 2, 2, -1, -1], [3] * 11])[:, :length] if packed else None
    reference = theirs("causal_conv1d")
    found = results(lambda x, w, b, first: ops.causal_conv1d(x, w, b, seq_idx, first, not packed, None, "silu"), inputs)
    expected = results(lambda *x: reference(*x, not packed, None, "silu", seq_idx), inputs)
    torch.testing.assert_close(found, expected)


@pytest.mark.parametrize("shape", [(2, 5), (2, 5, 3)])
@pytest.mark.parametrize("ring", [None, torch.tensor([0, 9], dtype=torch.int32)])
def test_causal_conv1d_update(shape, ring):
    x, state, rest = torch.randn(shape), torch.randn(2, 5, 4), (torch.randn(5, 3), torch.randn(5), "silu", ring)
    both = ops.causal_conv1d_update, theirs("causal_conv1d", "causal_conv1d_update_ref")
    torch.testing.assert_close(*((op(x, kept := state.clone(), *rest), kept) for op in both))


@pytest.mark.parametrize(("heads", "groups"), [((), ()), ((4,), (2,))])
def test_selective_state_update(heads, groups):
    (x, dt, z), (B, C), (D, bias) = (
        torch.randn(3, 2, *heads, 6),
        torch.randn(2, 2, *groups, 5),
        torch.randn(2, *heads, 6),
    )
    state, rest = torch.randn(2, *heads, 6, 5), (x, dt, -torch.rand(*heads, 6, 5), B, C, D, z, bias, True)
    both = ops.selective_state_update, theirs("mamba_ssm", "selective_state_update_ref")
    torch.testing.assert_close(*((op(kept := state.clone(), *rest), kept) for op in both))


@pytest.mark.parametrize("fixed_b", [False, True])
def test_mamba_inner_fn(monkeypatch, fixed_b):
    reference = theirs("mamba_ssm", "mamba_inner_ref")
    monkeypatch.setitem(reference.__globals__, "causal_conv1d_fn", theirs("causal_conv1d"))
    monkeypatch.setitem(reference.__globals__, "selective_scan_fn", theirs("mamba_ssm"))
    shapes = (2, 12, 9), (6, 1, 4), (6,), (2 + 5 * (2 - fixed_b), 6), (6, 2), (7, 6), (7,)
    inputs = [*(torch.randn(shape) / 2 for shape in shapes), -torch.rand(6, 5), torch.randn(6, 5) if fixed_b else None]
    inputs += [None, torch.randn(6), torch.randn(6), None if fixed_b else torch.randn(5), torch.randn(5)]
    torch.testing.assert_close(results(ops.mamba_inner_fn, inputs), results(reference, inputs), rtol=1e-4, atol=1e-4)


@pytest.mark.gpu
def test_their_kernels_are_selectable():
    pytest.importorskip("selective_scan_cuda")
    inputs = sequence(device="cuda")
    ours, other = (ops.selective_scan(*inputs, True, backend=backend) for backend in ("auto", "mamba"))
    torch.testing.assert_close(ours, other, rtol=1e-3, atol=1e-3)
