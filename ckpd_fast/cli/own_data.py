"""`ckpd train`, `learn`, `predict`, `evaluate` and `export`."""

import dataclasses
import json
from enum import StrEnum
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from ckpd_fast import runtime, teach
from ckpd_fast.cli import console, options
from ckpd_fast.learner import Learner
from ckpd_fast.report.formats import Table, csv_text, figure


class Format(StrEnum):
    csv = "csv"
    json = "json"


Model = Annotated[Path, Argument(help="A model folder.")]
Folder = Annotated[Path, Argument(help="One folder of images for each class.")]


def train(
    folder: Folder,
    out: Annotated[Path, Option(metavar="MODEL", help="The model folder to write.")],
    preset: Annotated[str, Option(help="A preset's name, or a TOML file.")] = "small",
    seed: options.Seed = None,
    set: options.Set = None,
    device: options.Device = None,
    resume: options.Resume = False,
    overwrite: options.Overwrite = False,
    tensorboard: options.TensorBoard = None,
) -> None:
    """Learn the first classes: the base session."""
    settings = options.settings(set, device, {"seed": seed})
    with runtime.process_group(settings.get("runtime.device", "auto")), console.watching(tensorboard) as callback:
        learner = teach.train(folder, out, preset, settings, resume=resume, overwrite=overwrite, callback=callback)
        console.say(f"{out} knows {len(learner.classes)} classes")


def learn(
    model: Model,
    folder: Folder,
    set: options.Set = None,
    device: options.Device = None,
    resume: options.Resume = False,
    tensorboard: options.TensorBoard = None,
) -> None:
    """Add classes from a few images each: one more session, in place."""
    settings = options.settings(set, device)
    with runtime.process_group(settings.get("runtime.device", "auto")), console.watching(tensorboard) as callback:
        learner = teach.learn(folder, model, settings, resume=resume, callback=callback)
        console.say(f"{model} knows {len(learner.classes)} classes")


def predict(
    model: Model,
    path: Annotated[list[Path], Argument(help="Image files, or folders of them.")],
    top_k: Annotated[int, Option(min=1, help="Rows for each image, best first.")] = 1,
    format: Format = Format.csv,
    set: options.Set = None,
    device: options.Device = None,
) -> None:
    """Print path, label and score for each image."""
    predictions = Learner.load(model, options.settings(set, device)).predict(path, top_k)
    if format == Format.json:
        rows = [{"path": image, "label": label, "score": score} for image, label, score in predictions]
        print(json.dumps(rows, indent=1))
    else:
        cells = [(image, label, f"{score:.4f}") for image, label, score in predictions]
        print(csv_text([("path", "label", "score"), *cells]), end="")


def evaluate(
    model: Model,
    folder: Folder,
    plot: Annotated[Path, Option(metavar="FILE", help="Where to draw the confusion matrix.")] = Path("confusion.png"),
    as_json: Annotated[bool, Option("--json", help="Print JSON in place of tables.")] = False,
    set: options.Set = None,
    device: options.Device = None,
) -> None:
    """Print the accuracy on each class and on all, and plot the confusion matrix."""
    from ckpd_fast.report import plots

    result = Learner.load(model, options.settings(set, device)).evaluate(folder)
    if as_json:
        print(json.dumps(dataclasses.asdict(result), indent=1))
    else:
        counts = {name: str(sum(row.values())) for name, row in result.confusion.items()}
        rows = [[name, counts[name], figure([value])] for name, value in result.per_class.items()]
        console.show(Table("Accuracy by class (%)", ["Class", "Images", "Accuracy"], rows))
        overall = [figure([value]) for value in (result.accuracy, result.base_accuracy, result.novel_accuracy)]
        console.show(Table("Accuracy (%)", ["Images", "All", "Base", "Novel"], [[str(result.images), *overall]]))
    plots.save(plots.confusion(result.confusion), plot)
    console.say(f"wrote {plot}")


def export(
    model: Model,
    out: Annotated[Path, Argument(help="A new or empty folder.")],
    onnx: Annotated[bool, Option("--onnx", help="Also write classifier.onnx.")] = False,
) -> None:
    """Write the backbone in its own library's format, and the classifier for use without this package."""
    Learner.load(model, {"runtime.device": "cpu"}).export(out, onnx=onnx)
    console.say(f"wrote {out}")
