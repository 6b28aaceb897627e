"""Run a model for replay, and leave it and the process as they were."""

import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import nn

from ckpd_fast.seeds import restoring


class _Eager:
    """Compiled models run eagerly while any thread is inside. torch has one such switch for the whole process."""

    def __init__(self) -> None:
        self._lock, self._inside, self._stance = threading.Lock(), 0, ExitStack()

    def __enter__(self) -> None:
        with self._lock:
            # Nothing can be compiled unless the compiler is loaded, and loading it takes seconds.
            if "torch._dynamo" in sys.modules:
                self._stance.enter_context(torch.compiler.set_stance("force_eager"))
            self._inside += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._inside -= 1
            if not self._inside:
                self._stance.close()


_eager = _Eager()


@contextmanager
def undisturbed(model: nn.Module) -> Iterator[None]:
    """Run in eval mode and eagerly, then restore each module's mode and the random state, which a DataLoader uses."""
    modes = [(module, module.training) for module in model.modules()]
    gpus = {parameter.device.index for parameter in model.parameters() if parameter.is_cuda}
    with restoring(sorted(gpus)), _eager:
        try:
            model.eval()
            yield
        finally:
            for module, training in modes:
                if module.training != training:
                    module.train(training)
