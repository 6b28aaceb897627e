"""ViT, DeiT and DINOv2 models of the transformers library."""

import json
from pathlib import Path
from typing import Any, Self

import torch
from PIL import Image
from torch import Tensor, nn

from ckpd_fast.models.backbones.backbone import Backbone, BackboneSpec

# By model type: the constructor's arguments, and what its embeddings need to take another image size.
_FAMILIES: dict[str, tuple[dict[str, bool], dict[str, bool]]] = {
    "vit": ({"add_pooling_layer": False}, {"interpolate_pos_encoding": True}),
    "deit": ({"add_pooling_layer": False}, {"interpolate_pos_encoding": True}),
    "dinov2": ({}, {}),
    "dinov2_with_registers": ({}, {}),
}


class TransformersBackbone(Backbone):
    def __init__(self, net: Any, spec: BackboneSpec) -> None:
        blocks = next(name for name, module in net.named_modules() if isinstance(module, nn.ModuleList))
        super().__init__(net, spec, blocks, net.config.patch_size, net.config.hidden_size)
        self._resizing = _FAMILIES[net.config.model_type][1]

    @classmethod
    def fetch(cls, name: str, source: str, image_size: int | None, pretrained: bool) -> Self:
        from transformers import AutoConfig, AutoImageProcessor, AutoModel

        config = AutoConfig.from_pretrained(source)
        if config.model_type not in _FAMILIES:
            raise ValueError(f"its model type is {config.model_type!r}; supported are {', '.join(_FAMILIES)}")
        options = {"dtype": torch.float32, **_FAMILIES[config.model_type][0]}
        if pretrained:
            net, loading = AutoModel.from_pretrained(source, output_loading_info=True, **options)
            if missing := sorted(loading["missing_keys"]):
                raise ValueError(f"its checkpoint lacks {len(missing)} weights, such as {missing[0]}")
        else:
            net = AutoModel.from_config(config, **options)

        processor = json.loads(AutoImageProcessor.from_pretrained(source).to_json_string())
        resized = processor["size"].get("shortest_edge") or processor["size"]["height"]
        cropped = processor["crop_size"]["height"] if processor.get("do_center_crop") else None
        spec = BackboneSpec(
            name=name,
            pretrained=pretrained,
            architecture={"config": json.loads(config.to_json_string(use_diff=False)), "processor": processor},
            image_size=image_size or cropped or resized,
            mean=processor["image_mean"],
            std=processor["image_std"],
            interpolation=Image.Resampling(processor["resample"]).name.lower(),
            crop_fraction=cropped / resized if cropped else None,
        )
        return cls(net, spec)

    @classmethod
    def rebuild(cls, spec: BackboneSpec) -> Self:
        from transformers import AutoConfig, AutoModel

        config = AutoConfig.for_model(**spec.architecture["config"])
        return cls(AutoModel.from_config(config, dtype=torch.float32, **_FAMILIES[config.model_type][0]), spec)

    def export(self, folder: Path) -> None:
        self.net.save_pretrained(folder)
        square = {"height": self.image_size, "width": self.image_size}
        fraction = self.spec.crop_fraction
        processor = self.spec.architecture["processor"] | {
            "size": {"shortest_edge": round(self.image_size / fraction)} if fraction else square,
            "crop_size": square,
            "do_center_crop": fraction is not None,
        }
        (folder / "preprocessor_config.json").write_text(json.dumps(processor, indent=2), encoding="utf-8")

    def _stem(self, pixels: Tensor) -> Tensor:
        return self.net.embeddings(pixels, **self._resizing)

    def _final_norm(self, tokens: Tensor) -> Tensor:
        return self.net.layernorm(tokens)

    def _library_patches(self, pixels: Tensor) -> Tensor:
        return self.net(pixels, **self._resizing).last_hidden_state
