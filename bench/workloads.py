"""The suite's ViT-B/16 with its real weights, and real images."""

import torch
import torch.nn.functional as F

from ckpd_fast.measure.suite.vit import ViT, stand_in, textures

__all__ = ["photographs", "textures", "vit_b"]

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


def vit_b(pretrained, blocks=12):
    """`google/vit-base-patch16-224`, or random weights with its spectra."""
    if not pretrained:
        return stand_in(blocks, torch.device("cpu"))
    _load(model := ViT(blocks).eval().requires_grad_(False))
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
