"""The demo's data: photographs and handwriting that scikit-learn and matplotlib bring, so that nothing downloads."""

from dataclasses import replace

import numpy as np
from PIL import Image

from ckpd_fast.data.decoding import Sample
from ckpd_fast.data.layouts import Parts, read_parts

NAME = "photos-then-digits"
_TILE = 56


def photos_then_digits(part: str) -> Parts:
    """Three classes of tiles, each cut from one photograph, and after them in sorted order the ten digits.

    The tiles do not overlap, and every third is a test image.
    """
    from matplotlib.cbook import get_sample_data
    from sklearn.datasets import load_sample_image

    with Image.open(str(get_sample_data("grace_hopper.jpg", asfileobj=False))) as picture:
        portrait = np.asarray(picture)
    photos = {
        "admiral": portrait,
        "blossom": load_sample_image("flower.jpg"),
        "building": load_sample_image("china.jpg"),
    }
    train: list[Sample] = []
    test: list[Sample] = []
    for label, photo in photos.items():
        for number, (row, column) in enumerate(np.ndindex(len(photo) // _TILE, photo.shape[1] // _TILE)):
            tile = photo[row * _TILE :, column * _TILE :][:_TILE, :_TILE]
            (train if (row + column) % 3 else test).append(Sample(tile, label, f"{label} {number}"))
    digits = read_parts("digits", None, "test")
    for samples, more in ((train, digits.train), (test, digits.held_out or [])):
        samples += [replace(sample, label=f"digit {sample.label}") for sample in more]
    return Parts(train, test if part == "test" else None)
