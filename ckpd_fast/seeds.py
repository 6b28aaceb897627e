"""Random numbers that depend on a seed alone, whatever else the process is doing."""

import hashlib
import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

import torch

_default_generators = threading.RLock()


def derive_seed(*parts: object) -> int:
    return int.from_bytes(hashlib.sha256(repr(parts).encode()).digest()[:7])


def generator(*parts: object) -> torch.Generator:
    return torch.Generator().manual_seed(derive_seed(*parts))


@contextmanager
def restoring(gpus: Sequence[int] = ()) -> Iterator[None]:
    """Put torch's default generators back after a block, though never in the middle of another thread's `seeded`."""
    fork = ExitStack()
    with _default_generators:
        fork.enter_context(torch.random.fork_rng(gpus, device_type="cuda"))
    try:
        yield
    finally:
        with _default_generators:
            fork.close()


@contextmanager
def seeded(*parts: object, device: torch.device | None = None) -> Iterator[None]:
    """Seed the default generators for code that takes none of its own: building modules, and dropout.

    All threads share those generators, so such blocks take turns.
    """
    gpus = [device.index] if device and device.type == "cuda" else []
    with _default_generators, restoring(gpus):
        for default in (torch.default_generator, *(torch.cuda.default_generators[index] for index in gpus)):
            default.manual_seed(derive_seed(*parts))
        yield
