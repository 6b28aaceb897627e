"""The int8 linear layer: near the float64 layer, equal to its reference's rounding, and safe for any input."""

import gc

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from ckpd_fast import ops
from ckpd_fast.ops.bridges import libraries
from ckpd_fast.ops.int8 import native, op, packing, reference
from tests.ops.conftest import CPU_BUILD

CPU = torch.device("cpu")


@pytest.fixture(params=native.INSTRUCTION_SETS)
def kernels(request, monkeypatch):
    """Points `backend="native"` at each instruction set in turn."""
    library = libraries.load(CPU_BUILD, CPU) if CPU_BUILD else libraries.library(CPU)
    monkeypatch.setattr(libraries, "_open", lambda device: library)
    if request.param not in native.instruction_sets():
        pytest.skip(f"this processor, or PyTorch here, lacks {request.param}")
    monkeypatch.setattr(native, "instruction_sets", lambda: (request.param,))


def error(found, exact):
    return float(((found.double() - exact).norm() / exact.norm()).detach())


def layer(rows, d_in, d_out, rank):
    x, weight, bias = torch.randn(rows, d_in) + torch.randn(d_in), torch.randn(d_out, d_in), torch.randn(d_out)
    return x, weight, bias, *((torch.randn(d_out, rank), torch.randn(rank, d_in) / 8) if rank else (None, None))


def exact(x, weight, bias=None, b=None, a=None):
    y = x.double() @ (weight.double() if b is None else weight.double() + b.double() @ a.double()).T
    return y if bias is None else y + bias.double()


def with_gradients(function, x, weight, *trained):
    leaves = [None if t is None else t.clone().requires_grad_() for t in (x, *trained)]
    y = function(leaves[0], weight, *leaves[1:])
    upstream = torch.randn(y.shape, generator=torch.Generator().manual_seed(1)).to(y)
    return [y.detach(), *torch.autograd.grad(y, [t for t in leaves if t is not None], upstream)]


@pytest.mark.parametrize("shape", [(200, 384, 96, 16), (33, 100, 210, 40), (450, 64, 64, 0)])
def test_native_output_and_gradients_are_near_float64(kernels, shape):
    tensors = layer(*shape)
    statistics = {"mean": tensors[0].mean(0), "std": tensors[0].std(0)}
    found = with_gradients(lambda *t: ops.int8_linear(*t, **statistics, backend="native"), *tensors)
    errors = list(map(error, found, with_gradients(exact, *tensors)))
    assert all(1e-3 < e < 1.2e-2 for e in errors[:2])
    assert max(errors[2:]) < 1e-6  # those of the bias, B and A pass through no rounding


@given(st.integers(1, 210), st.integers(1, 140), st.integers(1, 100), st.sampled_from([0, 1, 8, 19]), st.booleans())
def test_native_rounds_as_the_reference_does(kernels, rows, d_in, d_out, rank, transposed):
    torch.manual_seed(0)
    x, *others = (
        t.T.contiguous().T if transposed and t is not None and t.ndim == 2 else t
        for t in layer(rows, d_in, d_out, rank)
    )
    statistics = {"mean": torch.randn(d_in), "std": torch.rand(d_in)}
    found, expected = (ops.int8_linear(x, *others, **statistics, backend=name) for name in ("native", "reference"))
    # A value on the border between two integers may go to either, which moves one row or column a little.
    apart = (found - expected).abs() > 1e-5 * expected.abs().max()
    assert apart.sum() <= 2 * max(rows, d_out) and error(found, expected.double()) < 3e-3


def signs(rows, columns):
    return torch.randint(2, (rows, columns)) * 2.0 - 1


@pytest.mark.parametrize("pattern", ["constant", "signs", "pairs", "one group", "gaussian"])
def test_native_sums_do_not_overflow_when_inputs_line_up_with_weights(kernels, pattern):
    channel = torch.arange(4096)
    weight = {
        "constant": torch.ones(40, 4096),
        "signs": signs(40, 4096),
        "pairs": (channel % 32 < 2) * signs(40, 1),
        "one group": (channel % 4 < 2) * signs(40, 4096),
        "gaussian": torch.randn(40, 4096),
    }[pattern]
    x = torch.cat([weight, -weight])
    found = ops.int8_linear(x, weight, backend="native")
    assert error(found, exact(x, weight)) < 2.5e-2
    assert error(found, ops.int8_linear(x, weight, backend="reference").double()) < 1e-4


def test_the_limits_keep_every_group_within_16_bits():
    rows = torch.cat([signs(50, 256), torch.randn(50, 256), torch.rand(50, 256) + 5])
    (x, _), (w, _) = (reference.round_rows(rows, norm) for norm in (reference.INPUT_NORM, reference.WEIGHT_NORM))
    x, w = (t.view(-1, 8, 8, 2, 2) for t in (x, w))
    assert x.square().sum((2, 4)).max().sqrt() * w.square().sum((2, 4)).max().sqrt() < 2**15
    assert w.sum(4).abs().max() <= 128 and max(x.abs().max(), w.abs().max()) <= 127


@pytest.mark.parametrize("backend", ["native", "reference"])
class TestAwkwardInputs:
    def test_statistics_protect_the_others_from_an_outlier_channel(self, backend):
        x, weight = torch.randn(300, 128), torch.randn(64, 128)
        x[:, 3], x[:, 7], weight[:, [3, 7]] = 1e4 + x[:, 3], 300 * x[:, 7], weight[:, [3, 7]] / 300
        scaled = ops.int8_linear(x, weight, mean=x.mean(0), std=x.std(0), backend=backend)
        varying = exact(x - x.mean(0), weight).norm()
        assert (scaled - exact(x, weight)).norm() < 0.05 * varying
        assert (ops.int8_linear(x, weight, backend=backend) - exact(x, weight)).norm() > 0.3 * varying

    @pytest.mark.parametrize("size", [1e-25, 1e-6, 1e6, 1e30])
    def test_inputs_far_from_the_calibrated_size_do_not_saturate(self, backend, size):
        x, weight = size * torch.randn(20, 128), torch.randn(64, 128)
        x[::2, 5] *= 1000
        std = torch.ones(128).index_fill(0, torch.tensor([5]), 0)
        found = ops.int8_linear(x, weight, std=std, backend=backend)
        assert max(map(error, found, exact(x, weight))) < 5e-2

    def test_zeros_give_the_bias(self, backend):
        x, weight, bias, _, _ = layer(5, 70, 30, 0)
        assert torch.equal(ops.int8_linear(0 * x, weight, bias, backend=backend), bias.expand(5, -1))
        zeros = {"mean": torch.zeros(70), "std": torch.zeros(70)}
        assert torch.equal(ops.int8_linear(x, 0 * weight, bias, **zeros, backend=backend), bias.expand(5, -1))

    @pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
    @pytest.mark.parametrize("channel", [0, 69])
    def test_a_value_that_is_not_finite_spoils_its_own_row_alone(self, backend, value, channel):
        x, weight, *_ = layer(9, 70, 30, 0)
        clean = ops.int8_linear(x, weight, backend=backend)
        x[4, channel] = value
        found = ops.int8_linear(x, weight, backend=backend)
        assert found[4].isnan().all() and torch.equal(found[:4], clean[:4]) and torch.equal(found[5:], clean[5:])
        weight[2, channel] = value
        assert ops.int8_linear(x, weight, backend=backend)[:, 2].isnan().all()

    def test_no_rows(self, backend):
        _, *others = layer(1, 16, 8, 2)
        assert ops.int8_linear(torch.empty(3, 0, 16), *others, backend=backend).shape == (3, 0, 8)


def test_native_rows_do_not_depend_on_their_batch_or_the_threads(kernels):
    x, *others = layer(700, 200, 170, 8)
    threads = torch.get_num_threads()
    try:
        torch.set_num_threads(1)
        whole = ops.int8_linear(x, *others, backend="native")
        torch.set_num_threads(3)
        for rows in (slice(None), slice(5, 6), slice(11, 240)):
            assert torch.equal(ops.int8_linear(x[rows], others[0].clone(), *others[1:], backend="native"), whole[rows])
    finally:
        torch.set_num_threads(threads)


def fused_step(weight):
    parameter = torch.nn.Parameter(weight)
    parameter.grad = torch.zeros_like(weight).index_fill(0, torch.arange(3, 18), 1)
    torch.optim.SGD([parameter], lr=1, fused=True).step()


WRITES = {
    "in place": lambda w: w.mul_(2),
    "one row": lambda w: w.data[7].neg_(),
    "one value": lambda w: w.data[-1, -1].add_(0.5),
    "rows swapped": lambda w: w.data.copy_(w.flip(0)),
    "columns swapped": lambda w: w.data.copy_(w.roll(8, 1)),
    "numpy": lambda w: w.numpy()[5, 3:9].fill(0),
    "fused optimiser": fused_step,
}


@pytest.mark.parametrize("write", WRITES)
@pytest.mark.parametrize("view", [lambda w: w, lambda w: w.T, lambda w: w[2:, 3:], lambda w: w[:, ::2]])
def test_native_packs_a_changed_weight_again(kernels, write, view):
    weight = view(torch.randn(45, 67))
    x = torch.randn(20, weight.shape[1])
    before = with_gradients(ops.int8_linear, x, weight)
    WRITES[write](weight)
    found, expected = (with_gradients(ops.int8_linear, x, w) for w in (weight, weight.clone()))
    assert all(map(torch.equal, found, expected)) and not any(map(torch.equal, found, before))


def test_the_checksum_of_a_large_weight_sees_both_ends_on_any_number_of_threads():
    weight, threads, sums = torch.randn(100_003), torch.get_num_threads(), []
    try:
        for count, place in ((1, None), (3, None), (3, 0), (3, 50_000), (3, -1)):
            torch.set_num_threads(count)
            weight[place or 0] += place is not None
            sums.append(native._checksum(weight.data_ptr(), weight.nbytes))
    finally:
        torch.set_num_threads(threads)
    assert sums[0] == sums[1] and len(set(sums)) == 4


CHANGES = {
    "as calibrated": lambda x: (x, x.mean(0)),
    "faint": lambda x: (x / 1000, x.mean(0) / 1000),
    "loud": lambda x: (x * 1000, x.mean(0) * 1000),
    "negated": lambda x: (-x, -x.mean(0)),
    "shifted": lambda x: (x + 100, x.mean(0) + 100),
    "shifted by row": lambda x: (x + (shift := 100 * torch.randn(len(x), 1)), x.mean(0) + shift),
    "scaled by row": lambda x: (x * (scale := 10 ** (3 * torch.randn(len(x), 1))), x.mean(0) * scale),
    "shifted by channel": lambda x: (x + (shift := 100 * torch.randn(x.shape[1])), x.mean(0) + shift),
}


@pytest.mark.parametrize("backend", ["native", "reference"])
@pytest.mark.parametrize("change", CHANGES)
def test_native_error_is_the_usual_one_at_any_scale_and_shift(kernels, change, backend):
    usual, weight, _, b, a = layer(64, 200, 96, 4)
    usual += 5 * torch.randn(200)
    x, offset = CHANGES[change](usual)
    # Beside another sequence, which is as calibrated.
    found = ops.int8_linear(
        torch.stack([usual, x]), weight, None, b, a, mean=usual.mean(0), std=usual.std(0), backend=backend
    )
    assert ((found[1] - exact(x, weight, None, b, a)).norm(dim=1) < 2e-2 * exact(x - offset, weight).norm(dim=1)).all()
    assert (found[0] - exact(usual, weight, None, b, a)).norm() > 1e-3 * exact(usual - usual.mean(0), weight).norm()


@pytest.mark.parametrize("backend", ["native", "reference", "float"])
@pytest.mark.parametrize("shape", [(70, 96, 64, 16), (33, 45, 51, 3)])
def test_native_dropout_masks_the_input_of_a_alone(kernels, shape, backend):
    tensors = layer(*shape)
    keep = torch.rand(tensors[0].shape) < 0.7

    def masked(x, weight, bias, b, a):
        return exact(x, weight, bias) + exact(x * keep, b.double() @ a.double())

    found = with_gradients(lambda *t: ops.int8_linear(*t, keep=keep, backend=backend), *tensors)
    errors = list(map(error, found, with_gradients(masked, *tensors)))
    assert max(errors[:2]) < 1.5e-2 and max(errors[2:]) < 1e-6


@pytest.mark.parametrize("live", [0, 3, 30])
def test_rows_without_a_gradient_are_left_out_and_change_nothing(monkeypatch, live):
    x, weight, bias, b, a = layer(60, 48, 40, 4)
    upstream, keep = torch.randn(60, 40), torch.rand(3, 20, 48) < 0.8
    upstream[torch.randperm(60)[live:]], upstream[:, 0] = 0, 0  # a zero in one column does not make a row empty

    def gradients():
        leaves = [t.clone().requires_grad_() for t in (x.view(3, 20, 48), bias, b, a)]
        y = ops.int8_linear(leaves[0], weight, *leaves[1:], start=(b / 2, a / 3), keep=keep)
        return torch.autograd.grad(y, leaves, upstream.view_as(y))

    with torch.no_grad():
        assert len(op._rows_with_gradient(upstream)) == live
    found = gradients()
    monkeypatch.setattr(op, "_rows_with_gradient", lambda rows: None)
    torch.testing.assert_close(found, gradients(), rtol=1e-5, atol=1e-4)


def test_the_first_token_can_be_exact():
    x, *others = layer(60, 64, 32, 4)
    found, expected = ops.int8_linear(x.view(3, 20, 64), *others, exact_first=True), exact(x, *others).view(3, 20, 32)
    assert error(found[:, 0], expected[:, 0]) < 1e-6 and 1e-3 < error(found[:, 1:], expected[:, 1:]) < 2e-2


def test_a_weight_is_packed_once_and_freed_with_it(monkeypatch):
    x, weight, *_ = layer(20, 64, 32, 0)
    gc.collect()
    before, packs, pack = len(packing._PACKED), [], native._pack
    monkeypatch.setattr(native, "_pack", lambda *tensors: packs.append(1) or pack(*tensors))
    for _ in range(3):
        ops.int8_linear(x.requires_grad_(), weight, backend="native").sum().backward()
    assert len(packs) == 2 and len(packing._PACKED) == before + 1
    del weight
    gc.collect()
    assert len(packing._PACKED) == before


def test_a_weight_that_trains_is_applied_exactly_and_that_is_said():
    x, weight, *_ = layer(20, 64, 32, 0)
    ops.int8_linear(x, weight.requires_grad_()).sum().backward()
    assert error(weight.grad, x.double().sum(0).expand(32, -1)) < 1e-6
    choice = ops.last_choices()["int8_linear"]
    assert choice.backend == "float" and "needs a gradient" in choice.reason
    with pytest.raises(ValueError, match="needs a gradient"):
        ops.int8_linear(x, weight, backend="native")
    with ops.reference_only():
        assert error(ops.int8_linear(x, weight), exact(x, weight)) < 1e-6


@pytest.mark.gpu
def test_a_gpu_takes_the_float_path():
    tensors = layer(200, 64, 32, 8)
    found = ops.int8_linear(*(t.cuda() for t in tensors))
    assert ops.last_choices()["int8_linear"].backend == "float" and error(found.cpu(), exact(*tensors)) < 1e-3


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_and_autocast(dtype):
    tensors = layer(40, 64, 32, 4)
    found = with_gradients(ops.int8_linear, *(t.to(dtype) for t in tensors))
    assert {t.dtype for t in found} == {dtype} and max(map(error, found, with_gradients(exact, *tensors))) < 2e-2
    with torch.autocast("cpu", dtype):
        assert ops.int8_linear(*tensors).dtype == dtype


def test_compiled_it_gives_the_eager_results():
    compiled = torch.compile(ops.int8_linear, fullgraph=True, dynamic=True, backend="aot_eager")
    for rows, rank in ((40, 4), (17, 4), (9, 0)):
        tensors = layer(rows, 64, 32, rank)
        torch.testing.assert_close(with_gradients(compiled, *tensors), with_gradients(ops.int8_linear, *tensors))


def test_second_derivatives_are_right_or_refused():
    x, weight, bias, b, a = layer(30, 64, 32, 4)

    def penalty(function):
        leaves = [t.clone().requires_grad_() for t in (x, b, a)]
        first = torch.autograd.grad(
            function(leaves[0], weight, bias, *leaves[1:]).square().sum(), leaves, create_graph=True
        )
        return torch.autograd.grad(sum(t.square().sum() for t in first), leaves)

    assert max(map(error, penalty(ops.int8_linear), [t.double() for t in penalty(exact)])) < 3e-2


def test_bad_arguments_are_named():
    x, weight, bias, b, a = layer(4, 16, 8, 2)
    for arguments, options, name in (
        ((x, weight.T), {}, "weight"),
        ((x, weight, bias[1:]), {}, "bias"),
        ((x, weight, bias, b), {}, "b and a"),
        ((x, weight, bias, b, a[:1]), {}, "a"),
        ((x, weight), {"std": bias}, "std"),
        ((x, weight), {"backend": "fast"}, "backend"),
    ):
        with pytest.raises(ValueError, match=f"^{name}:"):
            ops.int8_linear(*arguments, **options)
