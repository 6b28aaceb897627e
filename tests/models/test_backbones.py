import json

import pytest
import torch

import ckpd_fast as ckpd
from ckpd_fast.models import load_backbone
from tests.tiny import pairs


def transformers_folder(folder, kind):
    import transformers

    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "image_size": 16, "patch_size": 4}
    transformers.AutoModel.from_config(transformers.AutoConfig.for_model(kind, **sizes)).save_pretrained(folder)
    transformers.ViTImageProcessor(size={"height": 16, "width": 16}).save_pretrained(folder)
    return f"hf:{folder}"


def open_clip_folder(folder):
    import open_clip
    from safetensors.torch import save_model

    vision = {"image_size": 16, "patch_size": 4, "width": 32, "head_width": 16, "layers": 2}
    text = {"context_length": 4, "vocab_size": 9, "width": 8, "heads": 1, "layers": 1}
    config = {"embed_dim": 8, "quick_gelu": True, "vision_cfg": vision, "text_cfg": text}
    save_model(open_clip.CLIP(**config), folder / "open_clip_model.safetensors")
    (folder / "open_clip_config.json").write_text(json.dumps({"model_cfg": config}))
    return f"open_clip:local-dir:{folder}"


def stock_patches(library, folder, image):
    """The patch tokens of a PIL image, with the library's own loader and preprocessing."""
    if library == "timm":
        import timm

        model = timm.create_model(f"local-dir:{folder}", pretrained=True).eval()
        prepare = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
        return model.forward_features(prepare(image)[None])[:, -16:]
    if library == "open_clip":
        import open_clip

        model, _, prepare = open_clip.create_model_and_transforms(f"local-dir:{folder}")
        model.eval().visual.output_tokens = True
        return model.visual(prepare(image)[None])[1]
    from transformers import AutoImageProcessor, AutoModel

    inputs = AutoImageProcessor.from_pretrained(folder)(image, return_tensors="pt")
    return AutoModel.from_pretrained(folder)(**inputs).last_hidden_state[:, -16:]


@pytest.mark.parametrize("library", ["timm", "open_clip", "vit", "deit", "dinov2", "dinov2_with_registers"])
def test_adapted_saved_loaded_alone_and_exported_to_its_library(tmp_path, recipes, backbone_folder, library):
    (source := tmp_path / "source").mkdir()
    if library == "timm":
        name = f"timm:local-dir:{backbone_folder}"
    else:
        name = open_clip_folder(source) if library == "open_clip" else transformers_folder(source, library)
    settings = {"backbone.name": name, "base.blocks": 2, "base.steps": 2, "session.steps": 2, "adapt.top_k": None}
    learner = ckpd.Learner(recipes["prototype"], settings)
    learner.learn(pairs("ab", 3))
    assert len(learner.learn(pairs("cd", 2))["layers"]) == (8 if library in ("timm", "open_clip") else 12)
    learner.save(tmp_path / "model")
    learner.export(tmp_path / "export")
    source.rename(tmp_path / "gone")

    from torchvision.transforms.functional import to_tensor

    image = pairs("z", 1)[0][0]
    ours = learner.model.backbone(to_tensor(image)[None])
    assert torch.equal(ckpd.Learner.load(tmp_path / "model").model.backbone(to_tensor(image)[None]), ours)
    torch.testing.assert_close(
        stock_patches(library, tmp_path / "export/backbone", image), ours[:, 1:], rtol=0, atol=1e-4
    )


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("dinov2", "expected hf:REPO_OR_FOLDER"),
        ("timm:test_efficientnet", "not a VisionTransformer, Eva, ResNet"),
        ("open_clip:ViT-Z/openai", "no model 'ViT-Z'"),
    ],
)
def test_what_cannot_be_a_backbone_is_named(name, message):
    with pytest.raises(ValueError, match=message):
        load_backbone(name, 32, pretrained=False)


def test_missing_weights_are_never_left_random(tmp_path):
    name = transformers_folder(tmp_path, "vit")
    config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"num_hidden_layers": 3}))
    with pytest.raises(ValueError, match="its checkpoint lacks"):
        load_backbone(name)


def test_random_weights_download_nothing_and_keep_the_tags_settings(monkeypatch):
    import open_clip

    monkeypatch.setattr(open_clip.factory, "download_pretrained", lambda *_, **__: pytest.fail("downloaded"))
    assert load_backbone("open_clip:ViT-B-32/openai", 32, pretrained=False).spec.architecture["quick_gelu"]
    monkeypatch.setattr(open_clip, "get_pretrained_cfg", lambda *_: {"mean": (0.1, 0.2, 0.3), "url": "unused"})
    assert load_backbone("open_clip:ViT-S-32-alt/tag", 32, pretrained=False).spec.mean == [0.1, 0.2, 0.3]
