"""A plan's guards on PEFT's LoRA. Its A must stay a plain weight, so each optimizer step is filtered afterwards."""

from functools import cache
from typing import Any

from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook
from torch.utils.weak import WeakTensorKeyDictionary

_GUARDS, _BEFORE = WeakTensorKeyDictionary(), WeakTensorKeyDictionary()


def keep_guarded(a: nn.Parameter, guard: Tensor) -> None:
    """Multiply the gradient of `a` (r, d_in, ...) and every step of it by I − G Gᵀ, as an `Adapter` does."""
    _watch_optimizers()
    _GUARDS[a] = guard
    a.register_hook(lambda grad: grad - _along(grad, guard))


def _along(rows: Tensor, guard: Tensor) -> Tensor:
    return (rows.flatten(1) @ guard.to(rows) @ guard.to(rows).T).view(rows.shape)


@cache
def _watch_optimizers() -> None:
    def before(optimizer: Any, *_: Any) -> None:
        for a in (p for group in optimizer.param_groups for p in group["params"] if p in _GUARDS):
            _BEFORE[a] = a.detach().clone()

    def after(optimizer: Any, *_: Any) -> None:
        for a in (p for group in optimizer.param_groups for p in group["params"] if p in _BEFORE):
            a.detach().sub_(_along(a.detach() - _BEFORE.pop(a), _GUARDS[a]))

    register_optimizer_step_pre_hook(before)
    register_optimizer_step_post_hook(after)
