"""Host memory under a CUDA label: plain tensors, which dispatch, autocast and autograd treat as a GPU's."""

import ctypes

import torch

_CPU, _CUDA = 1, 2  # DLPack's device types
_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def _relabelled(tensor, kind):
    with torch._C._AutoDispatchBelowADInplaceOrView():
        tensor = tensor.detach()
    capsule = torch._C._to_dlpack(tensor)
    ctypes.c_int32.from_address(_pointer(capsule, b"dltensor") + 8).value = kind
    return torch._C._from_dlpack(capsule)


def on_host(value):
    """A CUDA tensor as a CPU tensor of the same memory, and the CUDA device as the CPU. Containers are mapped."""
    if isinstance(value, dict):
        return {key: on_host(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [on_host(item) for item in value]
    if isinstance(value, torch.device):
        return torch.device("cpu")
    if isinstance(value, torch.Tensor) and value.is_cuda:
        return _relabelled(value, _CPU) if value.numel() else torch.empty(value.shape, dtype=value.dtype)
    return value


def on_device(value):
    if isinstance(value, list | tuple):
        return type(value)([on_device(item) for item in value])
    return _relabelled(value, _CUDA) if isinstance(value, torch.Tensor) else value
