"""Which of a model's layers a replay watches."""

from collections.abc import Mapping, Sequence

from torch import nn

from ckpd_fast.adapt._layers import Layer, find_layers, find_obstacles, match, refuse_named


def choose(
    model: nn.Module, patterns: Sequence[str] | None, convolutions: bool | None
) -> tuple[dict[str, Layer], list[str], dict[str, str]]:
    """The layers to watch, those of them that were named in full, and why each other chosen one is left out."""
    found = find_layers(model, convolutions=convolutions is not False)
    groups, named = [list(found)], list[str]()
    if patterns is not None:
        named = match("layers", patterns, found)[1]
        groups = [match("layers", [pattern], found)[0] for pattern in patterns]
    if convolutions is None:
        groups = [[name for name in group if not found[name].convolves] or group for group in groups]
    chosen = {name: layer for name, layer in found.items() if any(name in group for group in groups)}
    skipped = find_obstacles(model, chosen)
    if patterns is None and len(chosen) > 1:
        reason = "it is the language model's output layer, which is adapted only if layers= names it"
        skipped = dict.fromkeys(_output_layers(model, chosen), reason) | skipped
    refuse_named("layers", named, skipped)
    if not (watched := {name: layer for name, layer in chosen.items() if name not in skipped}):
        raise ValueError(f"model: it has no linear layer that can be adapted{f': {skipped}' if skipped else ''}")
    return watched, named, skipped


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
