"""The families of transformers whose forward pass is not ViT's."""

import math
from typing import Any

from torch import Tensor, nn

from ckpd_fast.models.backbones.backbone import Backbone, BackboneSpec
from ckpd_fast.models.backbones.from_transformers import TransformersBackbone
from ckpd_fast.models.backbones.hierarchical import Hierarchical, blocks_of


class _Tower(TransformersBackbone, model_types=("clip_vision_model", "siglip_vision_model")):
    """The summary is the tower's `pooler_output`, before any projection to the space that it shares with text."""

    @property
    def _tower(self) -> Any:
        return getattr(self.net, "vision_model", self.net)

    def _stem(self, pixels: Tensor) -> Tensor:
        tokens = self._tower.embeddings(pixels, **self._resizing)
        return self._tower.pre_layrnorm(tokens) if hasattr(self._tower, "pre_layrnorm") else tokens

    def _through(self, block: nn.Module, x: Tensor) -> Tensor:
        return block(x, None)

    def _final_norm(self, tokens: Tensor) -> Tensor:
        return self._tower.post_layernorm(tokens)

    def _pooled(self, tokens: Tensor, normed: Tensor) -> Tensor | None:
        return self._tower.head(normed) if hasattr(self._tower, "head") else None

    def _library_patches(self, pixels: Tensor) -> Tensor:
        tokens = super()._library_patches(pixels)
        # CLIP normalises its class token alone. Its patches get the same norm here, as in open_clip.
        return self._final_norm(tokens) if hasattr(self._tower, "pre_layrnorm") else tokens


class _Dinov3(TransformersBackbone, model_types=("dinov3_vit",)):
    drops_patches = False

    def _through(self, block: nn.Module, x: Tensor) -> Tensor:
        # The module has had two names, and reads only the size, type and device of the images.
        rotary = next(child for child in self.net.children() if hasattr(child, "inv_freq"))
        return block(x, position_embeddings=rotary(self.mean.new_empty(0, 3, self.image_size, self.image_size)))

    def _final_norm(self, tokens: Tensor) -> Tensor:
        return self.net.norm(tokens)


class _Staged(Hierarchical, TransformersBackbone):
    _stages = "encoder.stages"

    def __init__(self, net: Any, spec: BackboneSpec) -> None:
        stages = [f"{self._stages}.{n}" for n in range(len(net.get_submodule(self._stages)))]
        Backbone.__init__(self, net, spec, blocks_of(net, stages), 1, 0)
        self._measure()


class _Convolutional(_Staged, model_types=("resnet", "convnext")):
    def _stem(self, pixels: Tensor) -> Tensor:
        return (self.net.embedder if hasattr(self.net, "embedder") else self.net.embeddings)(pixels)

    def _final_norm(self, tokens: Tensor) -> Tensor:
        return tokens.flatten(2).mT

    def _pooled(self, tokens: Tensor, normed: Tensor) -> Tensor | None:
        return self.net.layernorm(normed.mean(1)) if hasattr(self.net, "layernorm") else None

    def _library_patches(self, pixels: Tensor) -> Tensor:
        return self._final_norm(super()._library_patches(pixels))


class _Swin(_Staged, model_types=("swin",)):
    _stages = "encoder.layers"

    def _stem(self, pixels: Tensor) -> Tensor:
        return self.net.embeddings(pixels)[0]

    def _through(self, block: nn.Module, x: Tensor) -> Tensor:
        y = block(x, (math.isqrt(x.shape[1]),) * 2)
        return y if isinstance(y, Tensor) else y[0]
