"""An exported op takes other sizes than its example's, and an op that writes in place tells autograd."""

import pytest
import torch
from torch import randn
from torch.export import Dim

import ckpd_fast as ckpd
from ckpd_fast import ops
from ckpd_fast.ops.covariance import accumulate_cross

W, A, D = randn(6, 4), -torch.rand(6, 2), randn(6)
LAYER = randn(7, 6), randn(7, 2), randn(2, 6), randn(7)
INNER = randn(6, 1, 4), D, randn(5, 6), randn(6, 1), randn(3, 6), randn(3), A
GRID = -torch.rand(4, 6, 2), randn(4, 6)


def covariance(x):
    ops.accumulate_covariance(cov := x.new_zeros(6, 6), x, scale=x[:, 0, 0])
    return cov


def cross(x):
    accumulate_cross(out := x.new_zeros(2, 6), sumsq := x.new_zeros(()), x[..., :2], x)
    return out, sumsq


def rows(x):
    return torch.arange(x.shape[0]).flip(0) - 1


# In a shape, "b" is the batch and "t" the length.
CASES = {
    "adapter": (lambda x: ops.adapter_linear(x, *LAYER), ["bt6"]),
    "covariance": (covariance, ["bt6"]),
    "cross": (cross, ["bt6"]),
    "conv": (lambda x: ops.causal_conv1d(x, W, D, activation="silu"), ["b6t"]),
    "conv, carried": (lambda x, h: ops.causal_conv1d(x, W, initial_states=h, return_final_states=True), ["b6t", "b63"]),
    "conv, packed": (lambda x, n: ops.causal_conv1d(x, W, seq_idx=(n > 0).cumsum(1)), ["b6t", "bt"]),
    "conv step": (lambda x, h: (ops.causal_conv1d_update(x, h, W, D), h), ["b6t", "b64"]),
    "conv step, ring": (lambda x, h: (ops.causal_conv1d_update(x, h, W, None, None, rows(x) + 1), h), ["b6", "b64"]),
    "conv step, pool": (lambda x, h: (ops.causal_conv1d_update(x, h, W, conv_state_indices=rows(x)), h), ["b6", "b64"]),
    "scan": (
        lambda u, B, h: ops.selective_scan(u, u, A, B, B, D, u, D, True, True, initial_state=h),
        ["b6t", "b2t", "b62"],
    ),
    "scan, grouped": (lambda u, B: ops.selective_scan(u, u, A, B, A, delta_softplus=True), ["b6t", "b32t"]),
    "scan step": (lambda h, x, B: (ops.selective_state_update(h, x, x, A, B, B, D, x), h), ["b62", "b6", "b2"]),
    "scan step, pool": (
        lambda h, x, B: (ops.selective_state_update(h, x, x, A, B, B, state_batch_indices=rows(x)), h),
        ["b62", "b6", "b2"],
    ),
    "grid scan": (
        lambda u, delta, B: ops.selective_scan_2d(u, delta, GRID[0], B, B, GRID[1], GRID[1]),
        ["bt36", "bt346", "bt342"],
    ),
    "mamba_inner_fn": (lambda x: ops.mamba_inner_fn(x.repeat(1, 2, 1), *INNER), ["b6t"]),
}


class Calling(torch.nn.Module):
    def __init__(self, op):
        super().__init__()
        self.op = op

    def forward(self, inputs):
        return self.op(*inputs)


@pytest.mark.parametrize("name", CASES)
def test_an_exported_op_takes_any_batch_and_length(name):
    op, shapes = CASES[name]

    def inputs(**sizes):
        torch.manual_seed(0)
        return [randn([int(sizes.get(axis, axis)) for axis in shape]) for shape in shapes]

    dynamic = [{i: Dim.DYNAMIC for i, axis in enumerate(shape) if axis in "bt"} for shape in shapes]
    program = torch.export.export(Calling(op), (inputs(b=3, t=5),), dynamic_shapes=(dynamic,)).module()
    for sizes in ({"b": 7, "t": 9}, {"b": 2, "t": 2}):
        torch.testing.assert_close(program(inputs(**sizes)), op(*inputs(**sizes)), rtol=1e-4, atol=1e-3)


def test_a_patched_mamba_model_exports_with_any_batch_and_length():
    from transformers import MambaConfig, MambaModel

    model = MambaModel(MambaConfig(vocab_size=9, hidden_size=8, state_size=2, num_hidden_layers=1)).eval()
    ckpd.patch_mamba(model)
    options, ids = {"use_cache": False, "return_dict": False}, torch.randint(9, (5, 7))
    dynamic = {"input_ids": {0: Dim.DYNAMIC, 1: Dim.DYNAMIC}} | dict.fromkeys(options)
    program = torch.export.export(model, (ids[:3, :4].clone(),), options, dynamic_shapes=dynamic).module()
    torch.testing.assert_close(program(ids, **options), model(ids, **options))


WRITERS = {
    "conv step": lambda h, x, **how: ops.causal_conv1d_update(x[0], h, x[1].T.repeat(1, 2), **how),
    "scan step": lambda h, x, **how: ops.selective_state_update(h, x[0], x[0], x[1].T, x[0, :, :2], x[1, :, :2], **how),
    "covariance": lambda h, x, **how: ops.accumulate_covariance(h[0, :2], x[..., :2], **how),
    "cross": lambda h, x, **how: accumulate_cross(h[0], x.new_zeros(()), x, x[..., :2], **how),
    "sum of squares": lambda h, x, **how: accumulate_cross(x.new_zeros(6, 6), h[0, 0, 0], x, x, **how),
}


@pytest.mark.parametrize("backend", ["auto", "reference"])
@pytest.mark.parametrize("name", WRITERS)
def test_autograd_notices_a_saved_tensor_that_an_op_overwrote(device, name, backend):
    state, x = randn(2, 6, 3 if name == "conv step" else 2, device=device), randn(2, 2, 6, device=device)
    loss = (torch.ones((), device=device, requires_grad=True) * state).sum()
    WRITERS[name](state, x, backend=backend)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize("name", ["adapter", "conv", "grid scan"])
def test_compiling_keeps_our_op_where_a_strict_export_does_not(name):
    op, shapes = CASES[name]
    inputs, graphs = [randn([3 if axis in "bt" else int(axis) for axis in shape]) for shape in shapes], []
    torch.compile(op, backend=lambda graph, _: graphs.append(graph.code) or graph, fullgraph=True)(*inputs)
    assert "ckpd_fast" in graphs[0]
    assert "ops.ckpd_fast" not in torch.export.export(Calling(op), (inputs,), strict=True).graph_module.code
