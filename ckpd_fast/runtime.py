"""The device, the precision, and this process among those that torchrun started."""

import os
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

T = TypeVar("T")


def _joined() -> bool:
    return dist.is_available() and dist.is_initialized()


def world_size() -> int:
    return dist.get_world_size() if _joined() else 1


def rank() -> int:
    return dist.get_rank() if _joined() else 0


def pick_device(name: str) -> torch.device:
    """`"auto"` is a GPU if there is one. Under torchrun, a bare `"cuda"` is the local rank's GPU."""
    try:
        device = torch.device(("cuda" if torch.cuda.is_available() else "cpu") if name == "auto" else name)
    except RuntimeError:
        raise ValueError(f"device: expected auto, cpu, cuda or cuda:N, got {name!r}") from None
    if device.type == "cpu":
        return torch.device("cpu")
    if device.type != "cuda":
        raise ValueError(f"device: sessions run on cpu or cuda, not {name!r}")
    index = int(os.environ.get("LOCAL_RANK", 0)) if device.index is None else device.index
    if index >= torch.cuda.device_count():
        raise ValueError(f"device: cuda:{index} was asked for, but PyTorch sees {torch.cuda.device_count()} GPUs")
    return torch.device("cuda", index)


def has_fast_bf16(device: torch.device) -> bool:
    """Whether the device multiplies bf16 in hardware."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device) >= (8, 0)
    # oneDNN does the multiplying, and ONEDNN_MAX_CPU_ISA can keep it from those instructions.
    return torch.cpu._is_avx512_bf16_supported() and torch.ops.mkldnn._is_mkldnn_bf16_supported()


def uses_bf16(precision: str, device: torch.device) -> bool:
    """A GPU has no int8 kernel, so `"int8"` means the same there as `"auto"`."""
    by_device = precision == "auto" or (precision == "int8" and device.type != "cpu")
    return has_fast_bf16(device) if by_device else precision == "bf16"


def precision_on(precision: str, device: torch.device) -> str:
    """What a precision setting comes to on this device: int8, bf16 or fp32."""
    if precision == "int8" and device.type == "cpu":
        return "int8"
    return "bf16" if uses_bf16(precision, device) else "fp32"


class _Switch(threading.local):
    def __init__(self) -> None:
        self.int8 = False


_switch = _Switch()


def int8_enabled() -> bool:
    """Whether this thread is inside `autocast("int8", cpu)`, where backbones apply their frozen weights in int8."""
    return _switch.int8


@contextmanager
def autocast(precision: str, device: torch.device) -> Iterator[None]:
    actual = precision_on(precision, device)
    before, _switch.int8 = _switch.int8, actual == "int8"
    try:
        with torch.autocast(device.type, torch.bfloat16, enabled=actual == "bf16"):
            yield
    finally:
        _switch.int8 = before


@contextmanager
def process_group(device_name: str) -> Iterator[None]:
    """Join the other processes if torchrun started this one."""
    if int(os.environ.get("WORLD_SIZE", 1)) == 1 or _joined():
        yield
        return
    device = pick_device(device_name)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    try:
        yield
    finally:
        dist.destroy_process_group()


def add_up(tensor: Tensor) -> Tensor:
    """The sum over all ranks, in place."""
    if world_size() > 1:
        dist.all_reduce(tensor)
    return tensor


def chunks(count: int, size: int) -> list[slice]:
    return [slice(start, min(start + size, count)) for start in range(0, count, size)]


def my_chunks(count: int, size: int) -> list[slice]:
    """This rank's share of `count` items in chunks. Chunks have the same bounds for any number of ranks."""
    return chunks(count, size)[rank() :: world_size()]


def on_leader(work: Callable[[], T]) -> T:
    """Do `work` on rank 0 alone, and give every rank its result or its error. Only rank 0 touches the files."""
    if world_size() == 1:
        return work()
    outcome: list[Any] = [None, None]
    if rank() == 0:
        try:
            outcome[0] = work()
        except Exception as error:
            outcome[1] = error
    dist.broadcast_object_list(outcome)
    if outcome[1] is not None:
        raise outcome[1]
    return outcome[0]


def upload(tensor: Tensor, device: torch.device) -> Tensor:
    """To the device, without waiting for its queue."""
    return (
        tensor.pin_memory().to(device, non_blocking=True)
        if device.type == "cuda" and tensor.is_cpu
        else tensor.to(device)
    )


def download(tensors: Sequence[Tensor]) -> list[Tensor]:
    """To the CPU in float64, with one wait for each device that they are on."""
    found = [tensor.double() for tensor in tensors]
    for device in {tensor.device for tensor in found if not tensor.is_cpu}:
        places = [place for place, tensor in enumerate(found) if tensor.device == device]
        flat = torch.cat([found[place].flatten() for place in places]).cpu()
        for place, part in zip(places, flat.split([found[place].numel() for place in places]), strict=True):
            found[place] = part.view(found[place].shape)
    return found


@contextmanager
def in_eval_mode(model: torch.nn.Module) -> Iterator[None]:
    """Each module gets its own mode back afterwards."""
    modes = [(module, module.training) for module in model.modules()]
    try:
        model.eval()
        yield
    finally:
        for module, training in modes:
            if module.training != training:
                module.train(training)


def synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def gather(value: T) -> list[T]:
    """Every rank's value."""
    values: list[Any] = [None] * world_size()
    dist.all_gather_object(values, value)
    return values


@contextmanager
def failing_together(distributed: bool) -> Iterator[None]:
    """If the block raises on one rank, raise on all, so that none waits in a collective that the other never joins."""
    if not distributed:
        yield
        return
    if not _joined():
        raise ValueError("distributed: no process group; call torch.distributed.init_process_group first")
    try:
        yield
    except Exception as error:
        gather(f"{type(error).__name__}: {error}")
        raise
    for number, failure in enumerate(gather(None)):
        if failure:
            raise RuntimeError(f"rank {number} failed with {failure}")
