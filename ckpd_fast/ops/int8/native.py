"""The int8 layer on the vector code of `csrc/cpu/int8`."""

import os
from ctypes import Structure, c_int64, c_uint64, c_void_p
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from ckpd_fast.ops.bridges import abi, libraries
from ckpd_fast.ops.gemm import linear
from ckpd_fast.ops.int8 import reference
from ckpd_fast.ops.int8.packing import packed

INSTRUCTION_SETS = ("avx2", "avx_vnni", "avx512_vnni", "amx")
# Each 16 inputs add less than 2¹⁵ to a 32-bit sum.
_MOST_CHANNELS = 2**20
_CPU = torch.device("cpu")
_ANY = torch.zeros((), dtype=torch.float32, device=_CPU)


class _Call(Structure):
    """Mirrors `ckpd_int8` in `csrc/cpu/int8/int8.h`, as the next two do its other structs."""

    _fields_ = (
        abi.fields(c_int64, "threads isa rows inputs outputs rank group packed_bytes workspace_bytes flat_groups")
        + abi.fields(c_void_p, "x")
        + abi.fields(c_int64, "x_row")
        + abi.fields(c_void_p, "gain basis shifts bias a b")
        + abi.fields(c_int64, "a_row a_column b_row b_column")
        + abi.fields(c_void_p, "keep_x keep_y y low flat packed workspace")
    )


class _Factor(Structure):
    _fields_ = abi.fields(c_int64, "threads isa rows columns rank x_row") + abi.fields(c_void_p, "low x keep out")


class _Checksum(Structure):
    _fields_ = abi.fields(c_int64, "threads isa bytes") + abi.fields(c_void_p, "data") + abi.fields(c_uint64, "sum")


class _Packed(NamedTuple):
    weights: Tensor
    gain: Tensor
    basis: Tensor | None
    shifts: Tensor | None
    """The exact W's output for each direction of the basis."""


@cache
def instruction_sets() -> tuple[str, ...]:
    """Those that this processor has, the fastest last.

    Like PyTorch it heeds `ATEN_CPU_CAPABILITY`, and `ONEDNN_MAX_CPU_ISA=AVX2`, which excludes AVX-VNNI too.
    """
    library, found = libraries.library(_CPU), []
    held = os.environ.get("ONEDNN_MAX_CPU_ISA", "").upper() == "AVX2"
    for number, name in enumerate(INSTRUCTION_SETS[: min(2 * library.isa, 1 if held else 4)]):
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


def _place() -> tuple[int, int]:
    return torch.get_num_threads(), INSTRUCTION_SETS.index(instruction_sets()[-1])


def _workspace(call: _Call, x: Tensor) -> Tensor:
    """Point the call at `x`, and at a new workspace that the caller keeps alive. Set its optional inputs first."""
    call.x, call.x_row = x.data_ptr(), x.stride(0)
    libraries.library(_CPU).call("ckpd_int8_plan", call)
    workspace = x.new_empty(call.workspace_bytes, dtype=torch.uint8)
    call.workspace = workspace.data_ptr()
    return workspace


def _checksum(address: int, count: int) -> int:
    libraries.library(_CPU).call("ckpd_checksum_run", call := _Checksum(*_place(), count, address))
    return call.sum


def _pack(weight: Tensor, mean: Tensor | None, std: Tensor | None) -> _Packed:
    weight = _dense_rows(weight.detach().float())
    gain = reference.gain_of(weight, std)
    basis = None if mean is None else reference.basis_of(mean, gain)
    shifts = None if mean is None else weight.new_empty(2, len(weight))
    call, inverse = _Call(*_place(), 0, weight.shape[1], len(weight)), gain.reciprocal()
    call.gain, call.basis, call.shifts = map(abi.address, (inverse, basis, shifts))
    _alive = _workspace(call, weight)
    weights = weight.new_empty(call.packed_bytes, dtype=torch.uint8)
    call.packed = weights.data_ptr()
    libraries.library(_CPU).call("ckpd_int8_pack", call)
    return _Packed(weights, gain, basis, shifts)


def forward(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    b: Tensor | None,
    a: Tensor | None,
    mean: Tensor | None,
    std: Tensor | None,
    keep: Tensor | None,
    transposed: bool,
) -> tuple[Tensor, Tensor]:
    """As `reference.forward`. All but `weight`, the statistics and the mask are float32."""
    (outputs, inputs), rank = weight.shape, 0 if a is None else a.shape[0]
    count = x.numel() // inputs
    y, low = x.new_empty((*x.shape[:-1], outputs)), x.new_empty((count, rank))
    if not count:
        return y, low
    rows, bias = _dense_rows(x.reshape(count, inputs)), None if bias is None else bias.contiguous()
    frozen = packed(_pack, _checksum, weight, mean, std, verify=not transposed)
    call = _Call(*_place(), count, inputs, outputs, rank)
    call.packed, call.gain, call.basis, call.shifts = map(abi.address, frozen)
    call.y, call.low, call.bias = y.data_ptr(), low.data_ptr(), abi.address(bias)
    if a is not None and b is not None:
        call.a, call.b = a.data_ptr(), b.data_ptr()
        (call.a_row, call.a_column), (call.b_row, call.b_column) = a.stride(), b.stride()
    if keep is not None:
        setattr(call, "keep_y" if transposed else "keep_x", (keep := keep.contiguous()).data_ptr())
    if mean is not None and count > 1:
        call.group = reference.group_size(x)
        call.flat = (flat := x.new_empty(count // call.group, dtype=torch.bool)).data_ptr()
    _alive = _workspace(call, rows)
    libraries.library(_CPU).call("ckpd_int8_run", call)
    if call.flat_groups:
        chosen = flat.repeat_interleave(call.group)
        with torch.autocast("cpu", enabled=False):
            exact = linear(rows[chosen], weight.float(), bias)
            y.view(count, outputs)[chosen] = exact if b is None else exact.addmm_(low[chosen], b.T)
    return y, low


def factor_gradient(low: Tensor, x: Tensor, keep: Tensor | None) -> Tensor:
    """lowᵀ (x · keep), for float32 `low` (rows, r) and `x` (rows, columns)."""
    low, x, keep = low.contiguous(), _dense_rows(x), None if keep is None else keep.contiguous()
    out = (x.new_empty if len(x) else x.new_zeros)((low.shape[1], x.shape[1]))
    call = _Factor(*_place(), *x.shape, low.shape[1], x.stride(0), *map(abi.address, (low, x, keep, out)))
    libraries.library(_CPU).call("ckpd_factor_run", call)
    return out
