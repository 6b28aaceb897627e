from functools import partial

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from ckpd_fast import ops
from tests.compare import LAYOUTS, assert_as_exact_as_pytorch, restride, results

DTYPES = st.sampled_from([torch.float32, torch.bfloat16, torch.float16])


def textbook(u, delta, A, B, C, D=None, z=None, delta_bias=None, delta_softplus=True, return_last_state=False):
    """The equations as written, with autograd for the gradients."""
    dtype, wide = u.dtype, A.dtype
    u, delta = u.to(wide), delta.to(wide) + (0 if delta_bias is None else delta_bias[:, None])
    delta = F.softplus(delta, threshold=60) if delta_softplus else delta

    def by_channel(x):
        if x.ndim == 2:
            return x[None, :, :, None].expand(-1, -1, -1, u.shape[2])
        x = x[:, None] if x.ndim == 3 else x
        return x.repeat_interleave(len(A) // x.shape[1], 1)

    B, C, h, ys = by_channel(B.to(wide)), by_channel(C.to(wide)), 0, []
    for step, x, b, c in zip(delta.unbind(2), u.unbind(2), B.unbind(3), C.unbind(3), strict=True):
        h = (step[..., None] * A).exp() * h + (step * x)[..., None] * b
        ys.append((h * c).sum(-1))
    y = torch.stack(ys, 2) + (0 if D is None else D[:, None] * u)
    y = (y if z is None else y * F.silu(z.to(wide))).to(dtype)
    return (y, h) if return_last_state else y


def textbook_2d(u, delta, A, B, C, D, bias):
    rows = torch.arange(u.shape[1] * u.shape[2], device=u.device)
    columns = rows.view(u.shape[1:3]).T.flatten()
    total, wide = 0, u.to(A.dtype)
    for k, order in enumerate((rows, columns, rows.flip(0), columns.flip(0))):
        x, step, b, c = (t.flatten(1, 2)[:, order].mT for t in (wide, delta[:, :, :, k], B[:, :, :, k], C[:, :, :, k]))
        total = total + textbook(x, step, A[k], b, c, D[k], None, bias[k]).mT[:, order.argsort()]
    return total.view(u.shape).to(u.dtype)


def sequence(batch=2, channels=6, length=9, states=5, groups=None, dtype=torch.float32, device="cpu"):
    weights = (batch, states, length) if groups is None else (batch, groups, states, length)
    u, delta, z = torch.randn(3, batch, channels, length).to(dtype)
    B, C = torch.randn(2, *weights).to(dtype)
    tensors = u, delta - 1, -torch.randn(channels, states).exp(), B, C, torch.randn(channels), z, torch.randn(channels)
    return [x.to(device, copy=True) for x in tensors]


def grid(batch=2, height=3, width=2, channels=5, states=4, dtype=torch.float32, device="cpu"):
    shapes = [(channels,), (4, channels), (4, states), (4, states)]
    u, delta, B, C = (torch.randn(batch, height, width, *shape).to(dtype) for shape in shapes)
    tensors = u, delta - 1, -torch.randn(4, channels, states).exp(), B, C, *torch.randn(2, 4, channels)
    return [x.to(device, copy=True) for x in tensors]


def check(inputs, backend="native", **options):
    options = {"delta_softplus": True} | options
    ours = partial(ops.selective_scan, backend=backend, **options)
    assert_as_exact_as_pytorch(ours, partial(textbook, **options), inputs)


@given(
    shape=st.tuples(st.integers(1, 3), st.integers(2, 20), st.integers(2, 37), st.sampled_from([2, 5, 16, 40, 70])),
    groups=st.sampled_from([None, 1, 2]),
    dtype=DTYPES,
    layout=st.sampled_from(LAYOUTS),
    absent=st.sets(st.sampled_from([5, 6, 7])),
    last=st.booleans(),
)
def test_native_over_shapes_strides_and_dtypes(native, shape, groups, dtype, layout, absent, last):
    torch.manual_seed(0)
    batch, half, length, states = shape
    inputs = sequence(batch, 2 * half, length, states, groups, dtype, native)
    check([None if i in absent else restride(x, layout) for i, x in enumerate(inputs)], return_last_state=last)


@given(
    shape=st.tuples(*(st.integers(1, most) for most in (2, 5, 5)), st.integers(3, 37), st.sampled_from([3, 16, 70])),
    dtype=DTYPES,
    layout=st.sampled_from(LAYOUTS),
)
def test_native_grid_over_shapes_strides_and_dtypes(native, shape, dtype, layout):
    torch.manual_seed(0)
    inputs = [restride(x, layout) for x in grid(*shape, dtype, native)]
    assert_as_exact_as_pytorch(partial(ops.selective_scan_2d, backend="native"), textbook_2d, inputs)


@pytest.mark.parametrize(("states", "length"), [(1, 1), (17, 1), (256, 20), (257, 9), (16, 300)])
def test_native_at_tile_edges(native, states, length):
    check(sequence(1, 7, length, states, device=native), return_last_state=True)


@pytest.mark.parametrize(("states", "length"), [(16, 100), (5, 77), (20, 70), (70, 65)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_native_carries_slow_states_through_a_long_sequence(native, states, length, dtype):
    """A GPU cuts so small a problem into segments. The decay is slow, so that each one feels all before it."""
    inputs = sequence(1, 6, length, states, 2, dtype, native)
    inputs[2] /= 100

    def from_a_state(first, *x, backend):
        return ops.selective_scan(*x, True, True, initial_state=first, backend=backend)

    first = torch.randn(1, 6, states, device=native)
    ours, plain = (partial(from_a_state, backend=backend) for backend in ("native", "reference"))
    assert_as_exact_as_pytorch(ours, plain, [first, *inputs])


def test_native_with_extreme_logits(native):
    inputs = sequence(device=native)
    inputs[1] = 100 * inputs[1].sign()
    check(inputs)


def test_native_without_softplus(native):
    inputs = sequence(device=native)
    inputs[1], inputs[7] = inputs[1].abs(), None
    check(inputs, delta_softplus=False)


def test_native_state_is_fp32_for_half_inputs_near_100(native):
    u, delta, A, B, C, *_ = sequence(dtype=torch.float16, device=native)
    inputs = u + 100, delta + 100, A, B + 100, C * 1e-4
    y, state = ops.selective_scan(*inputs, return_last_state=True, backend="native")
    exact_y, exact_state = textbook(*(x.double() for x in inputs), delta_softplus=False, return_last_state=True)
    assert state.dtype == torch.float32 and state.abs().max() > 65504
    torch.testing.assert_close(state.double(), exact_state, rtol=1e-5, atol=0)
    torch.testing.assert_close(y.double(), exact_y, rtol=1e-3, atol=1e-2)


def test_native_takes_the_zero_stride_gradient_of_a_sum(native):
    inputs = [x.requires_grad_() for x in sequence(device=native)]
    ours = torch.autograd.grad(ops.selective_scan(*inputs, True, backend="native").sum(), inputs)
    torch.testing.assert_close(ours, torch.autograd.grad(textbook(*inputs).sum(), inputs), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("on_grid", [True, False])
def test_native_deterministic_mode_repeats_exactly(native, on_grid):
    inputs = grid(3, 3, 3, 70, 40, device=native) if on_grid else sequence(2, 70, 36, 16, device=native)
    op = partial(
        ops.selective_scan_2d if on_grid else partial(ops.selective_scan, delta_softplus=True), backend="native"
    )
    usual = results(op, inputs)
    torch.use_deterministic_algorithms(True)  # this also fills new buffers with NaN
    try:
        first, second = results(op, inputs), results(op, inputs)
    finally:
        torch.use_deterministic_algorithms(False)
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    torch.testing.assert_close(first, usual, rtol=1e-4, atol=1e-3)


@pytest.mark.parametrize("groups", [None, 3])
def test_reference(device, groups):
    check(sequence(groups=groups, device=device), "reference", return_last_state=True)
    op = partial(ops.selective_scan_2d, backend="reference")
    assert_as_exact_as_pytorch(op, textbook_2d, grid(device=device))


@pytest.mark.parametrize("fixed", [(3,), (4,), (3, 4)])
def test_fixed_b_and_c(device, fixed):
    inputs = sequence(groups=2, device=device)
    check([torch.randn(6, 5, device=device) if i in fixed else x for i, x in enumerate(inputs)], "auto")


@pytest.mark.parametrize("empty", ["batch", "length"])
def test_empty_input(device, empty):
    inputs = sequence(**{empty: 0}, device=device)
    y, du, _, dA, *_ = results(ops.selective_scan, inputs)
    assert y.shape == du.shape == inputs[0].shape and not dA.any()


def test_nothing_of_the_size_of_all_states_is_kept():
    inputs, kept = [x.requires_grad_() for x in sequence(2, 32, 64, 32)], []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: kept.append(x.numel()) or x, lambda x: x):
        ops.selective_scan(*inputs, True)
    assert max(kept) == inputs[0].numel()


@pytest.mark.parametrize(
    ("index", "value", "error", "message"),
    [
        (1, torch.zeros(2, 6, 8), ValueError, "delta: expected shape"),
        (2, torch.zeros(6, 5, dtype=torch.complex64), TypeError, "A: .*complex"),
        (2, torch.zeros(6, 0), ValueError, "A: expected at least one state"),
        (3, torch.zeros(2, 4, 5, 9), ValueError, "B: 4 groups do not divide 6"),
        (4, torch.zeros(2, 5, 9, device="meta"), ValueError, "C: is on meta"),
        (5, [1.0] * 6, TypeError, "D: expected a tensor"),
    ],
)
def test_bad_arguments_are_named(index, value, error, message):
    inputs = sequence()
    inputs[index] = value
    with pytest.raises(error, match=message):
        ops.selective_scan(*inputs)
