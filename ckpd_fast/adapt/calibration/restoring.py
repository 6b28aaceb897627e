"""Run a model for calibration, and leave it and the process as they were."""

import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn

from ckpd_fast.adapt.layers.bitsandbytes import keeping_layout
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
def _unchunked(model: nn.Module) -> Iterator[None]:
    """transformers can feed a layer its tokens in chunks, which no padding mask fits. The outputs are the same."""
    chunked: list[tuple[Any, int]] = [
        (module, size) for module in model.modules() if (size := vars(module).get("chunk_size_feed_forward"))
    ]
    for module, _ in chunked:
        module.chunk_size_feed_forward = 0
    try:
        yield
    finally:
        for module, size in chunked:
            module.chunk_size_feed_forward = size


@contextmanager
def undisturbed(model: nn.Module) -> Iterator[None]:
    """Run in eval mode and eagerly, then restore each module's mode and the random state, which a DataLoader uses."""
    modes = [(module, module.training) for module in model.modules()]
    gpus = {parameter.device.index for parameter in model.parameters() if parameter.is_cuda}
    with restoring(sorted(gpus)), _eager, _unchunked(model), keeping_layout(model):
        try:
            model.eval()
            yield
        finally:
            for module, training in modes:
                if module.training != training:
                    module.train(training)
