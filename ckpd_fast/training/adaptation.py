"""How each method opens the backbone for an incremental session."""

from ckpd_fast import adapt, runtime
from ckpd_fast.adapt import METHODS, find_layers, match
from ckpd_fast.config.schema import AdaptSettings, Config
from ckpd_fast.models import Backbone
from ckpd_fast.models.classifier import Classifier
from ckpd_fast.training.events import Reporter
from ckpd_fast.training.pixels import as_input

# The library's own model is the backbone's child `net`. Users name layers as that library does.
_PREFIX = "net."


def layer_name(name: str) -> str:
    return name.removeprefix(_PREFIX)


def _expand(argument: str, patterns: list[str], backbone: Backbone) -> list[str]:
    match(argument, patterns, find_layers(backbone.net))
    return [_PREFIX + pattern for pattern in patterns]


def _candidates(backbone: Backbone, settings: AdaptSettings) -> list[str]:
    return _expand("adapt.layers", settings.layers or [f"{backbone.blocks_path}.*"], backbone)


def check_adaptable(backbone: Backbone, settings: AdaptSettings) -> None:
    """Refuse settings that the first incremental session would refuse, before a long base session is spent."""
    if not METHODS.find("adapt.method", settings.method).adapters:
        return
    layers = find_layers(backbone)
    names, _ = match("adapt.layers", _candidates(backbone, settings), layers)
    sides = [min(layers[name].weight.shape) for name in names]
    if settings.rank > max(sides):
        raise ValueError(f"adapt.rank: expected 1 to {max(sides)} for this backbone, got {settings.rank}")
    fitting = sum(side >= settings.rank for side in sides)
    if not isinstance(settings.select, str):
        _expand("adapt.select", settings.select, backbone)
    elif (settings.top_k or 0) > fitting:
        raise ValueError(f"adapt.top_k: expected 1 to {fitting}, the number of candidate layers, got {settings.top_k}")


def open_backbone(
    classifier: Classifier, config: Config, carried: adapt.Plan | None, seed: int, reporter: Reporter
) -> adapt.Plan | None:
    """Make the method's part of the backbone trainable. Returns the plan of the adapters, if it has any."""
    backbone, settings = classifier.backbone, config.adapt
    method = METHODS.find("adapt.method", settings.method)
    if method.unfreezes:
        backbone.unfreeze(len(backbone.blocks))
    if not method.adapters:
        return None
    plan = carried if method.once and carried else _plan(classifier, config, seed, reporter)
    adapt.inject(backbone, plan, dropout=settings.dropout)
    adapt.train_adapters(backbone)
    return plan


def _plan(classifier: Classifier, config: Config, seed: int, reporter: Reporter) -> adapt.Plan:
    backbone, s, images = classifier.backbone, config.adapt, classifier.memory.images
    method, distributed = s.method, runtime.world_size() > 1
    chunks = reporter.track("replay", runtime.my_chunks(len(images), config.runtime.micro_batch))
    with runtime.autocast(config.runtime.precision, backbone.device):
        batches = (as_input(images[chunk], backbone.device) for chunk in chunks)
        layers = _candidates(backbone, s)
        stats = adapt.calibrate(backbone, batches, layers, scaling=s.scaling, method=method, distributed=distributed)
    with reporter.stage("decompose"):
        return adapt.decompose(
            backbone,
            stats,
            s.rank,
            s.top_k,
            method=method,
            select=s.select if isinstance(s.select, str) else _expand("adapt.select", s.select, backbone),
            adaptive_rank=s.adaptive_rank,
            damping=s.damping,
            seed=seed,
            distributed=distributed,
        )
