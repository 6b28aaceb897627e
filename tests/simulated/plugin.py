"""A simulated CUDA device for a whole pytest process: `pytest -p tests.simulated.plugin -m gpu`.

It runs the code that a GPU would take, on the CPU's arithmetic. It refuses mixed devices, and counts launches and
waits. It shows nothing of speed or streams, and of a GPU's rounding only TF32's. It leans on torch's private API, and
cannot be undone.
"""

import ctypes
import os
import time
from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F

from ckpd_fast.ops.bridges import libraries
from ckpd_fast.ops.cuda.launches import Launches
from tests.csrc import host_build
from tests.simulated import operators
from tests.simulated.memory import on_host
from tests.simulated.stream import Graph, stream

_kept = []


class _Block(nullcontext):
    """A stream, or the choice of a device: there is one of each."""

    cuda_stream = 0

    def __init__(self, *_, **__):
        super().__init__()

    def wait_stream(self, _):
        pass


class _Event:
    def __init__(self, **_):
        pass

    def record(self, _):
        self.time = time.perf_counter()

    def elapsed_time(self, end):
        return 1e3 * (end.time - self.time)


def _cloned(storage):
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage).clone().untyped_storage()


def _claim_a_context():
    """Autograd asks a C++ object whether the device has a context: the fifth entry of its table of virtual methods."""
    find = ctypes.CDLL("libtorch_cpu.so")._ZN2at6detail12getCUDAHooksEv
    find.restype = ctypes.POINTER(ctypes.c_void_p)
    hooks, yes = find(), ctypes.CFUNCTYPE(ctypes.c_bool)(lambda: True)
    table = (ctypes.c_void_p * 128).from_buffer_copy(ctypes.string_at(hooks[0] - 16, 1024))  # with its type's two
    table[2 + 4] = ctypes.cast(yes, ctypes.c_void_p)
    hooks[0] = ctypes.addressof(table) + 16
    ctypes.pythonapi.Py_IncRef(ctypes.py_object((yes, table)))  # the object outlives the interpreter


def _patch_torch():
    properties = SimpleNamespace(name="simulated device", major=8, minor=0, multi_processor_count=108)
    constants = {"is_available": True, "is_initialized": False, "device_count": 1, "current_device": 0}
    constants |= {"is_bf16_supported": True, "get_device_properties": properties}
    constants |= dict.fromkeys(("max_memory_allocated", "_exchange_device", "_maybe_exchange_device"), 0)
    constants |= dict.fromkeys(
        ("empty_cache", "_lazy_init", "set_device", "reset_peak_memory_stats", "manual_seed_all", "set_rng_state")
    )
    for name, value in constants.items():
        setattr(torch.cuda, name, lambda *_, value=value, **__: value)
    torch.cuda.Stream, torch.cuda.stream, torch.cuda.current_stream = _Block, lambda _: _Block(), lambda *_: _Block()
    torch.cuda.Event = _Event
    torch.cuda.CUDAGraph, torch.cuda.default_generators = Graph, (torch.default_generator,)
    torch.cuda.is_current_stream_capturing = lambda: bool(stream.graph)
    torch.cuda.synchronize = lambda *_: stream.wait("synchronize")
    torch.cuda.set_sync_debug_mode = lambda mode: setattr(stream, "debug_mode", mode)
    torch.cuda.get_sync_debug_mode = lambda: stream.debug_mode
    torch.cuda.get_rng_state = lambda *_: torch.get_rng_state()
    torch.Tensor.pin_memory = torch.Tensor.clone
    torch.UntypedStorage.clone = _cloned
    torch.backends.cudnn.enabled = False
    torch._C._ensureCUDADeviceGuardSet()
    _claim_a_context()
    torch.autograd.set_multithreading_enabled(False)

    attend = F.scaled_dot_product_attention

    def attention(query, key, value, attn_mask=None, dropout_p=0.0, is_causal=False, *, scale=None, **options):
        if query.is_cpu:
            return attend(query, key, value, attn_mask, dropout_p, is_causal, scale=scale, **options)
        fused = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
        return fused(query, key.to(query.dtype), value, dropout_p, is_causal, attn_mask=attn_mask, scale=scale)[0]

    F.scaled_dot_product_attention = attention


def _patch_triton():
    os.environ["TRITON_INTERPRET"] = "1"
    from triton.runtime.interpreter import InterpretedFunction

    run = InterpretedFunction.run

    def launch(kernel, *args, grid, **kwargs):
        stream.launch(kernel.fn.__name__, lambda: run(kernel, *on_host(args), grid=grid, **on_host(kwargs)))

    InterpretedFunction.run = launch


def _patch_driver(library):
    driver = host_build.driver(library)
    run = driver.launch

    def launch(kernel, blocks, argument):
        copied = type(argument).from_buffer_copy(argument)
        stream.launch(kernel.name, lambda: run(kernel, blocks, copied))

    driver.launch = launch
    libraries.open_gpu = lambda _: Launches(driver)


@pytest.hookimpl(trylast=True)
def pytest_configure(config):
    _kept.append(operators.install())
    _patch_torch()
    _patch_triton()
    _patch_driver(host_build.build(host_build.folder_in(config.cache, "-O1"), "-O1"))


def pytest_runtest_setup(item):
    if item.get_closest_marker("hardware"):
        pytest.skip("needs a real GPU")
