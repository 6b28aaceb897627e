"""What ResNet, ConvNeXt and Swin share, in any library: stages of blocks on maps that shrink."""

import copy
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

    hierarchical, drops_patches = True, False

    @torch.no_grad()
    def _measure(self) -> None:
        # Swin shrinks its windows for good when it meets a small map, so trials run on copies.
        blank = copy.deepcopy(self)
        try:
            _, cells, self.width = self._library_patches(self._probe()).shape
        except RuntimeError:
            if not (sizes := [str(size) for size in range(32, 385, 32) if copy.deepcopy(blank)._takes(size)]):
                raise
            raise ValueError(
                f"it cannot take images of {self.image_size} px; set backbone.image_size to one of {', '.join(sizes)}"
            ) from None
        self.grid = math.isqrt(cells)

    def _takes(self, size: int) -> bool:
        try:
            self._library_patches(torch.zeros(1, 3, size, size))
        except (RuntimeError, AssertionError):
            return False
        return True

    def forward(self, x: Tensor, start: int = 0) -> Tensor:
        x = self.advance(x, start, self.stages)
        cells = self._final_norm(x)
        pooled = self._pooled(x, cells)
        return torch.cat([(cells.mean(1) if pooled is None else pooled.to(cells.dtype))[:, None], cells], dim=1)
