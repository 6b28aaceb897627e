"""Figures of timings: ratios over shapes, a roofline and a timeline."""

import textwrap
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.ticker import FormatStrFormatter, LogLocator, NullFormatter

from ckpd_fast.report.plots import literal
from ckpd_fast.report.profile import kind_of, kinds
from ckpd_fast.report.speed import Timings

_COLOURED = 9
_LABELLED = 4  # points of each stage


def over_shapes(every: Sequence[Timings]) -> Figure | None:
    """A row for each case, under its comparison, and a mark for each file."""
    titles = {race.target: each.title(race) for each in every for race in each.races}
    if not titles:
        return None
    labels: list[str] = []
    rows = {}
    for target, title in titles.items():
        labels.append(title)
        for case in dict.fromkeys(race.case for each in every for race in each.races if race.target == target):
            rows[target, case] = len(labels)
            labels.append(textwrap.shorten(case, 90))
    figure = Figure((11, 1.3 + 0.2 * len(every) + 0.24 * len(labels)), layout="constrained")
    axes = figure.subplots()
    for index, each in enumerate(every):
        if each.races:
            median, least, most = np.array([race.ratios for race in each.races]).T
            places = np.array([rows[race.target, race.case] for race in each.races]) + 0.6 * (
                (index + 0.5) / len(every) - 0.5
            )
            errors = np.abs([median - least, most - median])
            axes.errorbar(
                median, places, xerr=errors, fmt="o", markersize=4, color=f"C{index}", label=literal(f" {each.label}")
            )
    axes.axvline(1, color="black", linewidth=1)
    axes.set(xscale="log", xlabel="times as fast as the fastest peer", ylim=(len(labels) - 0.4, -0.6))
    axes.xaxis.set(major_locator=LogLocator(subs=(1, 1.5, 2, 3, 5)), major_formatter=FormatStrFormatter("%g"))
    axes.xaxis.set_minor_formatter(NullFormatter())
    axes.set_yticks(range(len(labels)), list(map(literal, labels)), size=8)
    for row, label in enumerate(axes.get_yticklabels()):
        label.set_fontweight("normal" if row in rows.values() else "bold")
    axes.grid(alpha=0.25)
    figure.legend(loc="outside upper right", frameon=False)
    return figure


def roofline(record: Mapping[str, Any]) -> Figure | None:
    """Each kind of layer that multiplies matrices, under the ceilings of this machine."""
    limits, figure = record["limits"], Figure((11, 5.5), layout="constrained")
    axes, intensities, rates = figure.subplots(), list[float](), list[float]()
    for index, stage in enumerate(record["stages"]):
        found = [k for k in kinds(record["layers"], stage["name"]) if k["flops"] and k["bytes_moved"] and k["seconds"]]
        x, y = [k["flops"] / k["bytes_moved"] for k in found], [k["flops"] / k["seconds"] / 1e9 for k in found]
        sizes = [15 + 600 * k["seconds"] / stage["layer_seconds"] for k in found]
        axes.scatter(x, y, sizes, f"C{index}", alpha=0.6, label=stage["name"], zorder=3)
        intensities, rates = intensities + x, rates + y
        # The slowest, and the one furthest below its roof.
        for place in {0, min(range(len(found[: _LABELLED * 2])), key=y.__getitem__)} if found else ():
            name = literal(".".join(found[place]["name"].split(".")[-2:]))
            axes.annotate(name, (x[place], y[place]), (8, -12), textcoords="offset points", size=8, color=f"C{index}")
    if not rates:
        return None
    peaks = {dtype: rate / 1e9 for dtype, rate in limits["flops_per_second"].items()}
    ridge = max(peaks.values()) * 1e9 / limits["bytes_per_second"]
    reach = np.geomspace(min(*intensities, ridge) / 4, max(*intensities, ridge) * 3, 200)
    for dtype, peak in peaks.items():
        axes.plot(reach, np.minimum(peak, reach * limits["bytes_per_second"] / 1e9), color="black", linewidth=1)
        axes.annotate(
            f"{literal(dtype)}: {peak:,.0f}", (reach[-1], peak), (-2, 3), textcoords="offset points", ha="right", size=9
        )
    axes.set(xscale="log", yscale="log", xlabel="operations for each byte moved", ylabel="billion operations a second")
    axes.set(
        xlim=(reach[0], reach[-1]), ylim=(min(*rates, min(peaks.values()) / 4) / 2, max(*rates, *peaks.values()) * 1.6)
    )
    axes.set_title(
        f"Roofline, with memory at {limits['bytes_per_second'] / 1e9:,.0f} GB/s. Areas are shares of a stage"
    )
    axes.grid(alpha=0.25)
    for handle in axes.legend(loc="lower right").legend_handles:
        handle.set_sizes([40])  # type: ignore[union-attr]
    return figure


def timeline(record: Mapping[str, Any]) -> Figure:
    """Each stage on a clock of its own. The slowest kinds of layer have colours."""
    shares: Any = Counter()
    for stage in record["stages"]:
        for layer, _, seconds, _ in record["timeline"][stage["name"]]:
            shares[kind_of(layer)] += seconds / stage["layer_seconds"]
    palette = [f"C{index}" for index in range(10) if index != 7]  # that one is grey
    colours = dict(zip((kind for kind, _ in shares.most_common(_COLOURED)), palette, strict=False))
    figure = Figure((11, 1.4 + 0.85 * len(record["stages"])), layout="constrained")
    for axes, stage in zip(figure.subplots(len(record["stages"]), squeeze=False)[:, 0], record["stages"], strict=True):
        spans = record["timeline"][stage["name"]]
        for lane in {lane for *_, lane in spans}:
            own = [span for span in spans if span[3] == lane]
            faces = [colours.get(kind_of(layer), "silver") for layer, *_ in own]
            axes.broken_barh(
                [(1e3 * start, 1e3 * seconds) for _, start, seconds, _ in own], (lane, 0.92), facecolors=faces
            )
        axes.set(xlim=(0, 1e3 * stage["layer_seconds"]), yticks=[])
        axes.set_ylabel(literal(stage["name"]), rotation=0, ha="right", va="center")
    axes.set_xlabel("ms")
    names = [*map(literal, colours), "the others"]
    handles = [Patch(color=colour) for colour in (*colours.values(), "silver")]
    figure.legend(handles, names, loc="outside lower center", ncols=3, frameon=False, fontsize=8)
    return figure
