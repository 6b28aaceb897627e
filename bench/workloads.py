"""ViT-B/16 in torch alone, with real weights and images, or with stand-ins for a machine that has no network."""

import json
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

_NAMES = {
    "embeddings.cls_token": "cls_token",
    "embeddings.position_embeddings": "pos_embed",
    "embeddings.patch_embeddings.projection": "patch_embed",
    "encoder.layer": "blocks",
    "attention.output.dense": "attn.proj",
    "intermediate.dense": "mlp.fc1",
    "output.dense": "mlp.fc2",
    "layernorm_before": "norm1",
    "layernorm_after": "norm2",
    "layernorm": "norm",
}


class _Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm1, self.norm2 = nn.LayerNorm(768, 1e-6), nn.LayerNorm(768, 1e-6)
        self.attn = nn.ModuleDict({"qkv": nn.Linear(768, 2304), "proj": nn.Linear(768, 768)})
        self.mlp = nn.ModuleDict({"fc1": nn.Linear(768, 3072), "fc2": nn.Linear(3072, 768)})

    def forward(self, x):
        q, k, v = self.attn.qkv(self.norm1(x)).unflatten(2, (3, 12, 64)).permute(2, 0, 3, 1, 4)
        x = x + self.attn.proj(F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2))
        return x + self.mlp.fc2(F.gelu(self.mlp.fc1(self.norm2(x))))


class _ViT(nn.Module):
    def __init__(self):
        super().__init__()
        self.cls_token, self.pos_embed = (nn.Parameter(0.02 * torch.randn(1, n, 768)) for n in (1, 197))
        self.patch_embed = nn.Conv2d(3, 768, 16, 16)
        self.blocks, self.norm = nn.Sequential(*(_Block() for _ in range(12))), nn.LayerNorm(768, 1e-6)

    def forward(self, images):
        tokens = [self.cls_token.expand(len(images), -1, -1), self.patch_embed(images).flatten(2).mT]
        return self.norm(self.blocks(torch.cat(tokens, 1) + self.pos_embed))[:, 0]


def vit_b(pretrained, blocks=12):
    """With q, k and v as one layer, so 48 in all: `google/vit-base-patch16-224`, or random weights with its spectra.

    Plain random weights are well conditioned, and would hide the slow paths of a decomposition.
    """
    model = _ViT().eval().requires_grad_(False)
    model.blocks = model.blocks[:blocks]
    (_load if pretrained else _imitate)(model)
    return model


def _load(model):
    from huggingface_hub import hf_hub_download
    from safetensors.torch import load_file

    weights = {}
    for key, tensor in load_file(hf_hub_download("google/vit-base-patch16-224", "model.safetensors")).items():
        for theirs, ours in _NAMES.items():
            key = key.replace(theirs, ours)
        weights[key.removeprefix("vit.")] = tensor

    def packed(key):
        parts = ("query", "key", "value")
        return torch.cat([weights[key.replace("attn.qkv", f"attention.attention.{part}")] for part in parts])

    model.load_state_dict({key: packed(key) if "qkv" in key else weights[key] for key in model.state_dict()})


def _imitate(model):
    stored = json.loads(Path(__file__).with_name("vit_b_spectra.json").read_bytes())
    for name, layer in model.named_modules():
        if name in stored["layers"]:
            values = np.exp(np.interp(range(768), stored["places"], np.log(stored["layers"][name])))
            u, v = (torch.linalg.qr(torch.randn(side, 768)).Q for side in layer.weight.shape)
            layer.weight.copy_(u * torch.from_numpy(values).float() @ v.T)


def textures(count):
    """Noise at many scales: (count, 3, 224, 224)."""
    generator = torch.Generator().manual_seed(0)
    scales = (torch.randn(count, 3, side, side, generator=generator) for side in (2, 7, 28, 112))
    return sum(F.interpolate(scale, 224, mode="bilinear") / 2**depth for depth, scale in enumerate(scales, 1))


def photographs(count):
    """Random crops of scikit-learn's two sample photographs: (count, 3, 224, 224) in [−1, 1]."""
    from sklearn.datasets import load_sample_images

    photos = [torch.tensor(photo).permute(2, 0, 1) / 127.5 - 1 for photo in load_sample_images().images]
    generator, crops = torch.Generator().manual_seed(0), []
    for index in range(count):
        side = int(torch.randint(120, 400, (), generator=generator))
        top, left = (int(torch.randint(size - side, (), generator=generator)) for size in photos[0].shape[1:])
        crop = photos[index % 2][None, :, top : top + side, left : left + side]
        crops.append(F.interpolate(crop, 224, mode="bilinear", antialias=True))
    return torch.cat(crops)
