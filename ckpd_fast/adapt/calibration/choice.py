"""Which of a model's layers calibration watches, and why it passes over each other weight matrix."""

from collections.abc import Mapping, Sequence

from torch import nn

from ckpd_fast.adapt.layers.find import UNWATCHED_CONVOLUTION, Layer, find_layers, find_obstacles, match, refuse_named
from ckpd_fast.adapt.layers.new_weights import new_heads


def choose(
    model: nn.Module, patterns: Sequence[str] | None, convolutions: bool | None
) -> tuple[dict[str, Layer], list[str], dict[str, str]]:
    """The layers to watch, those of them that were named in full, and why each other chosen matrix is left out."""
    found = find_layers(model, convolutions=convolutions is not False)
    others = _other_matrices(model, found)
    matrices = found | others
    groups, named = [list(matrices)], list[str]()
    if patterns is not None:
        named = match("layers", patterns, matrices)[1]
        groups = [match("layers", [pattern], matrices)[0] for pattern in patterns]
        # A module's name stands for its layers, if it has any, and not for other matrices that it holds.
        beside = {name for group in groups if found.keys() & group for name in group if name in others}
        named = [name for name in named if name not in beside]
    reached = {name for group in groups for name in group}
    groups = [[name for name in group if name in found] for group in groups]
    if convolutions is None:
        groups = [[name for name in group if not found[name].convolves] or group for group in groups]
    chosen = {name: layer for name, layer in found.items() if any(name in group for group in groups)}
    skipped = find_obstacles(model, chosen)
    if patterns is None and len(chosen) > 1:
        reason = "it is the language model's output layer, which is adapted only if layers= names it"
        skipped = dict.fromkeys(_output_layers(model, chosen), reason) | skipped
        heads = set(new_heads(model))
        reason = "it is a new head, which trains whole unless layers= names it"
        skipped = {name: reason for name in chosen if f"{name}.weight" in heads} | skipped
    skipped |= {name: _why_not(layer) for name, layer in matrices.items() if name in reached and name not in chosen}
    refuse_named("layers", named, skipped)
    if not (watched := {name: layer for name, layer in chosen.items() if name not in skipped}):
        raise ValueError(f"model: it has no linear layer that can be adapted{f': {skipped}' if skipped else ''}")
    return watched, named, skipped


def _other_matrices(model: nn.Module, layers: Mapping[str, Layer]) -> dict[str, Layer]:
    """The parameters with two or more long axes that belong to none of `layers`."""
    known = {(layer.owner, layer.attribute) for layer in layers.values()}
    # A layer whose weight is computed is named itself, for the parameters that it is computed from.
    computed = {
        m for layer in layers.values() if layer.attribute not in layer.owner._parameters for m in layer.owner.modules()
    }
    others = (
        Layer(name, module, attribute)
        for name, module in model.named_modules()
        for attribute, parameter in module._parameters.items()
        if (module, attribute) not in known and module not in computed and _is_matrix(parameter)
    )
    return {layer.name: layer for layer in others if layer.name not in layers}


def _is_matrix(parameter: nn.Parameter | None) -> bool:
    return parameter is not None and not nn.parameter.is_lazy(parameter) and sum(n > 1 for n in parameter.shape) > 1


def _why_not(layer: Layer) -> str:
    if layer.convolves and layer.attribute == "weight":
        return UNWATCHED_CONVOLUTION
    if layer.embeds:
        return "it is an embedding table, whose rows inject(..., tokens=) or inject(..., train=) can train"
    shape, kind = tuple(layer.parameter.shape), type(layer.owner).__name__
    return f"it is a parameter {shape} of a {kind}, and no linear layer; inject(..., train=) can train it whole"


def _output_layers(model: nn.Module, layers: Mapping[str, Layer]) -> list[str]:
    """Those that transformers declares; in any other model, a last layer with the shape of an embedding table."""
    declaring = [module for module in model.modules() if hasattr(type(module), "get_output_embeddings")]
    if declaring:
        heads = [module.get_output_embeddings() for module in declaring]  # type: ignore[operator]
        return [name for name, layer in layers.items() if any(layer.owner is head for head in heads)]
    name, last = list(layers.items())[-1]
    tables = [(m.num_embeddings, m.embedding_dim) for m in model.modules() if isinstance(m, nn.Embedding)]
    fits = isinstance(last.owner, nn.Linear) and (last.owner.out_features, last.owner.in_features) in tables
    return [name] if fits else []
