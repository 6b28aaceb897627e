"""The int8 layer on the vector code of `csrc/cpu/int8`."""

from ctypes import Structure, c_int64, c_void_p
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from ckpd_fast.ops.bridges import libraries
from ckpd_fast.ops.int8.packing import packed
from ckpd_fast.ops.int8.reference import centre_and_gain

INSTRUCTION_SETS = ("avx2", "avx_vnni", "avx512_vnni", "amx")
# Each 16 inputs add less than 2¹⁵ to a 32-bit sum.
_MOST_CHANNELS = 2**20
_CPU = torch.device("cpu")
_ANY = torch.zeros((), dtype=torch.float32, device=_CPU)


class _Call(Structure):
    """Mirrors `ckpd_int8` in `csrc/cpu/int8/int8.h`."""

    _fields_ = [
        (name, kind)
        for kind, names in (
            (c_int64, "threads isa rows inputs outputs rank packed_bytes workspace_bytes"),
            (c_void_p, "x"),
            (c_int64, "x_row"),
            (c_void_p, "mean gain shift bias a b"),
            (c_int64, "a_row a_column b_row b_column"),
            (c_void_p, "y low packed workspace"),
        )
        for name in names.split()
    ]


class _Packed(NamedTuple):
    weights: Tensor
    centre: Tensor
    gain: Tensor
    shift: Tensor
    """W times the centre, from the exact W."""


@cache
def instruction_sets() -> tuple[str, ...]:
    """Those that this processor has, the fastest last. Like PyTorch, it heeds `ATEN_CPU_CAPABILITY`."""
    library, found = libraries.library(_CPU), []
    for number, name in enumerate(INSTRUCTION_SETS[: 2 * library.isa]):
        try:
            library.call("ckpd_int8_check", _Call(isa=number))
        except RuntimeError:
            continue
        found.append(name)
    return tuple(found)


def refusal(x: Tensor, weight: Tensor) -> str | None:
    if not x.is_cpu:
        return "it runs on a CPU only"
    if max(weight.shape) > _MOST_CHANNELS:
        return f"it takes at most {_MOST_CHANNELS} channels"
    if x.dtype != torch.float32:
        return "it takes float32, float16 and bfloat16 only"
    return libraries.refusal(_ANY) or (None if instruction_sets() else "it needs an x86 processor with AVX2")


def _dense_rows(matrix: Tensor) -> Tensor:
    return matrix if matrix.stride(1) == 1 else matrix.contiguous()


def _planned(x: Tensor, rows: int, outputs: int, rank: int) -> tuple[_Call, Tensor]:
    """A call on the rows of `x`, and its workspace."""
    isa = INSTRUCTION_SETS.index(instruction_sets()[-1])
    call = _Call(torch.get_num_threads(), isa, rows, x.shape[1], outputs, rank, x=x.data_ptr(), x_row=x.stride(0))
    libraries.library(_CPU).call("ckpd_int8_plan", call)
    workspace = x.new_empty(call.workspace_bytes, dtype=torch.uint8)
    call.workspace = workspace.data_ptr()
    return call, workspace


def _pack(weight: Tensor, mean: Tensor | None, std: Tensor | None) -> _Packed:
    weight = _dense_rows(weight.detach().float())
    centre, gain = centre_and_gain(weight, mean, std)
    call, _workspace = _planned(weight, 0, len(weight), 0)
    weights = weight.new_empty(call.packed_bytes, dtype=torch.uint8)
    zeros, inverse = torch.zeros_like(gain), gain.reciprocal()
    call.packed, call.mean, call.gain = weights.data_ptr(), zeros.data_ptr(), inverse.data_ptr()
    libraries.library(_CPU).call("ckpd_int8_pack", call)
    return _Packed(weights, centre, gain, (weight * centre).sum(1))


def forward(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    b: Tensor | None,
    a: Tensor | None,
    mean: Tensor | None,
    std: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """The output and x Aᵀ. All but `weight` and the statistics are float32."""
    (outputs, inputs), rank = weight.shape, 0 if a is None else a.shape[0]
    count = x.numel() // inputs
    y, low = x.new_empty((*x.shape[:-1], outputs)), x.new_empty((count, rank))
    if not count:
        return y, low
    rows, bias = _dense_rows(x.reshape(count, inputs)), None if bias is None else bias.contiguous()
    call, _workspace = _planned(rows, count, outputs, rank)
    frozen = packed(_pack, weight, mean, std)
    call.packed, call.mean, call.gain, call.shift = [tensor.data_ptr() for tensor in frozen]
    call.y, call.low, call.bias = y.data_ptr(), low.data_ptr(), None if bias is None else bias.data_ptr()
    if a is not None and b is not None:
        call.a, call.b = a.data_ptr(), b.data_ptr()
        (call.a_row, call.a_column), (call.b_row, call.b_column) = a.stride(), b.stride()
    libraries.library(_CPU).call("ckpd_int8_run", call)
    return y, low
