"""timm's `VisionTransformer`, `Eva`, `ResNet`, `ConvNeXt` and `SwinTransformer` models."""

import json
from pathlib import Path
from typing import Any

from safetensors.torch import save_model
from torch import Tensor, nn

from ckpd_fast.models.backbones.backbone import Backbone, BackboneSpec
from ckpd_fast.models.backbones.hierarchical import Hierarchical, blocks_of

_HIERARCHICAL = ("ResNet", "ConvNeXt", "SwinTransformer")


class TimmBackbone(Backbone):
    def __init__(self, net: Any, spec: BackboneSpec) -> None:
        super().__init__(net, spec, "blocks", net.patch_embed.patch_size[0], net.embed_dim)
        # A convolutional stem counts its patch size on its own feature map.
        self.grid = net.patch_embed.grid_size[0]

    @classmethod
    def fetch(cls, name: str, source: str, image_size: int | None, pretrained: bool) -> Backbone:
        import timm

        arguments = {"num_classes": 0, **({"img_size": image_size} if image_size else {})}
        try:
            net = timm.create_model(source, pretrained=pretrained, **arguments)
        except TypeError:
            # Convolutional models take no image size.
            arguments = {"num_classes": 0}
            net = timm.create_model(source, pretrained=pretrained, **arguments)
        if (
            not isinstance(net, timm.models.VisionTransformer | timm.models.Eva)
            and type(net).__name__ not in _HIERARCHICAL
        ):
            raise ValueError(f"it is a {type(net).__name__}, not a VisionTransformer, Eva, {', '.join(_HIERARCHICAL)}")
        data = timm.data.resolve_model_data_config(net)
        if data["crop_mode"] not in ("center", "squash") or data["crop_pct"] > 1:
            raise ValueError(
                f"its preprocessing pads images (crop_mode {data['crop_mode']}, crop_pct {data['crop_pct']})"
            )
        embedding = getattr(net, "patch_embed", None)
        size = embedding.img_size if embedding else [image_size] if image_size else data["input_size"][1:]
        if len({*size}) > 1 or (embedding and len({*embedding.grid_size}) > 1) or len(data["mean"]) != 3:
            raise ValueError("it does not take square RGB images in square patches")
        # A model that a user registered reports the architecture that it was built from, which has other sizes.
        model = source.partition(".")[0] if timm.is_model(source) else net.pretrained_cfg["architecture"]
        spec = BackboneSpec(
            name=name,
            pretrained=pretrained,
            architecture={"model": model, "arguments": _stored_arguments(source) | arguments},
            image_size=size[0],
            mean=list(data["mean"]),
            std=list(data["std"]),
            interpolation=data["interpolation"],
            crop_fraction=data["crop_pct"],
            crop_rule="squash round" if data["crop_mode"] == "squash" else "round",
            library_summary=True,
        )
        return _wrapped(net, spec)

    @classmethod
    def rebuild(cls, spec: BackboneSpec) -> Backbone:
        import timm

        return _wrapped(timm.create_model(spec.architecture["model"], **spec.architecture["arguments"]), spec)

    def export(self, folder: Path) -> None:
        spec = self.spec
        config = {
            "architecture": spec.architecture["model"],
            "num_classes": 0,
            "model_args": spec.architecture["arguments"],
            "pretrained_cfg": {
                "input_size": [3, spec.image_size, spec.image_size],
                "fixed_input_size": hasattr(self.net, "patch_embed"),
                "mean": spec.mean,
                "std": spec.std,
                "interpolation": spec.interpolation,
                "crop_pct": spec.crop_fraction or 1.0,
                "crop_mode": "squash" if spec.squashes else "center",
            },
        }
        (folder / "config.json").write_text(json.dumps(config, indent=2), encoding="utf-8")
        save_model(self.net, str(folder / "model.safetensors"))

    @property
    def _leading_tokens(self) -> int:
        return self.net.num_prefix_tokens

    def _stem(self, pixels: Tensor) -> Tensor:
        return self.net.norm_pre(self.net._pos_embed(self.net.patch_embed(pixels)))

    def _final_norm(self, tokens: Tensor) -> Tensor:
        return self.net.norm(tokens)

    def _pooled(self, tokens: Tensor, normed: Tensor) -> Tensor | None:
        net = self.net
        # Without any pooling the library has no feature of its own; the class token or the patches' mean stands in.
        if not net.global_pool:
            return normed[:, 0] if net.cls_token is not None else normed[:, net.num_prefix_tokens :].mean(1)
        return net.forward_head(normed, pre_logits=True)

    def _library_patches(self, pixels: Tensor) -> Tensor:
        return self.net.forward_features(pixels)


class _Eva(TimmBackbone):
    """EVA, EVA-02 and DINOv3."""

    def __init__(self, net: Any, spec: BackboneSpec) -> None:
        super().__init__(net, spec)
        self.drops_patches = net.rope is None
        for block in net.blocks:
            # Otherwise attention reads the layer's weight without calling the layer, unseen by calibration.
            block.attn.qkv_bias_separate = True

    def _stem(self, pixels: Tensor) -> Tensor:
        return self.net.norm_pre(self.net._pos_embed(self.net.patch_embed(pixels))[0])

    def _through(self, block: nn.Module, x: Tensor) -> Tensor:
        if self.net.rope is None:
            return block(x)
        angles = self.net.rope.get_embed((self.grid, self.grid))
        return block(x, rope=angles[self.blocks.index(block)] if self.net.rope_mixed else angles)


class _HierarchicalTimm(Hierarchical, TimmBackbone):
    def __init__(self, net: Any, spec: BackboneSpec) -> None:
        self._family = type(net).__name__
        parent = {"ConvNeXt": "stages", "SwinTransformer": "layers"}.get(self._family)
        stages = (
            [f"{parent}.{n}" for n in range(len(getattr(net, parent)))] if parent else [f"layer{n}" for n in "1234"]
        )
        Backbone.__init__(self, net, spec, blocks_of(net, stages), 1, 0)
        self._measure()

    def _stem(self, pixels: Tensor) -> Tensor:
        net = self.net
        if self._family == "ResNet":
            return net.maxpool(net.act1(net.bn1(net.conv1(pixels))))
        return net.stem(pixels) if self._family == "ConvNeXt" else net.patch_embed(pixels)

    def _features(self, x: Tensor) -> Tensor:
        return (
            x if self._family == "ResNet" else self.net.norm_pre(x) if self._family == "ConvNeXt" else self.net.norm(x)
        )

    def _cells(self, features: Tensor) -> Tensor:
        return features.flatten(1, 2) if self._family == "SwinTransformer" else features.flatten(2).mT

    def _final_norm(self, tokens: Tensor) -> Tensor:
        return self._cells(self._features(tokens))

    def _pooled(self, tokens: Tensor, normed: Tensor) -> Tensor | None:
        pooled = self.net.forward_head(self._features(tokens), pre_logits=True)
        if pooled.shape != normed[:, 0].shape:
            raise ValueError(f"backbone {self.spec.name!r} pools to another width than its last map has")
        return pooled

    def _library_patches(self, pixels: Tensor) -> Tensor:
        return self._cells(self.net.forward_features(pixels))


def _wrapped(net: Any, spec: BackboneSpec) -> Backbone:
    kinds: dict[str, type[TimmBackbone]] = {"Eva": _Eva, **dict.fromkeys(_HIERARCHICAL, _HierarchicalTimm)}
    return kinds.get(type(net).__name__, TimmBackbone)(net, spec)


def _stored_arguments(source: str) -> dict[str, Any]:
    """The constructor arguments that a model folder or hub repository adds to its named architecture."""
    from timm.models import _hub, parse_model_name

    place, name = parse_model_name(source)
    readers = {"local-dir": _hub.load_model_config_from_path, "hf-hub": _hub.load_model_config_from_hf}
    return dict(readers[place](name)[2] or {}) if place in readers else {}
