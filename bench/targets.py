"""What the library aims for. A suite names a target by its key; the benchmarks page sets each beside the result."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Target:
    """`kind` says what `cpu` and `gpu` bound; None means that there is no target on that device.

    "speedup": the peer's time over ours, from below. "time": ours over the peer's, from above.
    "figure": a value given to the `figure` fixture, from above.
    """

    work: str
    against: str
    cpu: float | None
    gpu: float | None
    kind: Literal["speedup", "time", "figure"] = "speedup"
    unit: str = "×"


TARGETS = {
    "replay+decomposition": Target("Replay and decomposition, fp32", "PEFT `preprocess_corda`", 4, 20),
    "replay+decomposition bf16": Target("The same with a bf16 replay pass", "PEFT `preprocess_corda`", 7, 30),
    "decomposition peft": Target("Decomposition alone", "PEFT's decomposition", 7, None),
    "decomposition loop": Target("Decomposition alone", "a loop of `torch.linalg.svd`", None, 20),
    "decomposition ms": Target("Decomposition alone, time", "", None, 250, "figure", " ms"),
    "replay": Target("Replay pass", "a bare forward pass", 1.5, 1.3, "time"),
    "statistics MB": Target("Statistics of ViT-B", "", 250, 250, "figure", " MB"),
    "covariance": Target("Covariance op", "the faster of eager and compiled `addmm`", 1.5, 1.6),
    "scan short": Target("Scan, length 196, 256 states", "the fastest peer scan", 8, 3),
    "scan long": Target("Scan, length 2048, 16 states", "the fastest peer scan", 8, 1),
    "mamba train": Target("Mamba model, forward and backward", "the faster of stock and `use_mambapy`", 5, None),
    "mamba prompt": Target("Mamba model, a prompt", "the faster of stock and `use_mambapy`", 3, None),
    "mamba decode": Target("Mamba model, decoding", "the faster of stock and `use_mambapy`", 1, None),
    "adapter": Target("Adapter layer, forward and backward", "PEFT's LoRA layer", 1.15, 1.3),
    "adapter compiled": Target("Adapter layer, forward and backward", "PEFT's LoRA layer, compiled", None, 1),
    "adapter forward": Target("Adapter forward", "a plain `nn.Linear`", 1.05, 1.05, "time"),
    "step": Target("Training step", "eager fp32, three-matmul adapters, the best peer scan", 4, 4),
    "step compiled": Target("Training step", "that baseline in bf16 and compiled", None, 1.5),
}
