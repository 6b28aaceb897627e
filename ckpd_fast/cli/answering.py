"""The commands that show a model images and leave it as it is: `predict`, `evaluate` and `audit`."""

import dataclasses
import json
import textwrap
import warnings
from collections import Counter
from collections.abc import Iterable, Sequence
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from ckpd_fast.cli import console, options
from ckpd_fast.report.formats import Table, csv_text, figure

_PAIRS_SHOWN = 10


class Format(StrEnum):
    csv = "csv"
    json = "json"


AsFormat = Annotated[Format, Option(help="Print the rows as csv or as json.")]


def predict(
    model: options.Model,
    path: Annotated[list[Path], Argument(metavar="PATH...", help="Image files, or folders of them.")],
    top_k: Annotated[int, Option(min=1, metavar="N", help="How many classes to give for each image, best first.")] = 1,
    format: AsFormat = Format.csv,
    set: options.Set = None,
    device: options.Device = None,
    probability: Annotated[bool, Option("--probability", help="Add how likely each answer is to be right.")] = False,
    unknown: Annotated[bool, Option("--unknown", help="Leave the label empty where no class fits.")] = False,
    skip_bad: Annotated[bool, Option("--skip-bad", help="Name an image that cannot be read, and go on.")] = False,
) -> None:
    """Print the path, label and score of each image.

    Example:
        ckpd predict model photos/unseen --probability --unknown
    """
    from ckpd_fast.data.folders import unlabelled
    from ckpd_fast.inference.answers import predictions
    from ckpd_fast.learner import stored_state
    from ckpd_fast.storage.manifest import read_manifest

    read_manifest(model)
    if not skip_bad and (missing := next((name for name in path if not name.exists()), None)):
        raise FileNotFoundError(f"cannot read the image {missing}: there is no such file or folder")
    state = stored_state(model, options.settings(set, device), scoring_only=True)
    with warnings.catch_warnings():
        warnings.filterwarnings("always", "skipped")
        warnings.showwarning = lambda message, *_, **__: console.say(f"warning: {message}")
        rows = predictions(state, unlabelled(path), top_k, probability, unknown, skip_bad)
        _print_rows(("path", "label", "score", "probability")[: 3 + probability], rows, format)


def evaluate(
    model: options.Model,
    folder: options.Folder,
    plot: Annotated[
        Path | None, Option(metavar="FILE", help="Where to draw the confusion matrix. The default is confusion.png.")
    ] = None,
    as_json: options.AsJson = False,
    set: options.Set = None,
    device: options.Device = None,
    page: Annotated[
        Path | None,
        Option(metavar="FILE", help="The page of confused images. The default is --plot with the suffix .html."),
    ] = None,
    wrong: Annotated[
        Path | None, Option(metavar="FILE", help="List each wrong image there as CSV: path, label, predicted.")
    ] = None,
    overwrite: Annotated[
        bool, Option("--overwrite", help="Replace these files even if this command did not write them.")
    ] = False,
) -> None:
    """Print the accuracy on labelled images, and show which classes are confused.

    Example:
        ckpd evaluate model photos/held-out --wrong wrong.csv
    """
    from ckpd_fast import files
    from ckpd_fast.data.folders import class_folders
    from ckpd_fast.inference import mistakes, scoring
    from ckpd_fast.learner import stored_state
    from ckpd_fast.report import plots
    from ckpd_fast.storage.manifest import stored_classes

    drawn = plot or Path("confusion.png")
    options.check_plot("--plot", drawn)
    drawn = drawn if drawn.suffix else drawn.with_suffix(".png")
    named = {"--plot": plot and drawn, "--page": page, "--wrong": wrong}
    outputs = {"--plot": drawn, "--page": page or drawn.with_suffix(".html")} | ({"--wrong": wrong} if wrong else {})
    if len({path.resolve() for path in outputs.values()}) < len(outputs):
        raise ValueError("--plot, --page and --wrong must name different files")
    for option, path in list(outputs.items()):
        if named[option] or overwrite or files.is_ours(path):
            options.check_output(option, path)
            options.check_replaceable(option, path, overwrite)
        else:
            console.say(f"warning: {path} was not written by this command, and stays; pass {option} or --overwrite")
            del outputs[option]
    samples = class_folders(folder, known=stored_classes(model))
    state = stored_state(model, options.settings(set, device), scoring_only=True)
    with console.watching() as callback:
        truth, predicted = scoring.classify(state, samples, callback)
    result = scoring.tally(state, truth, predicted)
    if as_json:
        print(json.dumps(dataclasses.asdict(result), indent=1))
    else:
        _show_accuracy(result)
    if "--plot" in outputs:
        plots.save(plots.confusion(result.confusion), drawn)
    if "--page" in outputs:
        mistakes.write_page(state, samples, predicted, outputs["--page"])
    if wrong:
        files.write_text(wrong, files.MISTAKES_HEADER + csv_text(mistakes.wrong(state, samples, predicted)))
    console.say(f"wrote {', '.join(map(str, outputs.values())) or 'no file'}")


def _show_accuracy(result: Any) -> None:
    sizes = {name: sum(row.values()) for name, row in result.confusion.items()}
    rows = [[name, str(sizes[name]), figure([value])] for name, value in result.per_class.items()]
    console.show(Table("Accuracy by class (%)", ["Class", "Images", "Accuracy"], rows))
    pairs = Counter({(a, b): count for a, row in result.confusion.items() for b, count in row.items() if a != b})
    if rows := [[a, b, f"{count} of {sizes[a]}"] for (a, b), count in pairs.most_common(_PAIRS_SHOWN)]:
        console.show(Table("Most frequent mistakes", ["Class", "Mistaken for", "Images"], rows), figures=False)
    overall = [figure([value]) for value in (result.accuracy, result.base_accuracy, result.novel_accuracy)]
    header = ["Images", "All classes", "Base classes", "Later classes"]
    console.show(Table("Accuracy (%)", header, [[str(result.images), *overall]]))


def audit(
    model: options.Model,
    folder: options.Folder,
    format: AsFormat = Format.csv,
    set: options.Set = None,
    device: options.Device = None,
    level: options.Level = None,
) -> None:
    """List the images that are probably in the wrong class folder, worst first, and then duplicates.

    The folder may be the one that the model learned from, or hold classes that it has yet to learn.

    Example:
        ckpd audit model photos/first > suspects.csv
    """
    from ckpd_fast.cli import account
    from ckpd_fast.data.folders import class_folders
    from ckpd_fast.inference import audit
    from ckpd_fast.learner import stored_state
    from ckpd_fast.storage.manifest import stored_classes

    samples = class_folders(folder, level, stored_classes(model))
    state = stored_state(model, options.settings(set, device), scoring_only=True)
    with console.watching() as callback:
        findings = audit.audit(state, samples, callback)
    _print_rows(audit.Finding._fields, findings, format)
    console.say(account.of_audit(findings, len(samples)))


def _print_rows(header: Sequence[str], rows: Iterable[Sequence[Any]], format: Format) -> None:
    """As they come. The opening waits for the first row, so that an error prints nothing else."""
    opening, between, closing = ("[\n", ",\n", "\n]\n") if format == Format.json else (csv_text([header]), "", "")
    before = opening
    for row in rows:
        if format == Format.json:
            text = textwrap.indent(json.dumps(dict(zip(header, row, strict=True)), indent=1), " ")
        else:
            text = csv_text([[f"{cell:.4f}" if isinstance(cell, float) else cell or "" for cell in row]])
        print(before, text, sep="", end="")
        before = between
    print(opening * (before == opening), closing, sep="", end="")
