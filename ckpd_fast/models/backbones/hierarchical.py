"""What ResNet, ConvNeXt and Swin share, in any library: stages of blocks on maps that shrink."""

import math
from collections.abc import Iterable

import torch
from torch import Tensor, nn

from ckpd_fast.models.backbones.backbone import Backbone


def blocks_of(net: nn.Module, stages: Iterable[str]) -> list[str]:
    """The paths of the modules that these stages run, in their order. A list of modules counts as its members."""
    names = []
    for stage in stages:
        for name, child in net.get_submodule(stage).named_children():
            listed = isinstance(child, nn.Sequential | nn.ModuleList)
            names += (
                [f"{stage}.{name}.{member}" for member, _ in child.named_children()] if listed else [f"{stage}.{name}"]
            )
    return [name for name in names if not isinstance(net.get_submodule(name), nn.Identity)]


class Hierarchical(Backbone):
    """The summary token is the library's pooled feature, and the patches are the cells of the last map."""

    hierarchical = True

    @torch.no_grad()
    def _measure(self) -> None:
        _, cells, self.width = self._library_patches(self._probe()).shape
        self.grid = math.isqrt(cells)

    def drop_patches(self, tokens: Tensor, kept: Tensor) -> Tensor:
        raise TypeError(f"backbone {self.spec.name!r} passes on whole maps, so it cannot leave out patches")

    def forward(self, x: Tensor, start: int = 0) -> Tensor:
        x = self.advance(x, start, self.stages)
        cells = self._final_norm(x)
        pooled = self._pooled(x, cells)
        return torch.cat([(cells.mean(1) if pooled is None else pooled.to(cells.dtype))[:, None], cells], dim=1)
