"""The standard that every kernel is held to."""

import torch

from ckpd_fast.ops.probe import relative_error

FLOORS = {torch.float32: 4e-6, torch.float16: 1e-3, torch.bfloat16: 8e-3}


def results(op, inputs, dtype=None):
    """The outputs, and each input's gradient under fixed weights."""
    leaves = [x if x is None else x.detach().to(dtype or x.dtype).requires_grad_() for x in inputs]
    outputs = op(*leaves)
    outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    # Multiples of 1/8 are the same in every dtype.
    weights = [(8 * torch.arange(y.numel()).cos()).round().div(8).view(y.shape).to(y) for y in outputs]
    return [*outputs, *torch.autograd.grad(outputs, [x for x in leaves if x is not None], weights)]


def assert_as_exact_as_pytorch(op, plain, inputs):
    """Against float64, each output and gradient errs by at most twice what `plain` does, plus one rounding's floor."""
    before = [x if x is None else x.clone() for x in inputs]
    every = zip(results(op, inputs), results(plain, inputs), results(plain, inputs, torch.float64), strict=True)
    for index, (ours, theirs, exact) in enumerate(every):
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype), index
        if exact.numel():
            assert relative_error(ours, exact) <= 2 * relative_error(theirs, exact) + FLOORS[ours.dtype], index
    torch.testing.assert_close(inputs, before, rtol=0, atol=0)


def restride(x, layout):
    """The same values in other memory. What lies between them is NaN."""
    if layout == "dense":
        return x
    if layout == "transposed":
        order = tuple(reversed(range(x.ndim)))
        return x.permute(order).contiguous().permute(order)
    padded = x.new_full((*x.shape[:-1], 2 * x.shape[-1] + 1), torch.nan)
    return (padded[..., 1::2] if layout == "sliced" else padded[..., 1 : 1 + x.shape[-1]]).copy_(x)


LAYOUTS = ("dense", "transposed", "sliced", "offset")
