from functools import partial

import pytest
import torch
import torch.nn.functional as F
from hypothesis import example, given, settings
from hypothesis import strategies as st

from ckpd_fast import ops
from ckpd_fast.ops import gemm
from ckpd_fast.ops.probe import relative_error
from tests.compare import LAYOUTS, assert_as_exact_as_pytorch, restride, results

CASES = st.tuples(
    st.tuples(st.integers(0, 150), st.integers(2, 90), st.integers(2, 90), st.sampled_from([1, 8, 24])),
    st.sampled_from([torch.float32, torch.float16, torch.bfloat16]),
    st.sampled_from(LAYOUTS),
    st.booleans(),
)


def textbook(x, frozen, b, a, bias):
    return F.linear(x, frozen, bias) + F.linear(F.linear(x, a), b)


def layer(tokens, d_out, d_in, rank):
    torch.manual_seed(0)
    return [torch.randn(shape) / 2 for shape in ((tokens, d_in), (d_out, d_in), (d_out, rank), (rank, d_in), (d_out,))]


def check(device, backend, shape, dtype, layout, biased):
    x, frozen, b, a, bias = (restride(t.to(device, dtype), layout) for t in layer(*shape))
    bias, op = bias if biased else None, partial(ops.adapter_linear, backend=backend)
    assert_as_exact_as_pytorch(op, textbook, [x, frozen, b, a, bias])
    # With W' frozen, the gradients of B and A take another route.
    assert_as_exact_as_pytorch(
        lambda x, b, a: op(x, frozen, b, a), lambda x, b, a: textbook(x, frozen.to(x), b, a, None), [x, b, a]
    )
    b0, a0 = b.flip(0), a.flip(1)
    assert_as_exact_as_pytorch(
        lambda x, b, a: op(x, frozen, b, a, start=(b0, a0)),
        lambda x, b, a: textbook(x, frozen.to(x), b, a, None) - F.linear(F.linear(x, a0.to(x)), b0.to(x)),
        [x, b, a],
    )


@pytest.mark.parametrize("tokens", [6, 100])
@pytest.mark.parametrize("compiled", [False, True])
def test_both_layers_subtract_the_starting_factors(tokens, compiled):
    x, weight, b, a, bias = layer(tokens, 48, 64, 4)
    b0, a0 = b.flip(0), a.flip(1)
    exact = results(lambda x, b, a: textbook(x, weight - b0 @ a0, b, a, bias), [x, b, a])
    for op, bound in (
        (lambda x, b, a: ops.adapter_linear(x, weight, b, a, bias, start=(b0, a0)), 1e-5),
        (lambda x, b, a: ops.int8_linear(x, weight, bias, b, a, start=(b0, a0)), 2e-2),
    ):
        op = torch.compile(op, fullgraph=True, backend="aot_eager") if compiled else op
        assert max(map(relative_error, results(op, [x, b, a]), exact)) < bound
    with pytest.raises(ValueError, match="start: expected"):
        ops.adapter_linear(x, weight, b, a, start=(a0, b0))


@given(case=CASES)
@example(case=((600, 256, 384, 128), torch.float32, "offset", True))  # large enough for oneDNN
def test_merged_over_shapes_strides_and_dtypes(device, case):
    check(device, "merged", *case)


@settings(max_examples=8)
@given(case=CASES)
@example(case=((20, 70, 130, 24), torch.float32, "sliced", True))
@example(case=((100, 140, 130, 40), torch.float16, "dense", True))  # the fused kernel's wide tiles
@example(case=((100, 70, 130, 72), torch.float16, "dense", True))
def test_triton_over_shapes_strides_and_dtypes(triton_device, case):
    shape, dtype, *rest = case
    dtype = torch.float16 if dtype == torch.bfloat16 and triton_device.type == "cpu" else dtype
    check(triton_device, "triton", shape, dtype, *rest)


@pytest.mark.parametrize("natively", [False, True])
@pytest.mark.parametrize("tokens", [3, 100])
def test_a_bfloat16_weight_beside_float32_factors(monkeypatch, natively, tokens):
    monkeypatch.setitem(gemm._NATIVE_HALVES, torch.bfloat16, natively)
    x, weight, b, a, bias = layer(tokens, 40, 48, 4)
    x, weight, bias = x.bfloat16(), weight.bfloat16(), bias.bfloat16()
    found = results(lambda x, b, a: ops.adapter_linear(x, weight, b, a, bias), [x, b, a])
    exact = results(lambda x, b, a: textbook(x, weight.double(), b, a, bias.double()), [x, b, a], torch.float64)
    assert [y.dtype for y in found] == [x.dtype, x.dtype, b.dtype, a.dtype]
    assert max(map(relative_error, found, exact)) < 2e-2


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("rank", [1, 8, 24])
@pytest.mark.parametrize("biased", [False, True])
def test_autocast_gives_pytorchs_dtypes_and_gradients(device, dtype, rank, biased):
    *inputs, bias = (t.to(device) for t in layer(70, 40, 48, rank))
    inputs.append(bias if biased else None)
    ours, plain = (results(torch.autocast(device.type, dtype)(op), inputs) for op in (ops.adapter_linear, textbook))
    for mine, theirs in zip(ours, plain, strict=True):
        assert mine.dtype == theirs.dtype
        assert (mine - theirs).float().norm() <= 2 * torch.finfo(dtype).eps * theirs.float().norm()


@pytest.mark.parametrize("tokens", [6, 100])
def test_second_derivatives(device, tokens):
    inputs = [t.to(device).requires_grad_() for t in layer(tokens, 4, 5, 2)]

    def second(op):
        (dx,) = torch.autograd.grad(op(*inputs).square().sum(), inputs[0], create_graph=True)
        return torch.autograd.grad(dx.square().sum(), inputs)

    torch.testing.assert_close(second(ops.adapter_linear), second(textbook), rtol=1e-4, atol=1e-3)


def test_the_output_can_be_changed_in_place(device):
    inputs = [t.to(device).requires_grad_() for t in layer(6, 4, 5, 2)]
    ours, plain = (torch.autograd.grad(op(*inputs).relu_().sum(), inputs) for op in (ops.adapter_linear, textbook))
    torch.testing.assert_close(ours, plain)


@pytest.mark.parametrize(("index", "name"), [(1, "frozen"), (2, "b"), (3, "a"), (4, "bias")])
def test_bad_arguments_are_named(index, name):
    inputs = layer(6, 4, 5, 2)
    with pytest.raises(ValueError, match=f"{name}: expected shape"):
        ops.adapter_linear(*inputs[:index], torch.zeros(9, 9), *inputs[index + 1 :])
    with pytest.raises(TypeError, match=f"{name}: is torch.float64"):
        ops.adapter_linear(*inputs[:index], inputs[index].double(), *inputs[index + 1 :])
