"""Which layer a model is working for at each moment of its forward and backward passes."""

import bisect
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as every_module

ROOT = "(model)"
"""The name under which the model's own code counts, and ours between its calls."""


class Follower:
    """Calls `switch(name)` whenever the work passes to another module. A module's children are not part of it."""

    def __init__(self, model: nn.Module, switch: Callable[[str], None]) -> None:
        self._switch, self._thread, self._stack = switch, threading.get_ident(), [ROOT]
        self._names = {id(module): name or ROOT for name, module in model.named_modules()}
        # An adapter is a part of its layer.
        for module in model.modules():
            if isinstance(module, nn.Linear) or hasattr(module, "base_layer"):
                for part in list(module.modules())[1:]:
                    self._names.pop(id(part), None)
        self._numbers: list[int] = []
        self._owners: list[str] = []

    @contextmanager
    def following(self) -> Iterator[None]:
        """By hooks on all modules at once, which leave nothing on the model and turn off none of its fast paths."""
        with (
            every_module.register_module_forward_pre_hook(self._enter),
            every_module.register_module_forward_hook(self._leave, always_call=True),
            torch.autograd.set_multithreading_enabled(False),
        ):
            self._pass_to(ROOT)
            yield

    def follow_backward(self, loss: Tensor) -> None:
        """Autograd numbers its nodes as the forward pass makes them, which tells whose each is."""
        seen, waiting = set[Any](), [loss.grad_fn]
        while waiting:
            if (node := waiting.pop()) is not None and node not in seen and node.next_functions:
                seen.add(node)
                owner = self._owners[max(bisect.bisect_right(self._numbers, node._sequence_nr()) - 1, 0)]
                node.register_prehook(lambda _, owner=owner: self._switch(owner))
                waiting += [following for following, _ in node.next_functions]

    def _pass_to(self, name: str) -> None:
        self._numbers.append(torch.autograd._get_sequence_nr())
        self._owners.append(name)
        self._switch(name)

    def _enter(self, module: nn.Module, _: object) -> None:
        if id(module) in self._names and threading.get_ident() == self._thread:
            self._stack.append(self._names[id(module)])
            self._pass_to(self._stack[-1])

    def _leave(self, module: nn.Module, *_: object) -> None:
        if id(module) in self._names and threading.get_ident() == self._thread:
            self._stack.pop()
            self._pass_to(self._stack[-1])
