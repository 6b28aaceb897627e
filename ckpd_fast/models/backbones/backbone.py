"""A vision model seen as a row of stages: the stem, then each block."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn

from ckpd_fast.adapt import Statistics
from ckpd_fast.data.decoding import Preprocess
from ckpd_fast.data.levels import Levels
from ckpd_fast.models.backbones import int8_scales
from ckpd_fast.runtime import world_size

_TOKENS_A_THREAD = 512
# Each piece of a batch pays for a sum into every gradient, so pieces are not cut smaller than this.
_FEWEST_TRAINED = 16


@dataclass(frozen=True)
class BackboneSpec:
    """All but the weights: what rebuilds a backbone and prepares its images."""

    name: str
    pretrained: bool
    architecture: dict[str, Any]
    image_size: int
    mean: list[float]
    std: list[float]
    interpolation: str
    crop_fraction: float | None
    """The centre crop's share of the shorter side; None squashes the whole image to a square."""
    crop_rule: str | None = None
    """As in `Preprocess`. Models of the first release have None."""
    library_summary: bool = False
    """Whether the summary token is the library's own pooled feature. Models of the first release took the first token,
    and their heads were fitted to that."""
    levels: Levels | None = field(default_factory=dict)
    """As in `Preprocess`."""
    grey_backdrop: bool = True
    """As in `Preprocess`."""

    @property
    def squashes(self) -> bool:
        return self.crop_fraction is None or "squash" in (self.crop_rule or "")


class Backbone(nn.Module, ABC):
    """Images (batch, 3, S, S) in [0, 1] to tokens (batch, 1 + grid², width): a summary token, then the patches.

    It stays in eval mode, so dropout and stochastic depth never run and a frozen stage's output can be cached.
    """

    mean: Tensor
    std: Tensor
    hierarchical = False
    """Whether its blocks pass on maps that shrink. Their convolutions then adapt too."""
    drops_patches = True
    """Whether its blocks take the patches as a set. Convolutions, windows and rotary positions need the whole grid."""

    def __init__(self, net: nn.Module, spec: BackboneSpec, blocks: str | list[str], patch: int, width: int) -> None:
        """`blocks` is the path of their list in `net`, or the path of each."""
        super().__init__()
        if spec.image_size % patch:
            raise ValueError(f"image_size {spec.image_size} is not a multiple of the patch size, {patch}")
        self.net: Any = net
        self.spec = spec
        if isinstance(blocks, str):
            blocks = [f"{blocks}.{name}" for name, _ in net.get_submodule(blocks).named_children()]
        self.block_names = blocks
        self.image_size = spec.image_size
        self.grid = spec.image_size // patch
        self.width = width
        self.register_buffer("mean", torch.tensor(spec.mean).view(3, 1, 1), persistent=False)
        self.register_buffer("std", torch.tensor(spec.std).view(3, 1, 1), persistent=False)
        self.requires_grad_(False).eval()

    @classmethod
    @abstractmethod
    def fetch(cls, name: str, source: str, image_size: int | None, pretrained: bool) -> "Backbone":
        """Load through the library, from its hub or a folder."""

    @classmethod
    @abstractmethod
    def rebuild(cls, spec: BackboneSpec) -> "Backbone":
        """Build the architecture from `spec` alone."""

    @abstractmethod
    def export(self, folder: Path) -> None:
        """Write the weights in the library's own format."""

    @abstractmethod
    def _stem(self, pixels: Tensor) -> Tensor: ...

    @abstractmethod
    def _final_norm(self, tokens: Tensor) -> Tensor: ...

    @abstractmethod
    def _library_patches(self, pixels: Tensor) -> Tensor:
        """Tokens from the library's own forward pass; the last grid² are the patches."""

    @property
    def _leading_tokens(self) -> int:
        """How many tokens come before the patches: class, distillation and register tokens."""
        return 1

    def _through(self, block: nn.Module, x: Tensor) -> Tensor:
        return block(x)

    def _pooled(self, tokens: Tensor, normed: Tensor) -> Tensor | None:
        """The library's feature (batch, width), from the last block's tokens; None if it is the first of `normed`."""
        return None

    def stable_name(self, name: str) -> str:
        """What is stored for a module or a weight, whichever version of the library named it."""
        return name

    def input_name(self, layer: str) -> str:
        """What is stored for a layer's input, which two layers of one version may share with one layer of another."""
        return self.stable_name(layer)

    def stable_weights(self, weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """A `state_dict` that holds this backbone's, as it is stored."""
        return dict(weights)

    def own_weights(self, stored: Mapping[str, Tensor], like: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """The inverse of `stable_weights`, for the `state_dict` `like`."""
        return dict(stored)

    @property
    def blocks(self) -> list[nn.Module]:
        return [self.net.get_submodule(name) for name in self.block_names]

    @property
    def device(self) -> torch.device:
        return self.mean.device

    @property
    def preprocess(self) -> Preprocess:
        spec = self.spec
        crop = spec.crop_fraction, spec.crop_rule
        return Preprocess(self.image_size, spec.interpolation, *crop, spec.levels, spec.grey_backdrop)

    @property
    def stages(self) -> int:
        return 1 + len(self.blocks)

    def train(self, mode: bool = True) -> Self:
        return super().train(False)

    def advance(self, x: Tensor, start: int, stop: int) -> Tensor:
        """Run stages start to stop − 1. Stage 0 takes images; the others take the stage before's tokens."""
        if start == 0 < stop:
            x = self._stem((x - self.mean) / self.std)
        for block in self.blocks[max(start - 1, 0) : max(stop - 1, 0)]:
            x = self._through(block, x)
        return x

    def drop_patches(self, tokens: Tensor, kept: Tensor) -> Tensor:
        """Of a stage's output, the leading tokens and each image's patches with the indices `kept` (batch, n)."""
        if not self.drops_patches:
            raise TypeError(f"backbone {self.spec.name!r} needs the whole grid, so it cannot leave out patches")
        extra = self._leading_tokens
        patches = tokens[:, extra:].gather(1, kept[..., None].expand(-1, -1, tokens.shape[2]))
        return torch.cat([tokens[:, :extra], patches], dim=1)

    def prepare_int8(self, source: Statistics | Tensor) -> None:
        """Let frozen linear weights run in int8 under `runtime.autocast("int8")`. Does nothing the second time.

        `source` gives the usual inputs of each layer: statistics of this backbone, or images as uint8 or in [0, 1].
        The scales become part of the `state_dict`.
        """
        if not int8_scales.present(self):
            int8_scales.prepare(self, source)

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if not keep_vars:  # tracers ask for parameters and buffers alone
            destination.update(int8_scales.stored(self, prefix))

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *arguments: Any) -> None:
        int8_scales.restore(self, state, prefix)
        super()._load_from_state_dict(state, prefix, *arguments)

    def forward(self, x: Tensor, start: int = 0) -> Tensor:
        """From the input of stage `start`, which may lack patches."""
        x = self.advance(x, start, self.stages)
        extra = self._leading_tokens
        tokens = self._final_norm(x)
        summary = self._pooled(x, tokens) if self.spec.library_summary else None
        if summary is None:
            if extra == 1:
                return tokens
            summary = tokens[:, 0] if extra else tokens.mean(1)
        return torch.cat([summary[:, None].to(tokens.dtype), tokens[:, extra:]], dim=1)

    def chunk_size(self, micro_batch: int, gradients: bool = False) -> int:
        """Images to run at once. A CPU takes few: their activations stay in its caches, or wait for a backward pass."""
        if self.device.type != "cpu":
            return micro_batch
        # Processors with AVX-512 have the larger caches. All ranks must cut alike, whatever they run on.
        wide = torch.backends.cpu.get_cpu_capability() == "AVX512" and not gradients and world_size() == 1
        # An int8 layer is so quick that reading its weights and calling it weigh more than the caches do.
        factor = 3 if not gradients and int8_scales.present(self) else 1 + wide
        shares = factor * (2 if world_size() > 1 else max(2, torch.get_num_threads()))
        tokens = (self.image_size // 16 if self.hierarchical else self.grid) ** 2 or 1
        return min(micro_batch, max(_FEWEST_TRAINED if gradients else 1, _TOKENS_A_THREAD * shares // tokens))

    def unfreeze(self, blocks: int) -> None:
        """Let the last `blocks` blocks train. Asking for all of them, or more, frees the stem too."""
        for block in self.blocks[::-1][:blocks]:
            block.requires_grad_(True)
        if blocks >= len(self.blocks):
            for parameter in self._stem_parameters():
                parameter.requires_grad_(True)

    def frozen_stages(self) -> int:
        """How many leading stages hold no trainable parameter."""
        in_blocks = {id(p) for block in self.blocks for p in block.parameters()}
        stem = [p for p in self.parameters() if id(p) not in in_blocks]
        stages = [stem, *(list(block.parameters()) for block in self.blocks)]
        return next((i for i, stage in enumerate(stages) if any(p.requires_grad for p in stage)), len(stages))

    def _stem_parameters(self) -> list[Tensor]:
        # Found through autograd: the libraries keep unused parameters there (a mask token), which DDP cannot train.
        frozen = [p.requires_grad_(True) for p in self.parameters() if not p.requires_grad]
        with torch.enable_grad():
            grads = torch.autograd.grad(self.advance(self._probe(), 0, 1).sum(), frozen, allow_unused=True)
        for parameter in frozen:
            parameter.requires_grad_(False)
        return [p for p, grad in zip(frozen, grads, strict=True) if grad is not None]

    def _probe(self) -> Tensor:
        size = self.image_size
        return torch.linspace(0, 1, 3 * size * size, device=self.device).view(1, 3, size, size)

    @torch.no_grad()
    def check_stages(self) -> None:
        """Refuse an architecture whose forward pass is more than stem, blocks and norm."""
        images = self._probe()
        expected = self._library_patches((images - self.mean) / self.std)[:, -(self.grid**2) :]
        found = self(images)[:, 1:]
        if found.shape[1:] != (self.grid**2, self.width) or not torch.allclose(found, expected, atol=1e-3, rtol=1e-3):
            raise ValueError(f"backbone {self.spec.name!r} is more than a stem, a row of blocks and a norm")
