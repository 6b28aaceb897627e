"""A tiny backbone, small image sets and a quick recipe, as fixtures."""

import json

import numpy as np
import pytest
import torch
from PIL import Image

ETF = "etf = { hidden = 24, width = 16, states = 4, delta_rank = 4, vertices = 8, settled_lr_scale = 1 }"
RECIPE = """
head = "{head}"
backbone.name = "timm:local-dir:{backbone}"
data = {{ base_classes = 4, way = 2, shot = 3 }}
{etf}
base = {{ blocks = 1, steps = 40, batch = 16, lr = 0.05, backbone_lr = 0.002 }}
session = {{ steps = 12, batch = 8, {session}backbone_lr = 0.002 }}
adapt = {{ rank = 8, top_k = 3 }}
runtime = {{ device = "cpu", precision = "fp32" }}
"""


def picture(label, index):
    """Each class is its own pattern of 4×4 colours, under noise."""
    pattern = np.random.default_rng(list(label.encode())).uniform(0, 255, (4, 4, 3)).repeat(4, 0).repeat(4, 1)
    noise = np.random.default_rng([index, *label.encode()]).normal(0, 20, pattern.shape)
    return Image.fromarray((pattern + noise).clip(0, 255).astype(np.uint8))


def write_classes(root, labels, count, first=0):
    for label in labels:
        (root / label).mkdir(parents=True)
        for index in range(first, first + count):
            picture(label, index).save(root / label / f"{index}.png")
    return root


def pairs(labels, count, first=0):
    return [(picture(label, index), label) for label in labels for index in range(first, first + count)]


@pytest.fixture(scope="session")
def backbone_folder(tmp_path_factory):
    import timm
    from safetensors.torch import save_model

    folder = tmp_path_factory.mktemp("backbone")
    arguments = {"img_size": 16, "patch_size": 4, "embed_dim": 32, "depth": 2, "num_heads": 2}
    torch.manual_seed(0)
    save_model(timm.create_model("vit_tiny_patch16_224", num_classes=0, **arguments), folder / "model.safetensors")
    config = {"architecture": "vit_tiny_patch16_224", "num_classes": 0, "model_args": arguments}
    preprocessing = {"input_size": [3, 16, 16], "crop_pct": 1.0}
    (folder / "config.json").write_text(json.dumps(config | {"pretrained_cfg": preprocessing}))
    return folder


@pytest.fixture(scope="session")
def recipes(tmp_path_factory, backbone_folder):
    """A TOML file for each head."""
    folder = tmp_path_factory.mktemp("recipes")
    for head, etf, session in (("etf", ETF, "means = 4, lr = 0.02, "), ("prototype", "", "")):
        text = RECIPE.format(head=head, backbone=backbone_folder, etf=etf, session=session)
        (folder / f"{head}.toml").write_text(text)
    return {path.stem: path for path in folder.iterdir()}


@pytest.fixture(scope="session")
def dataset(tmp_path_factory):
    """Eight classes, a to h, under train/ and test/."""
    root = tmp_path_factory.mktemp("dataset")
    write_classes(root / "train", "abcdefgh", 10)
    write_classes(root / "test", "abcdefgh", 5, first=100)
    return root
