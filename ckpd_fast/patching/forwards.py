"""Gives one module another `forward`, as its own attribute. Its class, children and state stay as they are."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn

When = Callable[[], bool] | None
"""Asked at each call whether the patch applies. None means always."""

_PATCH = "_ckpd_patch"
_REPLICATE, _CALL = "_replicate_for_data_parallel", "_call_impl"


def replace(module: nn.Module, fast: Callable[..., Any], when: When) -> None:
    """Make calls of the module run `fast(module, ...)`."""
    vars(module)[_PATCH] = fast, when
    if "forward" not in vars(module):
        _bind(module)


def restore(module: nn.Module) -> None:
    """Where another library has since wrapped our `forward`, that stays, and passes each call on to the stock code."""
    vars(module).pop(_PATCH, None)
    if _is_ours(vars(module).get("forward")):
        del vars(module)["forward"]
    for name in (_REPLICATE, _CALL):
        if getattr(vars(module).get(name), "func", None) in (_replicate, _call):
            del vars(module)[name]


def replacement(module: nn.Module) -> Callable[..., Any] | None:
    return vars(module).get(_PATCH, (None,))[0]


def is_taken(module: nn.Module) -> bool:
    """Whether something else, such as Accelerate's offloading, has set this module's `forward`."""
    return "forward" in vars(module) and not _is_ours(module.forward)


def has_hooks(module: nn.Module) -> bool:
    """A module with hooks has to be called, and so cannot be fused into its parent."""
    return bool(
        module._forward_hooks or module._forward_pre_hooks or module._backward_hooks or module._backward_pre_hooks
    )


def stock(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    return type(module).forward(module, *args, **kwargs)


def _run(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    fast, when = getattr(module, _PATCH, (stock, None))
    return (fast if when is None or when() else stock)(module, *args, **kwargs)


def _is_ours(forward: object) -> bool:
    return isinstance(forward, partial) and forward.func is _run


def _bind(module: nn.Module) -> nn.Module:
    # A partial survives `deepcopy` and `pickle`, with the copy as its argument.
    forward: Any = partial(_run, module)
    # `Trainer` and `generate` read a forward's signature.
    forward.__wrapped__ = type(module).forward.__get__(module)
    vars(module).update({"forward": forward, _REPLICATE: partial(_replicate, module)})
    if hasattr(module, "kernel_layer_name"):
        vars(module)[_CALL] = partial(_call, module)
    return module


def _call(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    """With the `kernels` package installed, transformers resets such a module's `forward` in `train()` and `eval()`."""
    if not torch.compiler.is_compiling() and "forward" not in vars(module):
        _bind(module)
    return type(module)._call_impl(module, *args, **kwargs)


def _replicate(module: nn.Module) -> nn.Module:
    """`nn.DataParallel` copies attributes, and each replica would otherwise compute with the original's weights."""
    return _bind(getattr(type(module), _REPLICATE)(module))
