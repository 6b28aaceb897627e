"""Models of the transformers library. Its ViT, DeiT and DINOv2 need nothing but this file."""

import copy
import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar

import torch
from PIL import Image
from torch import Tensor, nn

from ckpd_fast.models.backbones import transformers_names
from ckpd_fast.models.backbones.backbone import Backbone, BackboneSpec

_POOLER, _RESIZE = {"add_pooling_layer": False}, {"interpolate_pos_encoding": True}
# By model type: the constructor's arguments, and what its embeddings need to take another image size.
_FAMILIES: dict[str, tuple[dict[str, bool], dict[str, bool]]] = {
    "vit": (_POOLER, _RESIZE),
    "deit": (_POOLER, _RESIZE),
    "clip_vision_model": ({}, _RESIZE),
    "siglip_vision_model": ({}, _RESIZE),
    **dict.fromkeys(("dinov2", "dinov2_with_registers", "dinov3_vit", "resnet", "convnext", "swin"), ({}, {})),
}


class TransformersBackbone(Backbone):
    kinds: ClassVar[dict[str, type["TransformersBackbone"]]] = {}
    """The subclass for each model type that has one."""

    def __init_subclass__(cls, model_types: tuple[str, ...] = ()) -> None:
        cls.kinds.update(dict.fromkeys(model_types, cls))

    def __init__(self, net: Any, spec: BackboneSpec) -> None:
        blocks = next(name for name, module in net.named_modules() if isinstance(module, nn.ModuleList))
        super().__init__(net, spec, blocks, net.config.patch_size, net.config.hidden_size)

    @property
    def _resizing(self) -> dict[str, bool]:
        return _FAMILIES[self.net.config.model_type][1]

    @classmethod
    def fetch(cls, name: str, source: str, image_size: int | None, pretrained: bool) -> Backbone:
        from transformers import AutoConfig, AutoImageProcessor, AutoModel

        config = AutoConfig.from_pretrained(source)
        config = config.vision_config if config.model_type in ("clip", "siglip") else config
        if config.model_type not in _FAMILIES:
            raise ValueError(f"its model type is {config.model_type!r}; supported are {', '.join(_FAMILIES)}")
        if not isinstance(getattr(config, "patch_size", 1), int) or config.num_channels != 3:
            raise ValueError("it does not take RGB images in square patches")
        options = {"dtype": torch.float32, **_FAMILIES[config.model_type][0]}
        if pretrained:
            net, loading = AutoModel.from_pretrained(source, config=config, output_loading_info=True, **options)
            if missing := sorted(loading["missing_keys"]):
                raise ValueError(f"its checkpoint lacks {len(missing)} weights, such as {missing[0]}")
        else:
            net = AutoModel.from_config(config, **options)

        processor = json.loads(AutoImageProcessor.from_pretrained(source).to_json_string())
        native, fraction, rule = _geometry(processor)
        mean, std = _normalisation(processor)
        spec = BackboneSpec(
            name=name,
            pretrained=pretrained,
            architecture={"config": json.loads(config.to_json_string(use_diff=False)), "processor": processor},
            image_size=image_size or native,
            mean=mean,
            std=std,
            interpolation=Image.Resampling(processor["resample"]).name.lower(),
            crop_fraction=fraction,
            crop_rule=rule,
            library_summary=True,
        )
        return cls.kinds.get(config.model_type, cls)(net, spec)

    @classmethod
    def rebuild(cls, spec: BackboneSpec) -> Backbone:
        from transformers import AutoConfig, AutoModel

        config = AutoConfig.for_model(**spec.architecture["config"])
        net = AutoModel.from_config(config, dtype=torch.float32, **_FAMILIES[config.model_type][0])
        return cls.kinds.get(config.model_type, cls)(net, spec)

    def export(self, folder: Path) -> None:
        net, size, spec = self.net, self.image_size, self.spec
        if self._resizing and net.config.image_size != size:
            # These models refuse any size but their own unless each call says otherwise, so this one becomes theirs.
            config = copy.deepcopy(net.config)
            config.image_size = size
            embeddings = getattr(net, "vision_model", net).embeddings
            tokens = embeddings((self._probe()), **self._resizing)
            positions, weights = embeddings.interpolate_pos_encoding(tokens, size, size), net.state_dict()
            key = next(key for key in weights if "position_embedding" in key)
            net = type(net)(config, **_FAMILIES[config.model_type][0])
            net.load_state_dict(weights | {key: positions.view_as(net.state_dict()[key])})
        net.save_pretrained(folder)
        resized = math.floor(size / (spec.crop_fraction or 1) + 1e-9)
        processor = spec.architecture["processor"] | {
            "do_resize": True,
            "size": {"height": resized, "width": resized} if spec.squashes else {"shortest_edge": resized},
            "crop_size": {"height": size, "width": size},
            "do_center_crop": spec.crop_fraction is not None,
        }
        if "crop_pct" in processor:
            # ConvNeXt's processor crops by a rule of its own, which this one's settings state outright.
            processor = processor | {"image_processor_type": "BitImageProcessor"}
            del processor["crop_pct"]
        (folder / "preprocessor_config.json").write_text(json.dumps(processor, indent=2), encoding="utf-8")

    def stable_name(self, name: str) -> str:
        return transformers_names.published_name(name, self.net.config.model_type)

    def input_name(self, layer: str) -> str:
        return transformers_names.published_input(layer, self.net.config.model_type)

    def stable_weights(self, weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return transformers_names.published_weights(weights, self.net.config.model_type)

    def own_weights(self, stored: Mapping[str, Tensor], like: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return transformers_names.own_weights(stored, like, self.net.config.model_type)

    @property
    def _leading_tokens(self) -> int:
        return transformers_names.leading_tokens(self.spec.architecture["config"])

    def _stem(self, pixels: Tensor) -> Tensor:
        return self.net.embeddings(pixels, **self._resizing)

    def _final_norm(self, tokens: Tensor) -> Tensor:
        return self.net.layernorm(tokens)

    def _library_patches(self, pixels: Tensor) -> Tensor:
        return self.net(pixels, **self._resizing).last_hidden_state


def _geometry(processor: Mapping[str, Any]) -> tuple[int, float | None, str]:
    """The side that the processor gives, its crop's share, and its `Preprocess.crop_rule`."""
    size = {key: value for key, value in processor["size"].items() if value}
    if processor.get("crop_pct") and set(size) == {"shortest_edge"}:
        # ConvNeXt's processor squashes from 384 pixels on.
        side = size["shortest_edge"]
        return (side, side / int(side / processor["crop_pct"]), "floor") if side < 384 else (side, None, "squash floor")
    crop = processor["crop_size"] if processor.get("do_center_crop") else None
    resized = size.get("shortest_edge") or size.get("height", 0)
    cropped = crop["height"] if crop else resized
    square = size in ({"shortest_edge": resized}, {"height": resized, "width": resized}) and (
        not crop or crop["width"] == cropped
    )
    if not square or cropped > resized or (crop and not processor.get("do_resize", True)) or processor.get("crop_pct"):
        raise ValueError(f"its processor is not a resize and a square centre crop (size {size}, crop {crop})")
    return cropped, cropped / resized if crop else None, "floor" if "shortest_edge" in size else "squash floor"


def _normalisation(processor: Mapping[str, Any]) -> tuple[list[float], list[float]]:
    """The mean and deviation for images in [0, 1], with the processor's own rescaling folded in."""
    scale = round(255 * (processor.get("rescale_factor", 1 / 255) if processor.get("do_rescale", True) else 1), 12)
    pair = (processor["image_mean"], processor["image_std"]) if processor.get("do_normalize", True) else (0, 1)
    mean, std = ((torch.tensor(values, dtype=torch.float64).expand(3) / scale).tolist() for values in pair)
    return mean, std
