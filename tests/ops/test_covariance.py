import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

from ckpd_fast import ops
from ckpd_fast.ops.covariance.op import accumulate_cross
from ckpd_fast.ops.probe import relative_error
from tests.compare import LAYOUTS, restride

CASES = st.tuples(
    st.tuples(st.integers(1, 3), st.integers(0, 90), st.integers(1, 150)),
    st.sampled_from([torch.float32, torch.bfloat16, torch.float16]),
    st.sampled_from(LAYOUTS),
    st.booleans(),
)


def check(device, backend, shape, dtype, layout, scaled):
    """Both forms, into sums that are not zero."""
    torch.manual_seed(0)
    x, y = (restride(torch.randn(*shape[:2], d).to(device, dtype), layout) for d in (shape[2], -(-shape[2] // 3)))
    scale, before = torch.rand(shape[0], device=device) + 0.5 if scaled else None, x.clone()
    for left in (x, y):
        start = torch.randn(left.shape[2], shape[2], device=device)
        out, sumsq = restride(start.clone(), layout), torch.ones((), device=device)
        if left is x:
            ops.accumulate_covariance(out, x, scale=scale, backend=backend)
        else:
            accumulate_cross(out, sumsq, y, x, scale=scale, backend=backend)
        weights = scale.double().square() if scaled else x.new_ones(len(x), dtype=torch.float64)
        exact = start + torch.einsum("i,ito,itd->od", weights, left.double(), x.double())
        plain = start + torch.einsum("i,ito,itd->od", weights.float(), left.float(), x.float())
        assert relative_error(out, exact) <= 2 * relative_error(plain, exact) + 4e-6
    assert relative_error(sumsq, 1 + weights @ x.double().square().sum((1, 2))) < 1e-5
    assert torch.equal(x, before)


@pytest.mark.parametrize("native", ["portable", "avx2", "avx512"], indirect=True)
@given(case=CASES)
@example(case=((2, 700, 7), torch.bfloat16, "dense", False))
@example(case=((2, 300, 144), torch.float32, "dense", False))
@example(case=((2, 300, 530), torch.float32, "dense", True))
def test_native_over_shapes_strides_and_dtypes(native, case):
    check(native, "native", *case)


@settings(max_examples=10)
@given(case=CASES)
@example(case=((3, 360, 260), torch.float16, "dense", False))  # several tiles, and split rows
@example(case=((1, 1100, 7), torch.float16, "dense", False))  # more rows than one run
@example(case=((3, 260, 7), torch.float32, "sliced", True))
def test_triton_over_shapes_strides_and_dtypes(triton_device, case):
    shape, dtype, *rest = case
    # The interpreter gets bfloat16 wrong.
    dtype = torch.float16 if dtype == torch.bfloat16 and triton_device.type == "cpu" else dtype
    check(triton_device, "triton", shape, dtype, *rest)


@pytest.mark.parametrize("scaled", [False, True])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_auto(device, layout, scaled):
    check(device, "auto", (3, 50, 40), torch.float32, layout, scaled)


@pytest.mark.gpu
@pytest.mark.hardware
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_a_long_sum_on_tensor_cores_does_not_come_out_low(dtype):
    x, cov = torch.rand(1 << 20, 128, device="cuda").to(dtype), torch.zeros(128, 128, device="cuda")
    ops.accumulate_covariance(cov, x)
    assert relative_error(cov, x.double().T @ x.double()) < 1e-5


def test_triton_with_a_whole_wave_of_tiles_and_some_left_over(triton_device, monkeypatch):
    from ckpd_fast.kernels import covariance

    monkeypatch.setattr(covariance, "processors", lambda _: 4)
    monkeypatch.setattr(covariance, "_plan", covariance._plan.__wrapped__)
    check(triton_device, "triton", (1, 1100, 300), torch.float16, "dense", False)


def test_triton_with_more_rows_than_are_cut_into_parts_at_a_time(triton_device, monkeypatch):
    monkeypatch.setattr("ckpd_fast.kernels.covariance._MOST_VALUES_IN_PARTS", 9 * 50)
    check(triton_device, "triton", (3, 40, 9), torch.float32, "dense", True)


def test_reference(device):
    check(device, "reference", (3, 20, 9), torch.float32, "dense", True)


@pytest.mark.parametrize("backend", ["auto", "reference"])
@pytest.mark.parametrize("autocast", [False, True])
def test_fp16_does_not_overflow(device, backend, autocast):
    cov = torch.zeros(8, 8, device=device)
    with torch.autocast(device.type, torch.float16, enabled=autocast):
        ops.accumulate_covariance(cov, torch.full((4096, 8), 300.0, device=device).half(), backend=backend)
    torch.testing.assert_close(cov, torch.full_like(cov, 4096 * 300.0**2), rtol=1e-4, atol=0)


@pytest.mark.parametrize(
    ("cov", "error", "message"),
    [
        (torch.zeros(4, 4).half(), TypeError, "cov: expected float32"),
        (torch.zeros(5, 5), ValueError, "cov: expected shape"),
        (torch.zeros(4).expand(4, 4), ValueError, "cov: is an expanded view"),
        (torch.zeros(4, 4, device="meta"), ValueError, "cov: is on meta"),
    ],
)
def test_bad_arguments_are_named(cov, error, message):
    with pytest.raises(error, match=message):
        ops.accumulate_covariance(cov, torch.zeros(3, 4))
