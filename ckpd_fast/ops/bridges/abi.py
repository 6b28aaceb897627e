"""ctypes mirrors of the structs in `csrc/ckpd.h`, which documents each field."""

from ctypes import Structure, c_int64, c_void_p

import torch

VERSION = 6
DTYPES = (torch.float32, torch.float16, torch.bfloat16)
INSTRUCTION_SETS = ("portable", "avx2", "avx512")


def fields(kind: type, names: str) -> list[tuple[str, type]]:
    return [(name, kind) for name in names.split()]


def address(tensor: torch.Tensor | None) -> int | None:
    return None if tensor is None else tensor.data_ptr()


class View(Structure):
    _fields_ = fields(c_void_p, "data") + fields(c_int64, "batch token group channel")


class TypedView(Structure):
    _fields_ = View._fields_ + fields(c_int64, "dtype")


class Place(Structure):
    _fields_ = fields(c_int64, "threads isa device") + fields(c_void_p, "stream")


class Scan(Structure):
    _fields_ = (
        fields(Place, "place")
        + fields(c_int64, "batch length groups channels states height dtype softplus backward deterministic")
        + fields(c_int64, "padded_states batch_parts channel_parts workspace_floats accumulate")
        + fields(c_int64, "segments segment_length")
        + fields(View, "u delta z y out dout du ddelta dz")
        + fields(c_void_p, "A B C D bias state first dfirst dA dB dC dD dbias workspace starts ends spans")
    )


class Conv(Structure):
    _fields_ = (
        fields(Place, "place")
        + fields(c_int64, "batch length channels dtype silu backward parts")
        + fields(View, "x out dout dx")
        + fields(c_void_p, "taps dtaps sequences")
    )


class ScanStep(Structure):
    _fields_ = (
        fields(Place, "place")
        + fields(c_int64, "batch heads channels states heads_per_group softplus")
        + fields(TypedView, "state x delta A B C D z bias out")
    )


class ConvStep(Structure):
    _fields_ = (
        fields(Place, "place")
        + fields(c_int64, "batch channels length kept width silu")
        + fields(TypedView, "state x weight bias out")
    )


class Matrix(Structure):
    _fields_ = fields(c_void_p, "data") + fields(c_int64, "columns row column")


class Product(Structure):
    _fields_ = (
        fields(Place, "place")
        + fields(c_int64, "rows dtype")
        + fields(Matrix, "y x out")
        + fields(c_void_p, "scale")
        + fields(c_int64, "rows_per_scale paired square_parts workspace_floats")
        + fields(c_void_p, "squares workspace")
    )
