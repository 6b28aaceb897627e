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
    "replay+decomposition": Target(
        "Replay and decomposition, vectors for 6 layers", "PEFT `preprocess_corda`", 4.5, 20
    ),
    "equal work": Target("The same with vectors for all 48, as PEFT finds", "PEFT `preprocess_corda`", None, None),
    "replay+decomposition bf16": Target("The same for 6, both with a bf16 replay", "PEFT `preprocess_corda`", 7, 30),
    "decomposition loop": Target("Decomposition, vectors for 6 layers", "a loop of fp32 SVDs", 3, 20),
    "decomposition equal work": Target("Decomposition, vectors for all 48", "a loop of fp32 SVDs", None, None),
    "decomposition ms": Target("Decomposition alone, time", "", None, 250, "figure", " ms"),
    "replay": Target("Replay pass, time", "a bare forward pass", 1.25, 1.3, "time"),
    "statistics MB": Target("Statistics of ViT-B", "", 250, 250, "figure", " MB"),
    "covariance": Target("Covariance op", "the faster of `syrk` and `addmm`", 1.2, 1.6),
    "scan short": Target("Scan, length 196, 256 states", "the fastest compiled scan", 2, 3),
    "scan long": Target("Scan, length 2048, 16 states", "the fastest compiled scan", 2, 1),
    "mamba train": Target("Mamba model, forward and backward", "the faster of stock and `use_mambapy`", 5, None),
    "mamba prompt": Target("Mamba model, a prompt", "the faster of stock and `use_mambapy`", 3, None),
    "mamba decode": Target("Mamba model, decoding", "the faster of stock and `use_mambapy`", 1, None),
    "adapter": Target("Adapter layer, forward and backward", "PEFT's LoRA layer", 1.15, 1.3),
    "adapter few": Target("The same with 16 tokens", "PEFT's LoRA layer", 1, None),
    "adapter compiled": Target("Adapter layer, forward and backward", "PEFT's LoRA layer, compiled", None, 1),
    "adapter forward": Target("Adapter forward, time", "a plain `nn.Linear`", 1.05, 1.05, "time"),
    "step": Target("Training step, the paper's preset", "three-matmul adapters and the best peer scan", 4, 4),
    "step compiled": Target("Training step", "that baseline, compiled", None, 1.5),
}
