"""Figures. They use no pyplot state, and never read users' text as mathematics."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from torch import Tensor

from ckpd_fast.files import MARK, replacing
from ckpd_fast.report.groups import Group, Run

# With more rows or columns than this, names would overlap.
_NAMED = 120
_CONFUSED = 200


def literal(text: str) -> str:
    return text.replace("$", r"\$")


# So that a later command knows the file for one that it may replace.
_MARKED: dict[str, dict[str, Any]] = {
    **{suffix: {"metadata": {"Creator": MARK}} for suffix in (".png", ".svg", ".pdf", ".eps", ".ps")},
    **{suffix: {"pil_kwargs": {"comment": MARK}} for suffix in (".jpg", ".jpeg")},
}


def save(figure: Figure, path: Path) -> None:
    """In the format that the suffix names."""
    # Many publishers refuse the Type 3 fonts that matplotlib embeds by default.
    with replacing(path if path.suffix else path.with_suffix(".png")) as draft, rc_context({"pdf.fonttype": 42}):
        figure.savefig(draft, dpi=130, **_MARKED.get(draft.suffix.lower(), {}))


def _sessions_axis(axes: Axes, title: str) -> None:
    axes.set(title=title, xlabel="session")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    axes.grid(alpha=0.25)


def accuracy_curves(groups: Sequence[Group]) -> Figure:
    """Bands are one standard deviation over seeds."""
    figure = Figure((11, 3.4 + 0.2 * len(groups)), layout="constrained")
    panels = {"All classes": "accuracy", "Base classes": "base_accuracy", "Novel classes": "novel_accuracy"}
    for axes, (title, key) in zip(figure.subplots(1, 3), panels.items(), strict=True):
        for group in groups:
            values = np.array([[session[key] for session in run["sessions"]] for run in group.runs], dtype=float)
            mean, spread = values.mean(0), values.std(0, ddof=min(1, len(values) - 1))
            (line,) = axes.plot(mean, marker="o", markersize=4)
            axes.fill_between(range(len(mean)), mean - spread, mean + spread, color=line.get_color(), alpha=0.15)
        _sessions_axis(axes, f"{title} (%)")
    labels = [literal(group.label) for group in groups]
    figure.legend(figure.axes[0].lines, labels, loc="outside lower left", frameon=False)
    return figure


def class_curves(run: Run) -> Figure:
    """A thin line for each class, and a thick one for the mean of the classes that each session brought."""
    figure = Figure((11, 3.8), layout="constrained")
    axes, sessions = figure.subplots(), run["sessions"]
    for first, session in enumerate(sessions):
        curves = np.array([[later["per_class"][name] for name in session["new_classes"]] for later in sessions[first:]])
        steps, colour = range(first, len(sessions)), f"C{first % 10}"
        axes.plot(steps, curves, color=colour, alpha=0.2, linewidth=0.7, marker=".", markersize=3)
        axes.plot(steps, curves.mean(1), color=colour, linewidth=2.5, marker="o", zorder=3)
    _sessions_axis(axes, "Accuracy of each class (%), coloured by the session that brought it")
    return figure


def layer_map(run: Run) -> Figure | None:
    """Each candidate's score in each session, with the chosen layers marked. None if no session scored layers."""
    sessions = {index: session for index, session in enumerate(run["sessions"]) if session["scores"]}
    layers = list(dict.fromkeys(name for session in sessions.values() for name in session["scores"]))
    scores = np.array([[session["scores"].get(name) for name in layers] for session in sessions.values()], dtype=float)
    if not (scores > 0).any():
        return None
    figure = Figure((11, 3 + 0.25 * len(sessions)), layout="constrained")
    axes = figure.subplots()
    image = axes.imshow(scores, norm=LogNorm(), cmap="viridis_r", aspect="auto")
    for row, session in enumerate(sessions.values()):
        columns = [layers.index(name) for name in session["layers"]]
        axes.scatter(columns, [row] * len(columns), color="crimson", edgecolors="white", s=30)
    axes.set(title="Layer scores (lower is better) and the chosen layers", ylabel="session")
    axes.set_yticks(range(len(sessions)), list(map(str, sessions)))
    _name_ticks(axes.xaxis, layers, rotation=90)
    figure.colorbar(image, label="energy" if run["config"]["adapt"]["select"] == "energy" else "ASR")
    return figure


def confusion(counts: Mapping[str, Mapping[str, int]]) -> Figure:
    """Each true class's share of images by given label. Of many classes, the least accurate are shown."""
    shares = {true: {given: n / sum(row.values()) for given, n in row.items()} for true, row in counts.items()}
    worst = set(sorted(shares, key=lambda name: shares[name].get(name, 0))[:_CONFUSED])
    rows = [name for name in shares if name in worst]
    columns = list(dict.fromkeys([*rows, *(given for name in rows for given in shares[name])]))[: 2 * _CONFUSED]
    side = min(16, 5 + 0.1 * len(columns))
    figure = Figure((side + 1, side), layout="constrained")
    axes = figure.subplots()
    matrix = [[100 * shares[true].get(given, 0) for given in columns] for true in rows]
    figure.colorbar(axes.imshow(matrix, cmap="Blues", vmin=0, vmax=100), label="% of the true class", shrink=0.6)
    title = "Confusion" if len(rows) == len(shares) else f"Confusion of the {len(rows)} least accurate classes"
    axes.set(title=title, xlabel="predicted", ylabel="true")
    _name_ticks(axes.xaxis, columns, rotation=90)
    _name_ticks(axes.yaxis, rows, rotation=0)
    return figure


def spectra(values: Mapping[str, Tensor], scores: Mapping[str, float], selected: Sequence[str]) -> Figure:
    """Each layer's singular values of W Ĉ, and its ASR."""
    figure = Figure((11, 9), layout="constrained")
    above, below = figure.subplots(2)
    colours = {name: f"C{index % 10}" for index, name in enumerate(selected)}
    for name, spectrum in values.items():
        style: dict[str, Any] = {"label": literal(name), "zorder": 3} if name in colours else {"linewidth": 0.5}
        above.semilogy((spectrum / spectrum[0]).numpy(), color=colours.get(name, "silver"), **style)
    above.set(title="Spectra, with the chosen layers in colour", xlabel="component", ylabel="σ / σ_max")
    above.legend(fontsize=8)
    heights = np.nan_to_num(list(scores.values()), posinf=np.nan)
    below.bar(range(len(scores)), heights, color=[colours.get(name, "silver") for name in scores], log=True)
    below.set(title="ASR (lower is better)", xlim=(-1, len(scores)))
    _name_ticks(below.xaxis, list(scores), rotation=90)
    return figure


def _name_ticks(axis: Any, names: Sequence[str], rotation: int) -> None:
    if len(names) <= _NAMED:
        axis.set_ticks(
            range(len(names)), list(map(literal, names)), rotation=rotation, size=7 if len(names) > 30 else 9
        )
