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


@pytest.mark.parametrize(
    "options",
    [
        {"seq_idx": torch.zeros(1, 4)},
        {"initial_states": torch.zeros(1)},
        {"return_final_states": True},
        {"activation": "relu"},
    ],
)
def test_what_is_unsupported_is_refused_by_name(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        ops.causal_conv1d(torch.zeros(1, 3, 4), torch.zeros(3, 4), **options)


def test_a_wide_filter_is_refused():
    with pytest.raises(ValueError, match="weight: expected a width of 2 to 4"):
        ops.causal_conv1d(torch.zeros(1, 3, 4), torch.zeros(3, 5))
