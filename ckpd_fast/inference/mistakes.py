"""The images that a model got wrong, as rows and as a page of pictures."""

import base64
import dataclasses
import io
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from PIL import Image
from torch import Tensor

from ckpd_fast.data.decoding import Sample
from ckpd_fast.data.splits import by_class
from ckpd_fast.files import write_text
from ckpd_fast.state import State

_PAIRS, _WRONG, _EXAMPLES = 30, 6, 3
_SIDE = 160


def wrong(state: State, samples: Sequence[Sample], predicted: Tensor) -> list[tuple[str, str, str]]:
    """The path, true class and predicted class of each wrong image."""
    classes = state.classes
    given = zip(samples, (classes[number] for number in predicted.tolist()), strict=True)
    return [(sample.name, sample.label, label) for sample, label in given if label != sample.label]


def write_page(state: State, samples: Sequence[Sample], predicted: Tensor, path: Path) -> None:
    """One HTML file with the most confused pairs: the wrong images, beside images of the class that they went to."""
    from jinja2 import Environment

    classes, cells, own = state.classes, defaultdict(list), by_class(samples)
    for sample, number in zip(samples, predicted.tolist(), strict=True):
        cells[sample.label, classes[number]].append(sample)
    confused = [(true, given) for true, given in cells if true != given]
    confused.sort(key=lambda pair: (-len(cells[pair]), len(own[pair[0]])))
    # The pictures are shown as the model sees them, which is often the reason for a mistake.
    prepare = dataclasses.replace(state.classifier.backbone.preprocess, size=_SIDE)

    def pictures(chosen: Sequence[Sample]) -> list[dict[str, str]]:
        return [{"name": s.name, "file": Path(s.name).name, "source": _inline(prepare(s))} for s in chosen]

    def examples(name: str) -> list[dict[str, str]]:
        """Those that the model got right come first. A page is passed on, so it never shows an exemplar."""
        return pictures((cells.get((name, name)) or own.get(name, []))[:_EXAMPLES])

    pairs = [
        {
            "true": true,
            "given": given,
            "count": len(cells[true, given]),
            "of": len(own[true]),
            "back": len(cells.get((given, true), ())),
            "wrong": pictures(cells[true, given][:_WRONG]),
            "examples": examples(given),
        }
        for true, given in confused[:_PAIRS]
    ]
    source = Path(__file__).with_suffix(".html").read_text(encoding="utf-8")
    mistakes = sum(len(cells[pair]) for pair in confused)
    page = Environment(autoescape=True, trim_blocks=True).from_string(source)
    write_text(path, page.render(pairs=pairs, all_pairs=len(confused), mistakes=mistakes, images=len(samples)))


def _inline(pixels: Tensor) -> str:
    Image.fromarray(pixels.permute(1, 2, 0).numpy()).save(file := io.BytesIO(), "JPEG", quality=85)
    return "data:image/jpeg;base64," + base64.b64encode(file.getvalue()).decode()
