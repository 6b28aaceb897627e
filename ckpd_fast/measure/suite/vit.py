"""ViT-B/16 in torch alone, with stand-ins for its weights and images, for a machine that has no network."""

import json
from functools import reduce
from operator import add
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn


class _Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm1, self.norm2 = nn.LayerNorm(768, 1e-6), nn.LayerNorm(768, 1e-6)
        self.attn = nn.ModuleDict({"qkv": nn.Linear(768, 2304), "proj": nn.Linear(768, 768)})
        self.mlp = nn.ModuleDict({"fc1": nn.Linear(768, 3072), "fc2": nn.Linear(3072, 768)})

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.attn["qkv"](self.norm1(x)).unflatten(2, (3, 12, 64)).permute(2, 0, 3, 1, 4)
        x = x + self.attn["proj"](F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2))
        return x + self.mlp["fc2"](F.gelu(self.mlp["fc1"](self.norm2(x))))


class ViT(nn.Module):
    """With q, k and v as one layer, so four in a block."""

    def __init__(self, blocks: int) -> None:
        super().__init__()
        self.cls_token, self.pos_embed = (nn.Parameter(0.02 * torch.randn(1, n, 768)) for n in (1, 197))
        self.patch_embed = nn.Conv2d(3, 768, 16, 16)
        self.blocks, self.norm = nn.Sequential(*(_Block() for _ in range(blocks))), nn.LayerNorm(768, 1e-6)

    def forward(self, images: Tensor) -> Tensor:
        tokens = [self.cls_token.expand(len(images), -1, -1), self.patch_embed(images).flatten(2).mT]
        return self.norm(self.blocks(torch.cat(tokens, 1) + self.pos_embed))[:, 0]


def stand_in(blocks: int, device: torch.device) -> ViT:
    """Random weights with the spectra of `google/vit-base-patch16-224`.

    Plain random weights are well conditioned, and would hide the slow paths of a decomposition.
    """
    model = ViT(blocks).to(device).eval().requires_grad_(False)
    stored = json.loads(Path(__file__).with_name("vit_b_spectra.json").read_bytes())
    for name, spectrum in stored["layers"].items():
        if int(name.split(".")[1]) < blocks:
            weight = model.get_parameter(f"{name}.weight")
            values = np.exp(np.interp(range(768), stored["places"], np.log(spectrum)))
            u, v = (torch.linalg.qr(torch.randn(side, 768, device=device)).Q for side in weight.shape)
            weight.copy_(u * torch.from_numpy(values).to(weight) @ v.T)
    return model


def textures(count: int) -> Tensor:
    """Noise at many scales: (count, 3, 224, 224)."""
    generator = torch.Generator().manual_seed(0)
    scales = (torch.randn(count, 3, side, side, generator=generator) for side in (2, 7, 28, 112))
    return reduce(add, (F.interpolate(x, 224, mode="bilinear") / 2**depth for depth, x in enumerate(scales, 1)))
