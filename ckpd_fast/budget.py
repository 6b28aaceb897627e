"""What a base session can afford: its backbone, its image size and its amount of training.

Times are those of two cores with AVX2 in int8, computed from sizes and never measured. So every machine makes the same
choice and trains the same model, and a faster one finishes sooner.
"""

import math
from collections import Counter
from collections.abc import Sequence
from statistics import median
from typing import NamedTuple

from ckpd_fast.config.schema import BaseSchedule, Config
from ckpd_fast.data.decoding import Sample
from ckpd_fast.models import Backbone

SMALL, BASE = "hf:facebook/dinov2-small", "hf:facebook/dinov2-base"
# Patches of 14 and of 16 pixels divide both sizes.
LOW, HIGH = 112, 224
_MEASURED = 32
# The default budget in seconds: a start, so much for each image, and a ceiling for small images and for photos.
_START, _EACH, _CEILING = 55, 0.55, {LOW: 150, HIGH: 280}
# Forward and backward, against forward alone.
_TRAINING = 2.85
FOR_CONFIDENCE = 128
"""So many images are scored before training, where none are held out of it."""


class Shape(NamedTuple):
    """Of a backbone's blocks, at one image size."""

    weights: int
    depth: int
    width: int
    patches: int
    drops_patches: bool = True

    def forward(self, patches: int | None = None) -> float:
        """Seconds for one image: the linear layers, the work on each channel, and attention."""
        tokens = 1 + (patches or self.patches)
        return tokens * (self.weights / 180e9 + self.depth * self.width * (1e-8 + tokens * 4.1e-11))


def shape_of(backbone: Backbone) -> Shape:
    weights = sum(parameter.numel() for block in backbone.blocks for parameter in block.parameters())
    if backbone.hierarchical:
        return Shape(weights, 0, 0, max(1, backbone.image_size // 16) ** 2, False)
    return Shape(weights, len(backbone.blocks), backbone.width, backbone.grid**2, backbone.drops_patches)


def _dinov2(name: str, size: int) -> Shape:
    width = {SMALL: 384, BASE: 768}[name]
    return Shape(144 * width**2, 12, width, (size // 14) ** 2)


def kept_patches(schedule: BaseSchedule, patches: int) -> int:
    """How many patches an image keeps while some are dropped."""
    return max(1, min(round((1 - schedule.drop_patches) * patches), schedule.max_patches or patches))


def _overhead(schedule: BaseSchedule, shape: Shape, sizes: Sequence[int]) -> float:
    """At most all but the steps: preparing the adapters, and scoring images before and after training."""
    before = max(schedule.start_images, math.ceil(FOR_CONFIDENCE / len(sizes)))
    scored = sum(min(size, before) + min(size, schedule.remember or size) for size in sizes)
    return 1.7e-7 * shape.weights + scored * shape.forward()


def _training(schedule: BaseSchedule, shape: Shape) -> float:
    """Seconds for one image in a step."""
    thinned = schedule.drop_until if schedule.drop_patches and shape.drops_patches else 0
    return _TRAINING * (
        thinned * shape.forward(kept_patches(schedule, shape.patches)) + (1 - thinned) * shape.forward()
    )


def _two_passes(schedule: BaseSchedule, shape: Shape, sizes: Sequence[int]) -> float:
    return _overhead(schedule, shape, sizes) + 2 * sum(sizes) * _training(schedule, shape)


def _seconds(schedule: BaseSchedule, size: int, sizes: Sequence[int]) -> float:
    if schedule.minutes:
        return 60 * schedule.minutes
    return min(_START + _EACH * sum(sizes), _CEILING[HIGH if size > LOW else LOW])


def choose(config: Config, samples: Sequence[Sample]) -> tuple[str, int | None]:
    """The backbone and the image size, for those of the two settings that are `"auto"`.

    It is the most accurate pair that has the time for two passes over the images.
    """
    name, size, sizes = config.backbone.name, config.backbone.image_size, [*Counter(s.label for s in samples).values()]
    sides = (min(sample.picture().size) for sample in samples[:: 1 + len(samples) // _MEASURED])
    suitable = (HIGH if median(sides) > (LOW + HIGH) / 2 else LOW) if size == "auto" else size
    if name != "auto":
        return name, suitable
    schedule, full = config.base, suitable or HIGH
    pairs = [(BASE, full), (SMALL, full)]
    if size == "auto" and full == HIGH:
        pairs[1:1] = [(BASE, 168)]
        pairs += [(SMALL, 168), (SMALL, LOW)] if schedule.minutes else []
    elif not schedule.minutes and full <= LOW:
        return SMALL, full
    seconds = _seconds(schedule, full, sizes)
    return next((pair for pair in pairs if _two_passes(schedule, _dinov2(*pair), sizes) <= seconds), pairs[-1])


def training_images(schedule: BaseSchedule, backbone: Backbone, sizes: Sequence[int]) -> float:
    """How many images the steps have the time for, with repeats. The default budget allows at least one pass."""
    shape = shape_of(backbone)
    left = _seconds(schedule, backbone.image_size, sizes) - _overhead(schedule, shape, sizes)
    return max(left / _training(schedule, shape), 0 if schedule.minutes else sum(sizes))
