"""The image tower of open_clip's ViT models."""

import json
from pathlib import Path
from typing import Any, Self

from safetensors.torch import save_model
from torch import Tensor

from ckpd_fast.models.backbones.backbone import Backbone, BackboneSpec


class OpenClipBackbone(Backbone):
    def __init__(self, net: Any, spec: BackboneSpec) -> None:
        super().__init__(net, spec, "transformer.resblocks", net.patch_size[0], net.transformer.width)

    @classmethod
    def fetch(cls, name: str, source: str, image_size: int | None, pretrained: bool) -> Self:
        import open_clip

        clip, config = _create(source, image_size, pretrained)
        net = clip.visual
        if not isinstance(net, open_clip.transformer.VisionTransformer) or net.attn_pool is not None:
            raise ValueError("its image tower is not open_clip's plain VisionTransformer")
        preprocess = open_clip.get_model_preprocess_cfg(clip)
        if preprocess["resize_mode"] not in ("shortest", "squash"):
            raise ValueError(f"its preprocessing pads images (resize_mode {preprocess['resize_mode']})")
        if len({*net.image_size}) > 1 or len({*net.patch_size}) > 1:
            raise ValueError("it does not take square images in square patches")
        config["vision_cfg"]["image_size"] = net.image_size[0]
        spec = BackboneSpec(
            name=name,
            pretrained=pretrained,
            architecture=config,
            image_size=net.image_size[0],
            mean=list(preprocess["mean"]),
            std=list(preprocess["std"]),
            interpolation=preprocess["interpolation"],
            crop_fraction=None if preprocess["resize_mode"] == "squash" else 1.0,
            crop_rule="round",
            library_summary=True,
        )
        return cls(net, spec)

    @classmethod
    def rebuild(cls, spec: BackboneSpec) -> Self:
        from open_clip.model import _build_vision_tower

        config = spec.architecture
        return cls(
            _build_vision_tower(config["embed_dim"], config["vision_cfg"], config.get("quick_gelu", False)), spec
        )

    def export(self, folder: Path) -> None:
        # open_clip loads whole models only, and a model folder holds no text tower: take that from the source.
        spec = self.spec
        clip, _ = _create(spec.name.partition(":")[2], spec.image_size, spec.pretrained)
        clip.visual.load_state_dict(self.net.state_dict())
        preprocess = {
            "mean": spec.mean,
            "std": spec.std,
            "interpolation": spec.interpolation,
            "resize_mode": "shortest" if spec.crop_fraction else "squash",
        }
        config = {"model_cfg": spec.architecture, "preprocess_cfg": preprocess}
        (folder / "open_clip_config.json").write_text(json.dumps(config, indent=2), encoding="utf-8")
        save_model(clip, str(folder / "open_clip_model.safetensors"))

    def _stem(self, pixels: Tensor) -> Tensor:
        return self.net._embeds(pixels)

    def _final_norm(self, tokens: Tensor) -> Tensor:
        return self.net.ln_post(tokens)

    def _pooled(self, tokens: Tensor, normed: Tensor) -> Tensor | None:
        """Before the projection to the space that it shares with text."""
        return None if self.net.pool_type in ("tok", "none") else self.net._pool(tokens)[0]

    def _library_patches(self, pixels: Tensor) -> Tensor:
        outputs = self.net.forward_intermediates(pixels, indices=1, normalize_intermediates=True, output_fmt="NLC")
        return outputs["image_intermediates"][0]


def _create(source: str, image_size: int | None, pretrained: bool) -> tuple[Any, dict[str, Any]]:
    """The whole CLIP model and its configuration, for `MODEL/TAG`, `hf-hub:REPO` or `local-dir:FOLDER`."""
    import open_clip

    model, tag = (source, "") if source.startswith(("hf-hub:", "local-dir:")) else source.partition("/")[::2]
    config = open_clip.get_model_config(model)
    if config is None:
        raise ValueError(f"open_clip has no model {model!r}")
    tagged = dict(open_clip.get_pretrained_cfg(model, tag)) if tag else {}
    # open_clip only warns when weights trained with QuickGELU (OpenAI's) meet a GELU architecture.
    if tagged.get("quick_gelu"):
        config["quick_gelu"] = True
    clip = open_clip.create_model(
        model,
        # Given a tag, open_clip downloads its weights even when told not to load them.
        pretrained=tag if tag and pretrained else None,
        force_preprocess_cfg=tagged,
        load_weights=pretrained,
        require_pretrained=pretrained,
        force_quick_gelu=config.get("quick_gelu", False),
        force_image_size=image_size,
    )
    return clip, config
