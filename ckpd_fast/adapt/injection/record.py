"""What a model was like before its adapters: enough to tell what has changed since, and to put it back.

Each module keeps the record of its own tensors. So a record follows its module through copies, wrappers and sharding,
and a part of the model can be saved or merged alone.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from ckpd_fast.adapt.layers.find import is_wrapped
from ckpd_fast.adapt.layers.new_weights import lacking
from ckpd_fast.adapt.layers.sharding import is_shard, whole
from ckpd_fast.adapt.layers.subclass import base_tensors, held

_RECORD = "_before_adapters"


@dataclass(eq=False)
class Before:
    """Of one parameter or buffer. Modules that share the tensor share this."""

    trainable: bool
    sample: Tensor | None
    """Some of its values, by which training shows."""
    original: Tensor | None = None
    """All of them, if `disabled` and `eject` are to bring them back."""
    trains: bool = False
    """Whether it is one of `adapter_parameters`."""
    travels: bool = False
    """Whether it is saved with the adapters even if it has not changed."""
    replaces: tuple[nn.Parameter | None] | None = None
    """What the module held before it got this parameter: a tied one, one of another shape, or None."""
    hidden: tuple[Tensor, Tensor] | None = None
    """Inside `disabled`: the tensor, and its trained values."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        # A copy that is made inside `disabled` is an ordinary one.
        vars(self).update(state)
        self.show()

    def hide(self, tensor: Tensor) -> None:
        assert self.original is not None
        self.hidden, tensor.data = (tensor, tensor.data), self.original.to(tensor)

    def show(self) -> None:
        if self.hidden:
            (tensor, trained), self.hidden = self.hidden, None
            tensor.data = trained.to(tensor.device, tensor.dtype)

    def has_changed(self, tensor: Tensor) -> bool:
        """A cast to half precision is no change, and neither is loading a checkpoint that was cast."""
        if self.sample is None or (now := _sample(tensor)) is None:
            return tensor.requires_grad and not tensor.is_meta
        then = self.sample.to(now.device)
        return not any(now.equal(then.to(dtype).to(now.dtype)) for dtype in (then.dtype, torch.bfloat16, torch.float16))


@dataclass
class Record:
    tensors: dict[str, Before] = field(default_factory=dict)
    settings: list[tuple[Any, str, Any, bool]] = field(default_factory=list)
    """Attributes that were set: the object or None for the module, the name, the old value, and whether `merge`
    restores it too."""
    hooks: list[Any] = field(default_factory=list)
    vocabulary: Any = None
    """The token tables from before `load_adapter` resized them."""
    thaw: tuple[nn.Parameter, ...] = ()
    """From a pickle of release 0.2: parameters of any module that `inject` had frozen."""


def record_of(module: nn.Module) -> Record:
    return vars(module).setdefault(_RECORD, Record())


def records_in(model: nn.Module, remove: bool = False) -> list[tuple[nn.Module, Record]]:
    found = [module for module in model.modules() if _RECORD in vars(module)]
    return [(module, vars(module).pop(_RECORD) if remove else record_of(module)) for module in found]


def noted(model: nn.Module) -> list[tuple[Tensor, Before]]:
    """Each tensor that has a record, once."""
    found = (
        (held(owner, name), before) for owner, record in records_in(model) for name, before in record.tensors.items()
    )
    return list({id(tensor): (tensor, before) for tensor, before in found if tensor is not None}.values())


def take_note(model: nn.Module) -> None:
    """Begin the record of every parameter and saved buffer."""
    new, known = set(lacking(model)), {id(tensor): before for tensor, before in noted(model)}
    for name, (owner, attribute) in base_tensors(model).items():
        if id(tensor := held(owner, attribute)) not in known:
            known[id(tensor)] = Before(tensor.requires_grad, _sample(tensor), travels=name in new)
            # Running statistics move in train mode, frozen or not.
            if not isinstance(tensor, nn.Parameter) and getattr(owner, "track_running_stats", False):
                known[id(tensor)].original = tensor.detach().clone()
        record_of(owner).tensors[attribute] = known[id(tensor)]


def carry(owner: nn.Module, attribute: str, trains: bool, value: Tensor | None = None) -> None:
    """Have a tensor travel with the adapters, after giving it `value` if there is one."""
    tensor, before = held(owner, attribute), record_of(owner).tensors[attribute]
    if before.original is None:
        before.original = whole(tensor).clone()
    before.travels = True
    before.trains |= trains and isinstance(tensor, nn.Parameter) and tensor.is_floating_point()
    if value is not None:
        tensor.data = torch.empty_like(tensor).copy_(value)


def replace(owner: nn.Module, attribute: str, value: Tensor) -> None:
    """Give the module a new parameter, in place of the one that it has, if any."""
    old = held(owner, attribute)
    new = owner._parameters[attribute] = nn.Parameter(value.detach().clone(), old is None or old.requires_grad)
    original = value if old is None else old.detach()
    record_of(owner).tensors[attribute] = Before(new.requires_grad, _sample(new), original, replaces=(old,))


def set_attribute(module: nn.Module, name: str, value: Any, of: Any = None, until_merge: bool = False) -> None:
    """Set an attribute of the module, or `of` one of its members, until `eject`."""
    target = module if of is None else of
    record_of(module).settings.append((of, name, getattr(target, name), until_merge))
    setattr(target, name, value)


@contextmanager
def undone_on_error(model: nn.Module) -> Iterator[None]:
    """If the block raises, the model is as it was, down to its objects. The block must write into no tensor."""
    holders = [x for module in model.modules() for x in (module, vars(module).get("config")) if hasattr(x, "__dict__")]
    containers = [(v, v.copy()) for x in holders for v in vars(x).values() if isinstance(v, dict)]
    states = [(x, type(x), dict(vars(x))) for x in holders]
    tensors = [(x, x.data, x.requires_grad, x.grad) for x in (*model.parameters(), *model.buffers()) if x.is_leaf]
    try:
        yield
    except BaseException:
        for holder, kind, state in states:
            holder.__class__ = kind
            containers.append((vars(holder), state))
        for container, content in containers:
            container.clear()
            container.update(content)
        for tensor, data, trainable, grad in tensors:
            if not is_wrapped(tensor):
                tensor.data = data
            tensor.requires_grad_(trainable).grad = grad
        raise


def _sample(tensor: Tensor) -> Tensor | None:
    """A value from each row, since a table of tokens may train in only some."""
    unreadable = nn.parameter.is_lazy(tensor) or tensor.is_meta or tensor.layout != torch.strided
    if unreadable or not tensor.is_floating_point() or (is_wrapped(tensor) and not is_shard(tensor)):
        return None
    row = tensor.shape[1:].numel() if tensor.ndim != 3 else tensor.shape[-1]
    return whole(tensor).reshape(-1)[:: max(row - 1, 1)].clone()
