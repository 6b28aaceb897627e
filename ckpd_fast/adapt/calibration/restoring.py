"""Run a model for calibration, and leave it and the process as they were."""

import inspect
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn

from ckpd_fast.adapt.layers.bitsandbytes import keeping_layout
from ckpd_fast.runtime import in_eval_mode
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
def last_logits_only(model: Any, watched: list[nn.Module]) -> Iterator[None]:
    """On plain text a language model's logits, which can outweigh all the statistics, and its cache go unused."""

    def shorten(_: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        plain = len(args) <= 1 and kwargs.keys() <= {"input_ids", "attention_mask", "position_ids", "labels"}
        return args, kwargs | {"labels": None, "logits_to_keep": 1, "use_cache": False} if plain else kwargs

    able = (
        hasattr(type(model), "get_output_embeddings")
        and "logits_to_keep" in inspect.signature(model.forward).parameters
    )
    # The layers of a masked model's head lie outside its body, and would lose their rows too.
    with ExitStack() as hooks:
        if able and model.base_model is not model and set(watched) <= set(model.base_model.modules()):
            hooks.enter_context(model.register_forward_pre_hook(shorten, with_kwargs=True))
        yield


@contextmanager
def undisturbed(model: nn.Module) -> Iterator[None]:
    """Run in eval mode and eagerly, then restore each module's mode and the random state, which a DataLoader uses."""
    gpus = {parameter.device.index for parameter in model.parameters() if parameter.is_cuda}
    with restoring(sorted(gpus)), _eager, _unchunked(model), keeping_layout(model), in_eval_mode(model):
        yield
