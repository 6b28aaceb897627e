"""The tables and plots of what was learned and what was kept."""

import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace

from matplotlib.figure import Figure

from bench.pages.stored import read, read_all, table
from ckpd_fast.report import published
from ckpd_fast.report.formats import Table, markdown
from ckpd_fast.report.groups import Group, group_runs


def runs(*patterns: str) -> list[Group]:
    """Each pattern may end in ` as LABEL`, if its files are the seeds of one setting."""
    stored, labels = {}, {}
    for pattern, _, label in (pattern.partition(" as ") for pattern in patterns):
        stored |= (found := read_all(f"experiments/{pattern}"))
        labels |= {id(run): label for run in found.values()}
    # A method's own rate is in its stored settings, and would only lengthen every label.
    return [
        replace(group, label=labels[id(group.first)] or re.sub(r" session\.backbone_lr=\S+", "", group.label))
        for group in group_runs(stored)
    ]


def report_table(make: Callable[[Sequence[Group]], Table], *patterns: str) -> str:
    return markdown(make(runs(*patterns)))


def beside_the_paper(*patterns: str) -> str:
    rows = []
    for group in (group for pattern in patterns for group in runs(pattern)):
        run, config = group.first, group.first["config"]
        paper, sessions = published.headline(run), run["sessions"]
        assert paper and run["complete"] and config["data"]["eval"] == "test"
        size = [config["backbone"]["image_size"], sessions[0]["images"] // sessions[0]["classes"]]
        ours = f"{run['average_accuracy']:.2f} / {sessions[-1]['accuracy']:.2f}"
        minutes = f"{sum(session['seconds'] for session in sessions) / 60:.0f}"
        rows.append([group.label, *size, minutes, ours, f"{paper.average:.2f} / {paper.sessions[-1]:.2f}"])
    return table(["Average / last session", "Pixels", "Base images a class", "Minutes", "Ours", "The paper"], rows)


def _changes() -> dict[str, dict[float, tuple[float, float]]]:
    """By method and learning rate, the change in loss on the new text and on the old."""
    stored = read("whole/language-model")
    before, changes = stored["before"], defaultdict(dict)
    for run in stored["runs"]:
        changes[run["method"]][run["rate"]] = run["new"] - before["new"], run["old"] - before["old"]
    return changes


def language_model() -> str:
    changes = _changes()
    rates = sorted({rate for method in changes.values() for rate in method})
    rows = [[f"{rate:g}", *("{:+.3f} / {:+.3f}".format(*m[rate]) for m in changes.values())] for rate in rates]
    return table(["Learning rate", *changes], rows).replace("-0", "−0").replace("-1", "−1")


def language_model_plot() -> Figure:
    figure = Figure((7, 4), layout="constrained")
    axes = figure.subplots()
    for (method, changes), marker in zip(_changes().items(), "oxs", strict=True):
        # A run that diverged would squeeze the others into a corner. The table has it.
        points = {rate: (-new, old) for rate, (new, old) in changes.items() if new < 0}
        (line,) = axes.plot(*zip(*points.values(), strict=True), marker=marker, label=method)
        for rate, point in points.items() if marker != "x" else ():  # CorDA's points lie on ours
            axes.annotate(f"{rate:g}", point, (5, -11), textcoords="offset points", color=line.get_color(), size=8)
    axes.margins(0.08)
    axes.set(
        xlabel="learned: fall in held-out loss on code",
        ylabel="forgotten: rise in held-out loss on prose",
        title="Points are labelled with their learning rate. Lower right is better",
    )
    axes.grid(alpha=0.25)
    axes.legend(frameon=False)
    return figure
