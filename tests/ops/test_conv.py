from functools import partial

import pytest
import torch
import torch.nn.functional as F
from hypothesis import example, given
from hypothesis import strategies as st

from ckpd_fast import ops
from tests.compare import LAYOUTS, assert_as_exact_as_pytorch, restride


def textbook(x, weight, bias, activation):
    padded, width = F.pad(x.to(weight.dtype), (weight.shape[1] - 1, 0)), weight.shape[1]
    y = (padded.unfold(2, width, 1) * weight[:, None]).sum(-1) + (0 if bias is None else bias[:, None])
    return (F.silu(y) if activation else y).to(x.dtype)


def check(device, backend, shape, width, dtype, layout, biased, activation):
    torch.manual_seed(0)
    x = torch.randn(shape).to(device, dtype)
    x = x.mT.contiguous().mT if layout == "channels last" else restride(x, layout)
    inputs = [x, torch.randn(shape[1], width).to(device), torch.randn(shape[1]).to(device) if biased else None]
    ours = partial(ops.causal_conv1d, activation=activation, backend=backend)
    assert_as_exact_as_pytorch(ours, partial(textbook, activation=activation), inputs)


@given(
    case=st.tuples(
        st.tuples(st.integers(1, 3), st.integers(1, 40), st.integers(1, 70)),
        st.integers(2, 4),
        st.sampled_from([torch.float32, torch.bfloat16, torch.float16]),
        st.sampled_from([*LAYOUTS, "channels last"]),
        st.booleans(),
        st.sampled_from([None, "silu"]),
    )
)
@example(case=((1, 9, 1030), 4, torch.float32, "dense", True, "silu"))
def test_native_over_shapes_strides_and_dtypes(native, case):
    check(native, "native", *case)


@pytest.mark.parametrize("width", [2, 3, 4])
def test_reference(width):
    check("cpu", "reference", (2, 5, 11), width, torch.float32, "dense", True, "swish")


def packed_textbook(x, weight, bias, seq_idx):
    """Each sequence alone."""
    y = torch.zeros_like(x)
    for number in seq_idx[seq_idx >= 0].unique():
        own = (seq_idx == number)[:, None]
        y = y + own * textbook(own * x, weight, bias, "silu")
    return y


def check_packed(device, backend, shape, dtype):
    seq_idx = (torch.rand(shape[0], shape[2]) < 0.3).cumsum(1).remainder(4).sub(1).to(device)
    inputs = [
        torch.randn(shape).to(device, dtype),
        torch.randn(shape[1], 4).to(device),
        torch.randn(shape[1]).to(device),
    ]
    ours = partial(ops.causal_conv1d, seq_idx=seq_idx, activation="silu", backend=backend)
    assert_as_exact_as_pytorch(ours, partial(packed_textbook, seq_idx=seq_idx), inputs)


@pytest.mark.parametrize(("shape", "dtype"), [((2, 19, 37), torch.float32), ((1, 3, 530), torch.bfloat16)])
def test_native_packed_sequences(native, shape, dtype):
    check_packed(native, "native", shape, dtype)


def test_reference_packed_sequences():
    check_packed("cpu", "reference", (2, 5, 21), torch.float32)


def test_chunks_chain_through_their_final_states():
    def chunked(x, weight):
        state, outputs = None, []
        for part in x.split([1, 1, 0, 6, 2], 2):
            y, state = ops.causal_conv1d(part, weight, initial_states=state, return_final_states=True)
            outputs.append(y)
        return torch.cat(outputs, 2)

    assert_as_exact_as_pytorch(chunked, lambda *x: textbook(*x, None, None), [torch.randn(2, 3, 10), torch.randn(3, 4)])
    x, out = torch.randn(2, 3, 5), torch.empty(2, 3, 2)
    assert ops.causal_conv1d(x, torch.randn(3, 3), None, None, None, True, out)[1] is out and out.equal(x[..., 3:])


@pytest.mark.parametrize(
    "options",
    [
        {"seq_idx": torch.zeros(1, 5, dtype=torch.int32)},
        {"initial_states": torch.zeros(1)},
        {"return_final_states": True, "seq_idx": torch.zeros(1, 4, dtype=torch.int32)},
        {"activation": "relu"},
    ],
)
def test_bad_arguments_are_named(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        ops.causal_conv1d(torch.zeros(1, 3, 4), torch.zeros(3, 4), **options)


def test_a_wide_filter_is_refused():
    with pytest.raises(ValueError, match="weight: expected a width of 2 to 4"):
        ops.causal_conv1d(torch.zeros(1, 3, 4), torch.zeros(3, 5))
