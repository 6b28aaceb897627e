"""What is refused before any training is spent on it."""

from collections.abc import Collection

from ckpd_fast.adapt import METHODS, SCORES
from ckpd_fast.config.schema import Config
from ckpd_fast.models.heads import HEADS
from ckpd_fast.state import State
from ckpd_fast.training.adaptation import check_adaptable
from ckpd_fast.training.loss_terms import LOSS_TERMS

MAX_CLASSES = 20_000


def check_names(config: Config) -> None:
    """Every method, score, head and loss term that the config names is in its table."""
    HEADS.find("head", config.head)
    METHODS.find("adapt.method", config.adapt.method)
    METHODS.find("base.method", config.base.method)
    if isinstance(config.adapt.select, str):
        SCORES.find("adapt.select", config.adapt.select)
    for group, schedule in (("base", config.base), ("session", config.session)):
        for name in schedule.losses:
            LOSS_TERMS.find(f"{group}.losses", name)


def check_recipe(state: State) -> None:
    """The settings of later sessions fit this model."""
    config = state.config
    check_names(config)
    if config.session.means and state.classifier.head.uses_means:
        raise ValueError(f"session.means must be 0 with the {config.head} head, which has nothing to train on them")
    check_adaptable(state.classifier.backbone, config.adapt)


def check_classes(state: State, taught: Collection[str], extend: bool) -> None:
    if (known := [name for name in state.classes if name in taught]) and not extend:
        names = ", ".join(map(repr, known))
        raise ValueError(f"the model has already learned the class {names}; pass --extend to add images to it")
    if (total := len(state.classes) + len(taught) - len(known)) > MAX_CLASSES:
        raise ValueError(f"{total:,} classes is over the limit of {MAX_CLASSES:,}")
