"""transformers' ViT, DeiT and DINOv2 for scoring alone, straight from their stored weights.

Importing that library takes longer than importing torch, and `ckpd predict` would spend most of its time on it.
"""

from collections.abc import Mapping

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ckpd_fast.models.backbones import int8_scales, transformers_names
from ckpd_fast.models.backbones.backbone import Backbone, BackboneSpec

_TYPES = ("vit", "deit", "dinov2", "dinov2_with_registers")


def stands_alone(spec: BackboneSpec) -> bool:
    """A gated MLP does not: transformers may cut its first layer in two, and int8 would round the halves otherwise."""
    config = spec.architecture.get("config", {})
    known = spec.name.startswith("hf:") and config["model_type"] in _TYPES
    return known and config["hidden_act"] == "gelu" and not config.get("use_swiglu_ffn")


class _Linear(nn.Linear):
    """Built around weights that are already loaded, so loading the classifier passes over it."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        nn.Module.__init__(self)
        self.out_features, self.in_features = weight.shape
        for name, tensor in (("weight", weight), ("bias", bias)):
            self.register_parameter(name, None if tensor is None else nn.Parameter(tensor, requires_grad=False))

    def _load_from_state_dict(self, *_: object) -> None:
        pass


class Standalone(Backbone):
    def __init__(self, spec: BackboneSpec, stored: Mapping[str, Tensor]) -> None:
        """`stored` has the classifier's names."""
        config = self._config = spec.architecture["config"]
        super().__init__(nn.Module(), spec, [], config["patch_size"], config["hidden_size"])
        published = transformers_names.published_weights(stored, config["model_type"])
        weights = {name.removeprefix("backbone.net.").replace(".", "/"): tensor for name, tensor in published.items()}
        for name in [name for name, tensor in weights.items() if name.endswith("/weight") and tensor.ndim == 2]:
            name = name.removesuffix("/weight")
            self.net.add_module(name, _Linear(weights.pop(f"{name}/weight"), weights.pop(f"{name}/bias", None)))
        for name, tensor in weights.items():
            if not name.startswith("backbone/"):
                self.net.register_buffer(name, tensor, persistent=False)
        int8_scales.restore(self, published, "backbone.")

    @property
    def _leading_tokens(self) -> int:
        return transformers_names.leading_tokens(self._config)

    def _get(self, name: str) -> Tensor:
        return getattr(self.net, name.replace(".", "/"), None)  # type: ignore[return-value]

    def _linear(self, name: str, x: Tensor) -> Tensor:
        return self.net.get_submodule(name.replace(".", "/"))(x)

    def _norm(self, name: str, x: Tensor) -> Tensor:
        weight, bias = self._get(f"{name}.weight"), self._get(f"{name}.bias")
        return F.layer_norm(x, weight.shape, weight, bias, self._config["layer_norm_eps"])

    def _stem(self, pixels: Tensor) -> Tensor:
        weight, bias = (self._get(f"embeddings.patch_embeddings.projection.{part}") for part in ("weight", "bias"))
        patches = F.conv2d(pixels, weight, bias, self._config["patch_size"]).flatten(2).mT
        found = (self._get(f"embeddings.{name}") for name in ("cls_token", "distillation_token"))
        leading = [token.expand(len(pixels), -1, -1) for token in found if token is not None]
        positions, registers = self._get("embeddings.position_embeddings"), self._get("embeddings.register_tokens")
        own, grid = positions[:, : len(leading)], positions[:, len(leading) :]
        if grid.shape[1] != self.grid**2:
            grid = grid.mT.unflatten(2, (round(grid.shape[1] ** 0.5), -1))
            grid = F.interpolate(grid, self.grid, mode="bicubic", antialias=registers is not None).flatten(2).mT
        extra = [] if registers is None else [registers.expand(len(pixels), -1, -1)]
        return torch.cat([torch.cat(leading, 1) + own, *extra, patches + grid], 1)

    def _block(self, name: str, x: Tensor) -> Tensor:
        dino = self._config["model_type"].startswith("dinov2")
        y = self._norm(f"{name}.{'norm1' if dino else 'layernorm_before'}", x)
        projected = (self._linear(f"{name}.attention.attention.{part}", y) for part in ("query", "key", "value"))
        q, k, v = (t.unflatten(2, (self._config["num_attention_heads"], -1)).transpose(1, 2) for t in projected)
        attended = F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2)
        y = self._linear(f"{name}.attention.output.dense", attended)
        if not dino:
            hidden = self._linear(f"{name}.intermediate.dense", self._norm(f"{name}.layernorm_after", x + y))
            return x + y + self._linear(f"{name}.output.dense", F.gelu(hidden))
        x = x + y * self._get(f"{name}.layer_scale1.lambda1")
        y = self._norm(f"{name}.norm2", x)
        y = self._linear(f"{name}.mlp.fc2", F.gelu(self._linear(f"{name}.mlp.fc1", y)))
        return x + y * self._get(f"{name}.layer_scale2.lambda1")

    def _final_norm(self, tokens: Tensor) -> Tensor:
        """Nothing trains here, so the blocks need not be stages."""
        for number in range(self._config["num_hidden_layers"]):
            tokens = self._block(f"encoder.layer.{number}", tokens)
        return self._norm("layernorm", tokens)

    def _refuse(self, *_: object) -> Tensor:
        raise TypeError("a standalone backbone only scores")

    fetch = rebuild = export = _library_patches = _refuse  # type: ignore[assignment]
