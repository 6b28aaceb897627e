"""Forward-mode and functional derivatives equal those of ordinary autograd."""

import pytest
import torch
from torch.autograd import forward_ad

import ckpd_fast as ckpd
from ckpd_fast import ops
from tests.adapt.oracle import mlp, trained

GRID = (1, 2, 3, 4, 2)
CASES = {
    "adapter": (ops.adapter_linear, [(5, 6), (7, 6), (7, 2), (2, 6), (7,)]),
    "conv": (lambda *x: ops.causal_conv1d(*x, activation="silu"), [(2, 3, 6), (3, 4), (3,)]),
    "scan": (
        lambda u, delta, A, *rest: ops.selective_scan(u, delta, -A.exp(), *rest, delta_softplus=True),
        [(2, 3, 5), (2, 3, 5), (3, 2), (2, 2, 5), (2, 2, 5), (3,), (2, 3, 5), (3,)],
    ),
    "grid scan": (
        lambda u, delta, A, *rest: ops.selective_scan_2d(u, delta, -A.exp(), *rest),
        [(1, 2, 3, 5), (1, 2, 3, 4, 5), (4, 5, 2), GRID, GRID, (4, 5), (4, 5)],
    ),
}
CLOSE = {"rtol": 1e-3, "atol": 1e-4}


@pytest.mark.parametrize("name", CASES)
def test_derivatives(name):
    op, shapes = CASES[name]
    inputs, tangents = (tuple(map(torch.randn, shapes)) for _ in range(2))
    jacobians = torch.autograd.functional.jacobian(op, inputs)
    expected = sum(torch.tensordot(j, t, t.ndim) for j, t in zip(jacobians, tangents, strict=True))
    torch.testing.assert_close(torch.func.jvp(op, inputs, tangents)[1], expected, **CLOSE)
    with forward_ad.dual_level():
        dual = op(*map(forward_ad.make_dual, inputs, tangents))
        torch.testing.assert_close(forward_ad.unpack_dual(dual).tangent, expected, **CLOSE)
    gradient = torch.func.grad(lambda *x: op(*x).sum())
    torch.testing.assert_close(gradient(*inputs), jacobians[0].flatten(0, expected.ndim - 1).sum(0), **CLOSE)
    pair = torch.stack([inputs[0], tangents[0]])
    each = torch.vmap(lambda x: gradient(x, *inputs[1:]))(pair)
    torch.testing.assert_close(each, torch.stack([gradient(x, *inputs[1:]) for x in pair]), **CLOSE)


def test_an_injected_model_under_functional_call():
    model, x = mlp(), torch.randn(20, 12)
    trained(model, x)
    factors = {name: p for name, p in model.named_parameters() if p.requires_grad}
    found = torch.func.grad(lambda p: torch.func.functional_call(model, p, x).square().sum())(factors)
    expected = torch.autograd.grad(model(x).square().sum(), ckpd.adapter_parameters(model))
    torch.testing.assert_close(tuple(found.values()), expected, **CLOSE)


@pytest.mark.parametrize(
    ("op", "message"),
    [
        (lambda x: ops.batched_svd([x], 1)[0][1], "not differentiable"),
        (lambda x: ops.accumulate_covariance(torch.zeros(4, 4), x), "not differentiable"),
        (lambda x: ops.causal_conv1d(x[None], torch.ones(4, 2), backend="native"), 'use "auto"'),
    ],
)
def test_what_has_no_derivative_is_refused(op, message):
    with pytest.raises(ValueError, match=message):
        torch.func.jvp(op, (torch.randn(4, 4),), (torch.randn(4, 4),))
