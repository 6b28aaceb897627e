"""The `"mamba"` backend: the CUDA kernels of mamba-ssm and causal-conv1d, from the `mamba` extra."""

from importlib import import_module
from typing import Any

from torch import Tensor

from ckpd_fast.ops.backends import Backend

MAMBA = "mamba"


def backend(module: str, function: str, compiled: str, remedy: str) -> Backend[Any]:
    """That package's function. It brings its own autograd, so it runs beside our op, where `"auto"` does not reach.

    `compiled` is the module of its kernels, without which some versions import and then raise at the first call.
    """

    def refusal(first: Tensor, *_: Tensor) -> str | None:
        if not first.is_cuda:
            return "it needs CUDA tensors"
        try:
            import_module(module)
        except ImportError as error:
            return f"install the `mamba` extra ({error})"
        try:
            import_module(compiled)
        except ImportError as error:
            return f"it was built without its kernels ({error}); {remedy}"
        return None

    return Backend(lambda *args, **kwargs: getattr(import_module(module), function)(*args, **kwargs), refusal, ())
