"""The vector code of `csrc/cpu/blocks`, on float32 tensors on a CPU. With `dout`, each gives its gradients."""

from ctypes import Structure, c_double, c_int64, c_void_p

import torch
from torch import Tensor

from ckpd_fast.ops.bridges import abi, libraries

_CPU = torch.device("cpu")
_ANY = torch.zeros((), dtype=torch.float32, device=_CPU)
_PLACE = abi.fields(abi.Place, "place")


class _Attention(Structure):
    """Mirrors `ckpd_attention` in `csrc/cpu/blocks/blocks.h`, as the next three do its other structs."""

    _fields_ = (
        _PLACE
        + abi.fields(c_int64, "batch heads queries channels keys shared causal")
        + abi.fields(c_double, "scale gain")
        + abi.fields(abi.View, "q k v out dout dq dk dv mask")
        + [("keep", c_void_p), ("workspace_floats", c_int64), ("workspace", c_void_p)]
    )


class _Activation(Structure):
    _fields_ = _PLACE + abi.fields(c_int64, "count kind") + abi.fields(c_void_p, "x other dout out dother")


class _Norm(Structure):
    _fields_ = (
        _PLACE
        + abi.fields(c_int64, "rows columns")
        + abi.fields(c_double, "epsilon")
        + abi.fields(c_void_p, "x weight dout out")
    )


class _Mask(Structure):
    _fields_ = _PLACE + abi.fields(c_int64, "count seed") + [("share", c_double), ("out", c_void_p)]


def absence() -> str | None:
    """Why there is no native code here."""
    return libraries.refusal(_ANY)


# What `torch.compiler.assume_constant_result` does, without the second that its import of the compiler takes.
vars(absence)["_dynamo_marked_constant"] = True


def by_token(like: Tensor, heads: int) -> Tensor:
    """An empty (batch, heads, tokens, channels) whose heads lie side by side, as linear layers have them."""
    batch, _, tokens, channels = like.shape
    strides = tokens * heads * channels, channels, heads * channels, 1
    return like.new_empty_strided((batch, heads, tokens, channels), strides)


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    keep: Tensor | None,
    dout: Tensor | None,
    causal: bool,
    scale: float,
    gain: float,
) -> list[Tensor]:
    """The output, or the gradients of q, k and v. The last two have every head of q."""
    library, heads = libraries.library(_CPU), q.shape[1]
    call = _Attention(library.place(), *q.shape, k.shape[2], heads // k.shape[1], causal, scale, gain)
    given = {"q": q, "k": k, "v": v, "dout": dout, "mask": mask}
    if mask is not None:
        given["mask"] = mask.expand(*mask.shape[:-1], k.shape[2])
    read = {name: x if x.stride(-1) == 1 else x.contiguous() for name, x in given.items() if x is not None}
    shapes = {"out": q} if dout is None else {"dq": q, "dk": k, "dv": v}
    written = {name: by_token(like, heads) for name, like in shapes.items()}
    for name, tensor in (read | written).items():
        batch, head, token, _ = (tensor.expand(*q.shape[:3], -1) if name == "mask" else tensor).stride()
        setattr(call, name, abi.View(tensor.data_ptr(), batch, token, head, 1))
    call.keep = abi.address(keep)
    library.call("ckpd_attention_plan", call)
    workspace = q.new_empty(call.workspace_floats)
    call.workspace = workspace.data_ptr()
    library.call("ckpd_attention_run", call)
    return list(written.values())


def activation(x: Tensor, other: Tensor | None, kind: int, dout: Tensor | None = None) -> tuple[Tensor, Tensor | None]:
    """f(x) · other, or the gradients of both. All are dense."""
    library, out = libraries.library(_CPU), torch.empty_like(x)
    dother = None if dout is None or other is None else torch.empty_like(x)
    addresses = map(abi.address, (x, other, dout, out, dother))
    library.call("ckpd_activation_run", _Activation(library.place(), x.numel(), kind, *addresses))
    return out, dother


def rms_norm(x: Tensor, weight: Tensor, eps: float, dout: Tensor | None = None) -> tuple[Tensor, None]:
    """The output, or the gradient of x. All are dense."""
    library, out, width = libraries.library(_CPU), torch.empty_like(x), x.shape[-1]
    addresses = map(abi.address, (x, weight, dout, out))
    library.call("ckpd_norm_run", _Norm(library.place(), x.numel() // width, width, eps, *addresses))
    return out, None


def mask(shape: tuple[int, ...], share: float, seed: int) -> Tensor:
    library, out = libraries.library(_CPU), torch.empty(shape, dtype=torch.bool, device=_CPU)
    library.call("ckpd_mask_run", _Mask(library.place(), out.numel(), seed, share, out.data_ptr()))
    return out
