"""What is refused before any training is spent on it."""

from collections import Counter
from collections.abc import Sequence

from ckpd_fast import limits
from ckpd_fast.adapt import METHODS, SCORES
from ckpd_fast.config.schema import Config
from ckpd_fast.data.pixels import Images, fingerprints
from ckpd_fast.inference import contradictions
from ckpd_fast.models.heads import HEADS
from ckpd_fast.state import State
from ckpd_fast.training.adaptation import check_adaptable
from ckpd_fast.training.loss_terms import LOSS_TERMS
from ckpd_fast.training.request import Request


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


def check_request(state: State, request: Request) -> None:
    if strangers := sorted({sample.label for sample in request.rehearse} - set(state.classes)):
        names = ", ".join(map(repr, strangers))
        raise ValueError(f"--rehearse takes images of known classes, and the model has not learned {names}")
    if not state.classifier.memory.has_images:
        raise ValueError(
            "this model lacks its file of training images, which a session needs to keep the old classes; copy "
            "images-*.safetensors from the folder that it was taught in"
        )
    if (total := len(request.classes.union(state.classes))) > limits.CLASSES:
        raise ValueError(f"{total:,} classes is over the limit of {limits.CLASSES:,}")


def check_classes(state: State, request: Request) -> None:
    if (known := sorted(request.classes.intersection(state.classes))) and not request.extend:
        names = ", ".join(map(repr, known))
        raise ValueError(f"the model has already learned the class {names}; pass --extend to add images to it")


def check_labels(state: State, classes: Sequence[str], images: Images, lent: Images | None) -> None:
    """No class mostly repeats another's pictures, and none contradicts the model. `classes` names all labels."""
    memory = state.classifier.memory
    owners: dict[int, int] = dict(zip(memory.fingerprints.tolist(), memory.fingerprint_owners.tolist(), strict=True))
    pairs = zip(images.labels.tolist(), fingerprints(images.pixels).tolist(), strict=True)
    shared = Counter((label, owners.setdefault(picture, int(label))) for label, picture in pairs)
    sizes = images.labels.bincount().tolist()
    for (label, owner), count in shared.items():
        if label != owner and count > max(1, sizes[label] / 2):
            reason = f"{count} of the {sizes[label]} images of {classes[label]} are also images of {classes[owner]}"
            raise ValueError(
                contradictions.refusal(reason) if state.history else f"{reason}, so the two cannot be told apart"
            )
    for found, source in ((images, "these images"), (lent, "the images to rehearse")):
        if found:
            contradictions.check_labels(state, found, source)
