"""Times every candidate of every decision that a workload meets, once it has been checked against float64."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import product

import torch
from torch import Tensor, randn

from ckpd_fast.measure import op_bench
from ckpd_fast.measure.op_workloads import WORKLOADS, Workload
from ckpd_fast.measure.timing import Contender, race
from ckpd_fast.ops import gemm, svd, tuning
from ckpd_fast.ops.backends import REFERENCE
from ckpd_fast.ops.covariance import accumulate_cross
from ckpd_fast.ops.probe import relative_error
from ckpd_fast.ops.selfcheck import OPS
from ckpd_fast.runtime import has_fast_bf16

_ROUNDS = 3
_LEAD = 1.03  # over the usual choice, below which a candidate's lead may be noise
_HOPELESS = 3  # times the fastest candidate's time, after one round

Shapes = Sequence[tuple[int, ...]]


@dataclass(frozen=True)
class Job:
    work: Workload
    decisions: tuple[str, ...]
    """Tiles before the routes that use them."""
    on_cpu: Shapes
    on_gpu: Shapes
    halves: bool = True
    """Whether it is also timed in bfloat16, where the device has that."""


@dataclass(frozen=True)
class Result:
    job: str
    shape: tuple[int, ...]
    entry: tuning.Entry
    default: str
    failures: dict[str, str]


def _cross(cross: Tensor, y: Tensor, x: Tensor, backend: str) -> Tensor:
    if cross.dtype == torch.float64:
        return cross + y.T @ x
    accumulate_cross(cross, cross.new_zeros(()), y, x, backend=backend)
    return cross


def _grams(_: torch.dtype, batch: int, side: int) -> list[Tensor]:
    halves = randn(batch, side, side, dtype=torch.float64)
    return [halves + halves.mT]


def _eigenvalues(grams: Tensor, backend: str) -> Tensor:
    return torch.linalg.eigvalsh(grams) if backend == REFERENCE else svd.eigenvalues(grams)


def _eigenvectors(grams: Tensor, backend: str) -> Tensor:
    """The projection on the leading sixth of the first matrix's, which their signs do not change."""
    count = -(-grams.shape[1] // 6)
    vectors = (torch.linalg.eigh(grams[0]) if backend == REFERENCE else svd.largest_eigenpairs(grams[0], count))[1]
    return vectors[:, -count:] @ vectors[:8, -count:].T


def _float64_product(x: Tensor, weight: Tensor, backend: str) -> Tensor:
    return x @ weight.T if backend == REFERENCE else svd.product(x, weight.T)


_LINEAR = Workload(
    {"tokens": 1024, "d_in": 768, "d_out": 768},
    lambda dtype, tokens, d_in, d_out: [randn(tokens, d_in).to(dtype), randn(d_out, d_in).to(dtype)],
    lambda x, weight, backend: gemm.linear(x, weight),
)
_CROSS = Workload(
    {"rows": 11820, "d_in": 3072, "d_out": 768},
    lambda dtype, rows, d_in, d_out: [torch.zeros(d_out, d_in), *(randn(rows, d).to(dtype) for d in (d_out, d_in))],
    _cross,
)
_SCAN = [f"scan {way} {what}" for what in ("tile", "segments") for way in ("forward", "backward")]
_LAYERS = [(768, 3072), (3072, 768)]


def _op(name: str) -> Workload:
    return WORKLOADS.find("OP", name)


JOBS = {
    "linear": Job(_LINEAR, ("linear",), list(product((128, 2048), (384, 3072), (384, 3072))), [], halves=False),
    "accumulate_covariance": Job(
        _op("accumulate_covariance"),
        ("covariance tile", "accumulate_covariance"),
        list(product((256, 2048), (384, 1536))),
        list(product((1024, 11820), (384, 768, 1536, 3072))),
    ),
    "accumulate_cross": Job(
        _CROSS,
        ("cross tile", "accumulate_cross"),
        [(rows, 1536, 384) for rows in (256, 2048)],
        [(rows, 4 * side, side) for rows in (1024, 11820) for side in (384, 768)],
    ),
    "adapter_linear": Job(
        _op("adapter_linear"),
        ("merge tile", "adapter kernel", "adapter order", "adapter_linear"),
        [(tokens, 768, 1536, rank) for tokens in (16, 256, 1024) for rank in (16, 128)],
        [(tokens, *layer, rank) for tokens in (16, 512, 6304) for layer in _LAYERS for rank in (16, 128)],
    ),
    "int8_linear": Job(
        _op("int8_linear"), ("int8_linear",), list(product((16, 1040), (384, 1536), (1536,))), [], halves=False
    ),
    "eigenvalues": Job(
        Workload({"matrices": 48, "side": 768}, _grams, _eigenvalues),
        ("eigenvalues",),
        [(1, side) for side in (192, 768, 1536)],
        [(2, 384), (12, 384), (48, 384), (2, 768), (12, 768), (48, 768), (24, 1280)],
        halves=False,
    ),
    "eigenvectors": Job(
        Workload({"matrices": 1, "side": 768}, _grams, _eigenvectors),
        ("eigenvectors",),
        [(1, side) for side in (192, 768, 1536)],
        [],
        halves=False,
    ),
    "float64_product": Job(
        replace(_LINEAR, call=_float64_product),
        ("float64 product",),
        [(768, 3072, 768), (768, 768, 128), (3072, 3072, 1536)],
        [],
        halves=False,
    ),
    "selective_scan": Job(
        _op("selective_scan"),
        (*_SCAN, "selective_scan"),
        [(2, 256, 196, 64), (2, 256, 512, 16)],
        [(32, 2048, 196, 256), (8, 2048, 512, 64), (8, 2048, 2048, 16), (1, 1536, 2048, 16)],
    ),
    "attention": Job(_op("attention"), ("attention",), [(8, 6, 64), (2, 6, 257), (1, 6, 1024)], [], halves=False),
    "causal_conv1d": Job(
        _op("causal_conv1d"), ("causal_conv1d",), [(2, 1536, 512, 4)], [(1, 1536, 512, 4), (8, 2048, 2048, 4)]
    ),
}


def tune(names: Sequence[str], shapes: Sequence[str], device: torch.device) -> Iterator[Result]:
    """Each job's results as they come: on the `shapes` typed, or else on its own."""
    if unknown := [name for name in names if name not in JOBS]:
        raise ValueError(f"OP: expected one of {', '.join(JOBS)}, got {unknown[0]!r}")
    if shapes and len(names) != 1:
        raise ValueError("--shape: name the one op that it is for")
    for name in names or JOBS:
        job = JOBS[name]
        typed = [tuple(op_bench.parse_sizes(name, job.work, text).values()) for text in shapes]
        dtypes = [torch.float32, *[torch.bfloat16] * (job.halves and has_fast_bf16(device))]
        for shape, dtype in product(typed or (job.on_gpu if device.type == "cuda" else job.on_cpu), dtypes):
            yield from _tune_case(name, job, shape, dtype, device)


def _tune_case(
    name: str, job: Job, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device
) -> Iterator[Result]:
    inputs = op_bench.make_inputs(job.work, shape, dtype, device)
    exact = _passes(job.work, [x.double() for x in inputs], REFERENCE)()
    tolerance = op_bench.tolerance(job.work, inputs[0].dtype if inputs[0].dtype != torch.float64 else dtype, device)

    def error() -> float:
        return max(map(relative_error, _passes(job.work, [x.clone() for x in inputs], "auto")(), exact))

    run = _passes(job.work, [x.clone() for x in inputs], "auto")
    run()  # on a GPU, the first call brings the op's own check, whose questions are not this workload's
    winners = dict[str, str]()
    for decision in job.decisions:
        # An earlier table may have chosen a route that never reaches the tiles.
        with tuning.forcing(_usual_backends(run) | winners), tuning.watching() as asked:
            run()
            if not (question := asked.get(decision)) or len(question.candidates) < 2:
                continue
            seconds, failures = _time(question, run, error, tolerance, device)
        if not seconds:
            raise ValueError(f"no candidate of {decision} passed at {shape}: {failures}; run ckpd doctor")
        winner = min(seconds, key=lambda each: seconds[each] / (_LEAD if each == question.default else 1))
        winners[decision] = winner
        entry = tuning.Entry(decision, question.dtype, question.sizes, winner, seconds)
        yield Result(name, shape, entry, question.default, failures)


def _usual_backends(run: Callable[[], object]) -> dict[str, str]:
    with tuning.watching() as asked:
        run()
    return {decision: question.default for decision, question in asked.items() if decision in OPS}


def _passes(work: Workload, inputs: list[Tensor], backend: str) -> Callable[[], list[Tensor]]:
    """A call that gives the output, and the gradients of an op that has them."""
    leaves, grad = [x.requires_grad_() for x in inputs[work.differentiable]], list[Tensor]()

    def run() -> list[Tensor]:
        out = work.call(*inputs, backend=backend)
        if leaves and not grad:
            # Values that every dtype holds exactly.
            grad.append(
                torch.arange(out.numel(), device=out.device).mul(7).remainder(13).sub(6).view(out.shape).to(out)
            )
        return [out.detach(), *(torch.autograd.grad(out, leaves, grad) if leaves else ())]

    return run


def _time(
    question: tuning.Question,
    run: Callable[[], object],
    error: Callable[[], float],
    tolerance: float,
    device: torch.device,
) -> tuple[dict[str, float], dict[str, str]]:
    """The seconds of each candidate that is right, and what is wrong with each other one."""
    contenders, failures = {}, {}
    for candidate in question.candidates:
        forced = tuning.forcing({question.decision: candidate})
        try:
            if (found := forced(error)()) <= tolerance:
                contenders[candidate] = Contender(forced(run), device)
            else:
                failures[candidate] = f"error {found:.1e}, at most {tolerance:.0e}"
        except Exception as failure:  # A tile may not fit this GPU, or not compile with this Triton.
            failures[candidate] = f"{type(failure).__name__}: {failure}".splitlines()[0]

    def seconds(contender: Contender) -> float:
        """A GPU's own time and the time back to back count alike, since either may be what a model waits for."""
        record = contender.record()
        return (record["seconds"] + record.get("loop_seconds", record["seconds"])) / 2

    race(contenders.values(), 1)
    best = min(map(seconds, contenders.values()), default=0)
    if len(close := [each for each in contenders.values() if seconds(each) < _HOPELESS * best]) > 1:
        race(close, _ROUNDS - 1)
    return {name: float(f"{seconds(each):.4g}") for name, each in contenders.items()}, failures
