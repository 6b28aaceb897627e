"""One op on given shapes: checked against float64, then timed in turns with its peers."""

import re
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ckpd_fast.measure.environment import describe
from ckpd_fast.measure.op_workloads import WORKLOADS, Workload
from ckpd_fast.measure.timing import Contender, race
from ckpd_fast.ops.backends import REFERENCE, Unavailable, recording
from ckpd_fast.ops.probe import relative_error
from ckpd_fast.ops.selfcheck import TOLERANCES, matmul_error
from ckpd_fast.seeds import seeded

_DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}
_DTYPES |= dict(zip(("fp32", "bf16", "fp16"), _DTYPES.values(), strict=True))
_WITH_MAMBA = ("selective_scan", "causal_conv1d")


def run(
    op: str, shapes: Sequence[str], dtype: str, backward: bool, rounds: int, device: torch.device
) -> dict[str, Any]:
    work = WORKLOADS.find("OP", op)
    if dtype not in _DTYPES:
        raise ValueError(f"--dtype: expected one of {', '.join(_DTYPES)}, got {dtype!r}")
    every = [parse_sizes(op, work, text) for text in shapes] or [dict(work.sizes)]
    cases = [_case(op, work, sizes, _DTYPES[dtype], backward, rounds, device) for sizes in every]
    header = {"kind": "op", "op": op, "dtype": str(_DTYPES[dtype]).removeprefix("torch."), **describe(device)}
    return header | {"cases": cases}


def parse_sizes(op: str, work: Workload, text: str) -> dict[str, int]:
    parts = re.split(r"\s*[xX×,]\s*|\s+", text.strip())
    if len(parts) != len(work.sizes) or not all(part.isdecimal() and int(part) for part in parts):
        names, example = " x ".join(work.sizes), "x".join(map(str, work.sizes.values()))
        raise ValueError(f"--shape: {op} takes {names}, each above 0, such as {example}; got {text!r}")
    return dict(zip(work.sizes, map(int, parts), strict=True))


def make_inputs(work: Workload, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> list[Tensor]:
    try:
        with seeded("bench", device=device), device:
            return work.inputs(dtype, *shape)
    except RuntimeError as failure:
        raise ValueError(f"--shape: inputs of {'x'.join(map(str, shape))} do not fit in memory") from failure


def tolerance(work: Workload, dtype: torch.dtype, device: torch.device) -> float:
    """For a result in `dtype`."""
    return max(TOLERANCES.get(dtype, TOLERANCES[torch.bfloat16]), 8 * matmul_error(device), work.rounding)


def _case(
    op: str,
    work: Workload,
    sizes: dict[str, int],
    dtype: torch.dtype,
    backward: bool,
    rounds: int,
    device: torch.device,
) -> dict[str, Any]:
    inputs = make_inputs(work, tuple(sizes.values()), dtype, device)
    exact = work.call(*(x.double() for x in inputs), backend=REFERENCE)
    with recording() as choices:
        error = relative_error(work.call(*(x.clone() for x in inputs), backend="auto"), exact)
    if not error <= tolerance(work, dtype, device):
        raise ValueError(f"{op} is off by {error:.1e} at {sizes}, so nothing was timed; run ckpd doctor")
    leaves = [x.requires_grad_() for x in inputs[work.differentiable]] if backward else []
    grad = torch.randn_like(exact, dtype=dtype)
    del exact

    def passes(call: Callable[..., Tensor]) -> object:
        return torch.autograd.grad(call(*inputs), leaves, grad) if leaves else call(*inputs)

    calls = {"ours": partial(work.call, backend="auto"), "our PyTorch reference": partial(work.call, backend=REFERENCE)}
    calls |= work.peers  # type: ignore[arg-type]
    if op in _WITH_MAMBA:
        calls["mamba-ssm's kernel"] = partial(work.call, backend="mamba")
    contenders = {}
    for name, call in calls.items():
        contender = Contender(partial(passes, call), device)
        try:
            contender.start()
        except Unavailable:
            continue
        contenders[name] = contender
    race(contenders.values(), rounds)
    return {
        "shape": sizes,
        "passes": "forward and backward" if leaves else "forward",
        "backend": ", ".join(dict.fromkeys(choice.backend for choice in choices.values())),
        "error": error,
        "ours": contenders.pop("ours").record(),
        "peers": {name: contender.record() for name, contender in contenders.items()},
    }
