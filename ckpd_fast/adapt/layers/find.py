"""Find a model's linear layers and convolutions, and match patterns against their names."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from ckpd_fast.adapt.layers import bitsandbytes
from ckpd_fast.adapt.layers.arguments import check_type, listing
from ckpd_fast.adapt.layers.sharding import is_shard, is_sharded, reshard, whole

# nn.MultiheadAttention and open_clip's attention hold these projections as bare parameters.
_BARE_WEIGHTS = ("in_proj_weight", "q_proj_weight", "k_proj_weight", "v_proj_weight")
_DTYPES = (torch.float64, torch.float32, torch.bfloat16, torch.float16)
WRAPPED = ("_orig_mod", "_checkpoint_wrapped_module")
"""The names under which wrappers hold their module."""
_WRAPPER = re.compile(rf"\.({'|'.join(WRAPPED)})(?=\.|$)")
UNWATCHED_CONVOLUTION = "it is a convolution, which is adapted only with calibrate(..., convolutions=True)"


def is_conv1d(kind: type) -> bool:
    """Whether this is transformers' `Conv1D`, a linear layer stored as (d_in, d_out). Avoids importing transformers."""
    return kind.__name__ == "Conv1D" and kind.__module__.startswith("transformers.")


def is_wrapped(tensor: Tensor) -> bool:
    """Whether this stands for other tensors, as the quantised weights of torchao and quanto do, and FSDP's shards."""
    return hasattr(type(tensor), "__tensor_flatten__")


def plain_name(name: str) -> str:
    """Without the levels that `torch.compile` and `checkpoint_wrapper` add."""
    return _WRAPPER.sub("", f".{name}").removeprefix(".")


@dataclass(frozen=True)
class Layout:
    """How a module stores its W (d_out, d_in). For a convolution, d_in counts channels × height × width."""

    shape: tuple[int, ...]
    transposed: bool

    def to_matrix(self, stored: Tensor) -> Tensor:
        return stored.T if self.transposed else stored.flatten(1)

    def to_stored(self, matrix: Tensor) -> Tensor:
        return matrix.T if self.transposed else matrix.reshape(self.shape)


@dataclass(frozen=True)
class Layer:
    """One weight matrix: the parameter `attribute` of the module `owner`, which the model calls `owner_name`."""

    owner_name: str
    owner: nn.Module
    attribute: str

    @property
    def name(self) -> str:
        if self.attribute == "weight":
            return self.owner_name
        return f"{self.owner_name}.{self.attribute.removesuffix('_weight')}".removeprefix(".")

    @property
    def aliases(self) -> tuple[str, ...]:
        """What a pattern may match: a bare weight also answers to its parameter's name and to its module's."""
        return (self.name,) if self.attribute == "weight" else (self.name, f"{self.name}_weight", self.owner_name)

    @property
    def transposed(self) -> bool:
        return self.embeds or any(map(is_conv1d, type(self.owner).__mro__))

    @property
    def embeds(self) -> bool:
        """An embedding table is the transposed W of a linear layer on one-hot inputs."""
        return isinstance(self.owner, nn.Embedding)

    @property
    def packed(self) -> bool:
        """Whether bitsandbytes holds the weight in 4 or 8 bits."""
        return bitsandbytes.is_packed(self.owner)

    @property
    def quantised(self) -> bool:
        """By bitsandbytes or, after `inject`, by any other library."""
        return self.packed or (is_wrapped(self.parameter) and not is_shard(self.parameter))

    @property
    def convolves(self) -> bool:
        return isinstance(self.owner, nn.Conv2d)

    @property
    def layout(self) -> "Layout":
        return Layout(tuple(self.parameter.shape), self.transposed)

    @property
    def parameter(self) -> nn.Parameter:
        parameter = self.owner._parameters[self.attribute]
        assert parameter is not None
        return parameter

    @property
    def bias(self) -> nn.Parameter | None:
        return self.owner._parameters.get("bias" if self.attribute == "weight" else "in_proj_bias")

    @property
    def shape(self) -> tuple[int, int]:
        """(d_out, d_in), without reading the weight."""
        owner: Any = self.owner
        if self.packed:
            return owner.out_features, owner.in_features
        first, rest = self.parameter.shape[0], self.parameter.shape[1:].numel()
        return (rest, first) if self.transposed else (first, rest)

    @property
    def weight(self) -> Tensor:
        """W as (d_out, d_in), detached. It may be a view. Each read unpacks a packed one, and gathers a sharded one."""
        return bitsandbytes.unpack(self.owner) if self.packed else self.layout.to_matrix(whole(self.parameter))


def find_layers(model: nn.Module, *, convolutions: bool = False, embeddings: bool = False) -> dict[str, Layer]:
    """Every linear layer by name, in the order of `named_modules`, and if asked every `Conv2d` and `Embedding`."""
    check_type("model", model, nn.Module)
    layers = (layer for name, module in model.named_modules() for layer in _own_layers(name, module))
    return {
        layer.name: layer
        for layer in layers
        if (convolutions or not layer.convolves) and (embeddings or not layer.embeds)
    }


def _own_layers(name: str, module: nn.Module) -> Iterator[Layer]:
    plain = Layer(name, module, "weight")
    if isinstance(module, nn.Linear | nn.Conv2d) or plain.transposed:
        yield plain
    yield from (Layer(name, module, bare) for bare in _BARE_WEIGHTS if module._parameters.get(bare) is not None)


def find_obstacles(model: nn.Module, layers: Mapping[str, Layer]) -> dict[str, str]:
    """Why a layer cannot take an adapter, for each of `layers` that cannot."""
    tenants = defaultdict(list)
    for prefix, module in model.named_modules():
        for attribute, tensor in chain(module._parameters.items(), module._buffers.items()):
            if tensor is not None and (_is_dense(tensor) or is_shard(tensor)):
                tenants[_place(tensor)].append((prefix, attribute, tensor))
    obstacles = {}
    for name, layer in layers.items():
        if layer.packed:
            continue
        weight = layer.owner._parameters.get(layer.attribute)
        if weight is None:
            obstacles[name] = "its weight is computed (a parametrization, weight norm or pruning), not stored"
        elif weight.is_meta:
            obstacles[name] = "its weight is offloaded or on the meta device; load it, and offload afterwards"
        elif (
            not (_is_dense(weight) or (is_shard(weight) and is_sharded(layer.owner)))
            or weight.dtype not in _DTYPES
            or weight.ndim != (4 if layer.convolves else 2)
        ):
            obstacles[name] = "its weight is not a dense floating-point matrix (quantized, tensor-parallel or lazy)"
        elif layer.convolves and layer.owner.groups != 1:
            obstacles[name] = "it is a grouped or depthwise convolution, whose weight is no single matrix"
        else:
            for prefix, attribute, other in tenants[_place(weight)]:
                if (prefix, attribute) != (layer.owner_name, layer.attribute) and (
                    other is weight or _overlap(weight, other)
                ):
                    obstacles[name] = f"it shares its weight with {f'{prefix}.{attribute}'.removeprefix('.')!r}"
    return obstacles


def _place(tensor: Tensor) -> int:
    return id(tensor) if is_shard(tensor) else tensor.untyped_storage().data_ptr()


def _is_dense(tensor: Tensor) -> bool:
    plain = type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided
    return plain and not tensor.is_meta and tensor.numel() > 0


def _overlap(first: Tensor, second: Tensor) -> bool:
    """Whether two views of one storage meet. Slices of a flat parameter buffer do not."""

    def end(tensor: Tensor) -> int:
        last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
        return tensor.data_ptr() + (last + 1) * tensor.element_size()

    return first.data_ptr() < end(second) and second.data_ptr() < end(first)


def match(argument: str, patterns: Sequence[str], layers: Mapping[str, Layer]) -> tuple[list[str], list[str]]:
    """The names that any glob pattern matches, and those among them that a pattern spells out in full."""
    if isinstance(patterns, str) or not isinstance(patterns, Sequence) or not all(isinstance(p, str) for p in patterns):
        raise TypeError(f"{argument}: expected a list of glob patterns, got {patterns!r}")
    if not patterns:
        raise ValueError(f"{argument}: the list is empty; the candidates are {listing(layers)}")
    matched = set()
    for pattern in patterns:
        hits = {
            name
            for name, layer in layers.items()
            if any(alias == pattern or fnmatchcase(alias, pattern) for alias in layer.aliases)
        }
        if not hits:
            raise ValueError(f"{argument}: {pattern!r} matches no layer; the candidates are {listing(layers)}")
        matched |= hits
    names = [name for name in layers if name in matched]
    return names, [name for name in names if set(patterns) & set(layers[name].aliases)]


def refuse_named(argument: str, named: Sequence[str], skipped: Mapping[str, str]) -> None:
    """A layer that a wildcard reached may be skipped; one that was asked for by name may not."""
    for name in named:
        if name in skipped:
            raise ValueError(f"{argument}: layer {name!r} cannot be adapted: {skipped[name]}")


def look_up(argument: str, model: nn.Module, names: Sequence[str]) -> dict[str, Layer]:
    """The layers that statistics or a plan refer to, each of which must exist and be adaptable."""
    found = find_layers(model, convolutions=True, embeddings=True)
    layers = {plain_name(name): layer for name, layer in found.items()}
    reshard(model)
    if missing := [name for name in names if plain_name(name) not in layers]:
        known = listing(name for name, layer in layers.items() if not layer.embeds)
        raise ValueError(f"{argument}: the model has no layer {listing(missing)}; its layers are {known}")
    layers = {name: layers[plain_name(name)] for name in names}
    refuse_named(argument, names, find_obstacles(model, layers))
    return layers
