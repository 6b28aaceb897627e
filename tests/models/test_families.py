"""For every family of backbone that is accepted, our pixels and features are its own library's."""

import json

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import save_model

import ckpd_fast as ckpd
from ckpd_fast.data.decoding import Sample
from ckpd_fast.models import load_backbone, rebuild_backbone
from tests.tiny import pairs

# Resizing in one step or two rounds differently, by a level or two of 255.
LEVELS = 2.01 / 255
SIZES = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "image_size": 16, "patch_size": 4}


def photographs():
    from sklearn.datasets import load_sample_image

    china = Image.fromarray(load_sample_image("china.jpg"))
    return [china.resize(size) for size in ((64, 43), (37, 90), (50, 50))]


def scrambled(model):
    """Fresh norms and tokens are all alike, which would hide a mistake among them."""
    for parameter in model.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    return model.eval()


def assert_as_its_library(name, prepare, features, size=None):
    """`features` gives the library's pooled feature and its last tokens."""
    backbone = load_backbone(name, size)
    again = rebuild_backbone(type(backbone.spec)(**json.loads(json.dumps(vars(backbone.spec)))))
    again.load_state_dict(backbone.state_dict())
    for image in photographs():
        theirs = prepare(image)[None]
        plain = theirs * backbone.std + backbone.mean
        torch.testing.assert_close(again.preprocess(Sample(image, "", ""))[None] / 255, plain, rtol=0, atol=LEVELS)
        pooled, tokens = features(theirs)
        expected = torch.cat([pooled[:, None], tokens[:, -(backbone.grid**2) :]], 1)
        torch.testing.assert_close(again(plain), expected, rtol=1e-3, atol=1e-3)
    return backbone


TIMM = {
    "class token": ({}, {}),
    "mean and fc_norm": ({"global_pool": "avg"}, {"crop_pct": 0.875}),
    "class token and fc_norm": ({"fc_norm": True}, {"crop_pct": 0.9, "interpolation": "bilinear"}),
    "registers alone": ({"class_token": False, "reg_tokens": 1, "global_pool": "avg", "fc_norm": False}, {}),
    "registers": ({"reg_tokens": 2, "no_embed_class": True}, {"crop_mode": "squash", "crop_pct": 0.8}),
    "attention pooling": ({"class_token": False, "global_pool": "map"}, {}),
    "maximum": ({"global_pool": "max"}, {}),
    "norm first": ({"pre_norm": True}, {}),
}


def timm_folder(folder, architecture, arguments, preprocessing):
    import timm

    model = scrambled(timm.create_model(architecture, num_classes=0, **arguments))
    save_model(model, folder / "model.safetensors")
    preprocessing = {"input_size": [3, *[arguments.get("img_size", 64)] * 2], "crop_pct": 1.0} | preprocessing
    config = {"architecture": architecture, "model_args": arguments, "pretrained_cfg": preprocessing}
    (folder / "config.json").write_text(json.dumps(config | {"num_classes": 0}))
    model = timm.create_model(f"local-dir:{folder}", pretrained=True).eval()
    prepare = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    return f"timm:local-dir:{folder}", prepare, lambda x: (model(x), model.forward_features(x))


@pytest.mark.parametrize("variant", TIMM)
def test_timm(tmp_path, variant):
    arguments = {"img_size": 16, "patch_size": 4, "embed_dim": 32, "depth": 2, "num_heads": 2} | TIMM[variant][0]
    assert_as_its_library(*timm_folder(tmp_path, "vit_tiny_patch16_224", arguments, TIMM[variant][1]))


@pytest.mark.parametrize("architecture", ["vit_tiny_r_s16_p8_224", "deit_tiny_distilled_patch16_224"])
def test_timm_with_a_convolutional_stem_or_a_distillation_token(tmp_path, architecture):
    arguments = {"img_size": 64, "embed_dim": 24, "depth": 1}
    name, prepare, features = timm_folder(tmp_path, architecture, arguments, {})
    assert assert_as_its_library(name, prepare, features).grid == (2 if "_r_" in architecture else 4)


HIERARCHICAL_TIMM = {
    "test_resnet": {},
    "test_convnext": {},
    "convnext_atto": {"depths": [1, 1, 1, 2], "head_norm_first": True},
    "swin_tiny_patch4_window7_224": {"img_size": 64, "window_size": 2, "embed_dim": 24, "depths": [2, 1, 2, 1]},
}


def assert_it_learns(name, recipes, folder):
    settings = {"backbone.name": name, "base.steps": 2, "base.blocks": 99, "session.steps": 2, "adapt.rank": 2}
    learner = ckpd.Learner(
        recipes["prototype"], settings | {"adapt.blocks": 2, "adapt.method": "contrast", "adapt.top_k": None}
    )
    learner.learn(pairs("abc", 3))
    x = torch.rand(2, 3, *[learner.model.backbone.image_size] * 2)
    before = learner.model.backbone(x)
    assert learner.learn(pairs("d", 3))["layers"] and not learner.model.backbone(x).equal(before)
    learner.save(folder / "model")
    assert ckpd.Learner.load(folder / "model").model(x).equal(learner.model(x))
    learner.model.backbone.export((folder / "export").mkdir() or folder / "export")
    library = "timm:local-dir:" if name.startswith("timm") else "hf:"
    exported = load_backbone(f"{library}{folder / 'export'}")
    torch.testing.assert_close(exported(x), learner.model.backbone(x))
    wide = Sample(torch.rand(3, 40, 90), "", "")
    assert exported.preprocess(wide).equal(learner.model.backbone.preprocess(wide))


@pytest.mark.parametrize("architecture", HIERARCHICAL_TIMM)
def test_timm_resnet_convnext_and_swin(tmp_path, recipes, architecture):
    if "swin" in architecture:
        pytest.importorskip("timm", "1.0.32")  # earlier ones cannot load a Swin without a classifier from a folder
    name, prepare, features = timm_folder(tmp_path, architecture, HIERARCHICAL_TIMM[architecture], {"crop_pct": 0.9})

    def as_cells(x):
        pooled, last = features(x)
        return pooled, last.flatten(1, 2) if "swin" in architecture else last.flatten(2).mT

    assert assert_as_its_library(name, prepare, as_cells).grid == 2
    assert_it_learns(name, recipes, tmp_path)


@pytest.mark.parametrize(
    "architecture",
    ["eva02_tiny_patch14_224", "eva02_base_patch14_224", "eva_large_patch14_196", "vit_small_patch16_dinov3_qkvb"],
)
def test_timm_eva_and_dinov3(tmp_path, recipes, architecture):
    arguments = {"img_size": 16, "patch_size": 4, "embed_dim": 48, "depth": 2, "num_heads": 2}
    name, prepare, features = timm_folder(tmp_path, architecture, arguments, {})
    assert_as_its_library(name, prepare, features)
    assert_it_learns(name, recipes, tmp_path)
    assert_every_layer_adapts_in_int8(name)


def assert_every_layer_adapts_in_int8(name):
    learner = ckpd.Learner("small", {"backbone.name": name, "backbone.image_size": 16, "base.steps": 3})
    before = {key: layer.weight.clone() for key, layer in ckpd.adapt.find_layers(learner.model.backbone.net).items()}
    learner.learn(pairs("abc", 3))
    after = ckpd.adapt.find_layers(learner.model.backbone.net)
    assert before and not [key for key, weight in before.items() if after[key].weight.equal(weight)]


SQUARE, CROP = {"size": {"height": 16, "width": 16}}, {"crop_size": {"height": 16, "width": 16}}
TRANSFORMERS = {
    "vit": ("vit", "ViT", SQUARE),
    "not normalised": ("vit", "ViT", SQUARE | {"do_normalize": False}),
    "not rescaled": ("vit", "ViT", SQUARE | {"do_rescale": False, "image_mean": [99] * 3, "image_std": [50] * 3}),
    "deit": ("deit", "DeiT", {"size": {"height": 19, "width": 19}} | CROP),
    "dinov2": ("dinov2", "Bit", {"size": {"shortest_edge": 19}} | CROP),
    "registers": ("dinov2_with_registers", "Bit", {"size": {"shortest_edge": 16}} | CROP),
}


def transformers_folder(folder, kind, processor, options, sizes=SIZES):
    import transformers

    scrambled(transformers.AutoModel.from_config(transformers.AutoConfig.for_model(kind, **sizes))).save_pretrained(
        folder
    )
    getattr(transformers, f"{processor}ImageProcessor")(**options).save_pretrained(folder)
    return folder


def through_transformers(folder):
    from transformers import AutoImageProcessor, AutoModel

    model, processor = AutoModel.from_pretrained(folder), AutoImageProcessor.from_pretrained(folder)

    def features(x):
        tokens = model(x).last_hidden_state
        return tokens[:, 0], tokens

    return lambda image: processor(image, return_tensors="pt")["pixel_values"][0].float(), features


@pytest.mark.parametrize("variant", TRANSFORMERS)
def test_transformers(tmp_path, variant):
    assert_as_its_library(
        f"hf:{tmp_path}", *through_transformers(transformers_folder(tmp_path, *TRANSFORMERS[variant]))
    )


STAGES, CROPPED = {"hidden_sizes": [8, 16], "depths": [1, 2]}, {"size": {"shortest_edge": 16}, "crop_pct": 0.875}
TEXT = {"hidden_size": 32, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "vocab_size": 9}
TOWERS = {"vision_config": SIZES | {"intermediate_size": 40}, "text_config": TEXT}
OTHERS = {
    "resnet": ("ConvNext", CROPPED, STAGES | {"embedding_size": 8}),
    "convnext": ("ConvNext", CROPPED, STAGES | {"num_stages": 2}),
    "swin": (
        "ViT",
        SQUARE,
        {"image_size": 16, "embed_dim": 8, "depths": [2, 1], "num_heads": [1, 2], "window_size": 2},
    ),
    "clip": ("CLIP", {"size": {"shortest_edge": 16}} | CROP, TOWERS),
    "siglip": ("Siglip", SQUARE, TOWERS),
    "dinov3_vit": ("DINOv3ViT", SQUARE, SIZES | {"intermediate_size": 40, "num_register_tokens": 2}),
}


@pytest.mark.parametrize("kind", OTHERS)
def test_the_other_families_of_transformers(tmp_path, recipes, kind):
    from transformers import AutoModel

    folder = transformers_folder(tmp_path / "source", kind, *OTHERS[kind])
    model = AutoModel.from_pretrained(folder)
    model = getattr(model, "vision_model", model)

    def features(x):
        output = model(x)
        last = model.post_layernorm(output.last_hidden_state) if kind == "clip" else output.last_hidden_state
        return output.pooler_output.flatten(1), last.flatten(2).mT if last.ndim == 4 else last

    assert_as_its_library(f"hf:{folder}", through_transformers(folder)[0], features)
    assert_it_learns(f"hf:{folder}", recipes, tmp_path)
    if kind == "dinov3_vit":
        assert_every_layer_adapts_in_int8(f"hf:{folder}")


@pytest.mark.parametrize("variant", ["vit", "deit", "dinov2"])
def test_transformers_exported_at_another_size(tmp_path, variant):
    name = f"hf:{transformers_folder(tmp_path / 'source', *TRANSFORMERS[variant])}"
    load_backbone(name, 24).export(tmp_path / "export")
    assert_as_its_library(name, *through_transformers(tmp_path / "export"), size=24)


@pytest.mark.parametrize(
    ("vision", "preprocessing"),
    [
        ({}, {}),
        ({"pool_type": "avg"}, {"resize_mode": "squash"}),
        ({"pool_type": "avg", "final_ln_after_pool": True}, {}),
    ],
    ids=str,
)
def test_open_clip(tmp_path, vision, preprocessing):
    import open_clip

    vision = vision | {"image_size": 16, "patch_size": 4, "width": 32, "head_width": 16, "layers": 2}
    text = {"context_length": 4, "vocab_size": 9, "width": 8, "heads": 1, "layers": 1}
    config = {"embed_dim": 8, "vision_cfg": vision, "text_cfg": text}
    save_model(scrambled(open_clip.CLIP(**config)), tmp_path / "open_clip_model.safetensors")
    (tmp_path / "open_clip_config.json").write_text(json.dumps({"model_cfg": config, "preprocess_cfg": preprocessing}))
    clip, _, prepare = open_clip.create_model_and_transforms(f"local-dir:{tmp_path}")
    tower = clip.visual.eval()
    tower.proj, tower.output_tokens = None, True

    def features(x):
        pooled, tokens = tower(x)
        return pooled, tower.ln_post(tokens) if tower.final_ln_after_pool else tokens

    assert_as_its_library(f"open_clip:local-dir:{tmp_path}", prepare, features)


def test_preprocessing_that_we_cannot_match_is_refused(tmp_path):
    folder = transformers_folder(tmp_path / "hf", "vit", "ViT", {"size": {"height": 16, "width": 24}})
    with pytest.raises(ValueError, match="not a resize and a square centre crop"):
        load_backbone(f"hf:{folder}")
    name, *_ = timm_folder(tmp_path, "vit_tiny_patch16_224", {"img_size": 32, "depth": 1}, {"crop_mode": "border"})
    with pytest.raises(ValueError, match="pads images"):
        load_backbone(name)


@pytest.mark.parametrize("name", ["model.safetensors", "config.json"])
@pytest.mark.parametrize("library", ["hf", "timm"])
def test_a_truncated_file_is_named(tmp_path, library, name):
    if library == "hf":
        source = f"hf:{transformers_folder(tmp_path, *TRANSFORMERS['vit'])}"
    else:
        source = timm_folder(tmp_path, "vit_tiny_patch16_224", {"img_size": 32, "depth": 1}, {})[0]
    (tmp_path / name).write_bytes((tmp_path / name).read_bytes()[:-40])
    with pytest.raises(ValueError, match=f"{name} is damaged or truncated"):
        load_backbone(source)


def test_a_stored_model_has_the_names_of_the_published_checkpoint(tmp_path, recipes):
    from safetensors.torch import load_file

    source = transformers_folder(tmp_path / "source", *TRANSFORMERS["dinov2"])
    learner = ckpd.Learner(recipes["prototype"], {"backbone.name": f"hf:{source}", "base.steps": 0})
    learner.learn(pairs("ab", 2))
    learner.save(tmp_path / "model")
    stored = load_file(next((tmp_path / "model").glob("weights-*")))
    assert np.array_equal(
        stored["classifier/backbone.net.encoder.layer.1.attention.attention.query.weight"],
        load_file(source / "model.safetensors")["encoder.layer.1.attention.attention.query.weight"],
    )


def test_a_size_that_a_backbone_cannot_take_is_answered_with_those_that_work(tmp_path):
    from transformers import SwinConfig, SwinModel, ViTImageProcessor

    SwinModel(SwinConfig(embed_dim=8, depths=[1] * 4, num_heads=[1] * 4)).save_pretrained(tmp_path)
    ViTImageProcessor().save_pretrained(tmp_path)
    try:
        load_backbone(f"hf:{tmp_path}", 112)
    except ValueError as error:  # Some versions of transformers take any size.
        assert "cannot take images of 112 px; set backbone.image_size to one of 224, 256" in str(error)
    with pytest.raises(ValueError, match=r"cannot take images of 8 px; set backbone\.image_size to one of 32, 64"):
        load_backbone("timm:test_convnext", 8, pretrained=False)
