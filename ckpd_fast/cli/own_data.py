"""The commands of a model's life, from `ckpd train` to `ckpd export`."""

import dataclasses
import json
import textwrap
import warnings
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from ckpd_fast.cli import console, options
from ckpd_fast.report.formats import Table, csv_text, figure


class Format(StrEnum):
    csv = "csv"
    json = "json"


Model = Annotated[Path, Argument(help="A model folder.")]
AsJson = Annotated[bool, Option("--json", help="Print JSON in place of tables.")]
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
    from ckpd_fast import runtime, teach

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
    extend: Annotated[bool, Option("--extend", help="Let the folder hold more images of known classes too.")] = False,
    out: Annotated[Path | None, Option(metavar="MODEL", help="Write there, and leave the original as it is.")] = None,
    recipe: Annotated[str | None, Option(help="From now on, learn as this preset or TOML file does.")] = None,
) -> None:
    """Add classes from a few images each: one more session."""
    from ckpd_fast import runtime, teach

    settings = options.settings(set, device)
    with runtime.process_group(settings.get("runtime.device", "auto")):
        with console.watching(tensorboard) as callback:
            learner = teach.learn(
                folder, model, settings, resume=resume, callback=callback, extend=extend, out=out, recipe=recipe
            )
        record = learner.sessions[-1]
        console.say(_account(record))
        for pair in record.get("confusable", ()):
            console.say(f"{pair['class']} is easily confused with {pair['with']}")
        console.say(f"{out or model} knows {len(learner.classes)} classes")


def _account(record: dict[str, Any]) -> str:
    lists = (("learned", record["new_classes"]), ("extended", record.get("extended_classes")))
    taught = " and ".join(f"{verb} {', '.join(names)}" for verb, names in lists if names)
    how = f"in {record['steps']} steps with {len(record['layers'])} adapters" if record["steps"] else "without training"
    return f"{taught} from {record['images']} images, {how}"


def forget(model: Model, names: Annotated[list[str], Argument(metavar="CLASS...")]) -> None:
    """Remove classes, with their stored images and statistics."""
    from ckpd_fast import teach

    with teach.editing(model) as learner:
        learner.forget(names)
    console.say(f"{model} knows {len(learner.classes)} classes")


def rename(model: Model, old: str, new: str) -> None:
    """Give a class another name."""
    from ckpd_fast import teach

    with teach.editing(model) as learner:
        learner.rename(old, new)
    console.say(f"{old} is now {new}")


def info(model: Model, as_json: AsJson = False) -> None:
    """Print a model's classes with their image counts, its sessions, its backbone and its size."""
    from ckpd_fast.storage.manifest import read_info

    facts = read_info(model)
    if as_json:
        print(json.dumps(facts, indent=1))
        return
    print(f"{facts['backbone']} at {facts['image_size']} px, {facts['head']} head, recipe {facts['recipe']}")
    print(f"{len(facts['classes']):,} classes, {facts['bytes'] / 1e6:.1f} MB")
    for number, record in enumerate(facts["sessions"]):
        extended = "".join(f", more of {name}" for name in record["extended_classes"])
        print(f"\nSession {number}: {record['images']} images, {record['steps']} steps{extended}")
        print("".join(f"{facts['images'][name]:>8}  {name}\n" for name in record["new_classes"]), end="")


def predict(
    model: Model,
    path: Annotated[list[Path], Argument(help="Image files, or folders of them.")],
    top_k: Annotated[int, Option(min=1, help="Rows for each image, best first.")] = 1,
    format: Format = Format.csv,
    set: options.Set = None,
    device: options.Device = None,
    probability: Annotated[bool, Option("--probability", help="Add the calibrated probability.")] = False,
    unknown: Annotated[bool, Option("--unknown", help="Leave the label empty where no class fits.")] = False,
    skip_bad: Annotated[bool, Option("--skip-bad", help="Name an image that cannot be read, and go on.")] = False,
) -> None:
    """Print path, label and score for each image."""
    from ckpd_fast import teach

    learner = teach.for_scoring(model, options.settings(set, device))
    header = ("path", "label", "score", "probability")[: 3 + probability]
    opening, closing = ("[\n", "\n]\n") if format == Format.json else (csv_text([header]), "")
    with warnings.catch_warnings():
        warnings.filterwarnings("always", "skipped")
        warnings.showwarning = lambda message, *_, **__: console.say(str(message))
        # The opening waits for the first row, so that an error prints nothing else.
        before = opening
        for row in learner.stream(path, top_k, probability=probability, unknown=unknown, skip_bad=skip_bad):
            if format == Format.json:
                print(
                    before,
                    textwrap.indent(json.dumps(dict(zip(header, row, strict=True)), indent=1), " "),
                    sep="",
                    end="",
                )
            else:
                print(before, csv_text([(*row[:2], *(f"{value:.4f}" for value in row[2:]))]), sep="", end="")
            before = ",\n" if format == Format.json else ""
    print(opening * (before == opening), closing, sep="", end="")


def evaluate(
    model: Model,
    folder: Folder,
    plot: Annotated[Path, Option(metavar="FILE", help="Where to draw the confusion matrix.")] = Path("confusion.png"),
    as_json: AsJson = False,
    set: options.Set = None,
    device: options.Device = None,
) -> None:
    """Print the accuracy on each class and on all, and plot the confusion matrix."""
    from ckpd_fast import teach
    from ckpd_fast.report import plots

    result = teach.for_scoring(model, options.settings(set, device)).evaluate(folder)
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
    from ckpd_fast.learner import Learner

    Learner.load(model, {"runtime.device": "cpu"}).export(out, onnx=onnx)
    console.say(f"wrote {out}")
