"""Carried states: scans in chunks, and the two decoding steps, against one pass over the whole sequence."""

from functools import partial

import pytest
import torch

from ckpd_fast import ops
from ckpd_fast.ops.probe import relative_error
from tests.compare import FLOORS, LAYOUTS, assert_as_exact_as_pytorch, restride
from tests.ops import test_conv, test_scan

DTYPES = [torch.float32, torch.bfloat16, torch.float16]


def sequence(device, channels, states, length, dtype=torch.float32, groups=()):
    (u, delta, z), (B, C) = torch.randn(3, 2, channels, length), torch.randn(2, 2, *groups, states, length)
    u, delta, B, C, z = (x.to(device, dtype) for x in (u, delta, B, C, z))
    A, (D, bias) = -torch.rand(channels, states, device=device), torch.randn(2, channels, device=device)
    return [u, delta, A, B, C, D, z, bias]


def cut(inputs, tokens):
    return [x[..., tokens] if x.ndim > 2 else x for x in inputs]


def chunked(*inputs, backend):
    state, outputs = None, []
    for tokens in (slice(0, 3), slice(3, 3), slice(3, 22), slice(22, None)):
        y, state = ops.selective_scan(*cut(inputs, tokens), True, True, initial_state=state, backend=backend)
        outputs.append(y)
    return torch.cat(outputs, 2), state


WHOLE = partial(test_scan.textbook, return_last_state=True)


@pytest.mark.parametrize(("channels", "states", "groups"), [(70, 5, ()), (6, 70, (2,))])
def test_native_scan_in_chunks(native, channels, states, groups):
    inputs = sequence(native, channels, states, 25, groups=groups)
    assert_as_exact_as_pytorch(partial(chunked, backend="native"), WHOLE, inputs)


def test_reference_scan_in_chunks():
    inputs = [x.double().requires_grad_() for x in sequence("cpu", 2, 2, 24)]
    assert torch.autograd.gradcheck(partial(chunked, backend="reference"), inputs, fast_mode=True)
    torch.testing.assert_close(chunked(*inputs, backend="reference"), WHOLE(*inputs))


def stepped(inputs, state, **options):
    steps = (ops.selective_state_update(state, *cut(inputs, t), True, **options) for t in range(inputs[0].shape[2]))
    return torch.stack(list(steps), 2), state


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", DTYPES)
def test_native_scan_steps(native, dtype, layout):
    inputs = [restride(x, layout) for x in sequence(native, 530 if layout == "dense" else 7, 19, 3, dtype)]
    state = restride(torch.zeros(2, *inputs[2].shape, device=native), layout)
    for found, exact in zip(
        stepped(inputs, state, backend="native"), WHOLE(*(x.double() for x in inputs)), strict=True
    ):
        assert relative_error(found, exact) <= FLOORS[found.dtype]


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", DTYPES)
def test_native_conv_steps(native, dtype, layout):
    channels, width = (530, 4) if layout == "dense" else (7, 2)
    x = restride(torch.randn(2, channels, 9).to(native, dtype), layout)
    weight, bias = torch.randn(channels, width, device=native), torch.randn(channels, device=native)
    state = restride(x.new_zeros(2, channels, 4), layout)
    y = [
        ops.causal_conv1d_update(part, state, weight, bias, "silu", backend="native") for part in x.split([1, 6, 2], 2)
    ]
    exact = test_conv.textbook(x.double(), weight.double(), bias.double(), "silu")
    assert relative_error(torch.cat(y, 2), exact) <= FLOORS[dtype] and state.equal(x[..., -4:])


def test_steps_that_autograd_records_have_right_gradients():
    inputs = sequence("cpu", 3, 2, 4)
    assert_as_exact_as_pytorch(lambda *x: stepped(x, x[2].new_zeros(2, 3, 2)), WHOLE, inputs)

    def convolved(x, weight):
        state = x.new_zeros(2, 3, 3)
        return torch.stack([ops.causal_conv1d_update(token, state, weight) for token in x.unbind(2)], 2)

    assert_as_exact_as_pytorch(convolved, lambda *x: test_conv.textbook(*x, None, None), [inputs[0], torch.randn(3, 4)])


@pytest.mark.parametrize("rows", [[3, 0], [-1, 0]])
@pytest.mark.parametrize("name", ["scan", "conv"])
def test_rows_of_a_pool(name, rows):
    inputs, weight, pool = cut(sequence("cpu", 3, 4, 1), 0), torch.randn(3, 4), torch.randn(5, 3, 4)

    def step(state, rows=None):
        if name == "scan":
            return ops.selective_state_update(state, *inputs, True, rows)
        return ops.causal_conv1d_update(inputs[0], state, weight, None, None, None, rows)

    expected_pool, own, live = pool.clone(), pool[rows], torch.tensor(rows) >= 0
    expected = step(own) * live[:, None]
    expected_pool[torch.tensor(rows)[live]] = own[live]
    torch.testing.assert_close((step(pool, torch.tensor(rows, dtype=torch.int32)), pool), (expected, expected_pool))
    for state, wrong, message in ((pool, torch.tensor([0, 5]), "has the row 5"), (pool, None, "expected shape")):
        with pytest.raises(ValueError, match=message):
            step(state, wrong)
    with pytest.raises(ValueError, match="expanded view"):
        step(pool[:1].expand(2, -1, -1))
    assert pool.equal(expected_pool)


def test_the_inner_functions_norms_are_rms_norms():
    """A norm forgets the scale of its input, and its weight scales C, in which the output is linear."""
    shapes = (2, 12, 9), (6, 1, 4), (6,), (12, 6), (6, 2), (7, 6)
    xz, taps, bias, x_proj, *rest = (torch.randn(shape, dtype=torch.float64) for shape in shapes)
    A, norms = -torch.rand(6, 5).double(), {"b_rms_weight": torch.rand(5), "dt_rms_weight": torch.rand(6)}

    def inner(scale, c):
        options = norms | {"c_rms_weight": torch.full((5,), c), "b_c_dt_rms_eps": 1e-30}
        return ops.mamba_inner_fn(xz, taps, bias, scale * x_proj, *rest, None, A, **options)

    torch.testing.assert_close(inner(7, 2.0), 2 * inner(1, 1.0))
