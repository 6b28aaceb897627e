"""The table and the curves of `bench/forgetting.py`."""

from collections import defaultdict

import numpy as np
from matplotlib.figure import Figure

from bench.pages import stored

_TASKS = {"signs": "Traffic signs", "letters": "Letters", "text": "Code"}
_METHODS = {"guarded": "Guarded", "lora": "LoRA"}


def _changes(task: str, method: str) -> dict[float, np.ndarray]:
    """By learning rate, a row for each seed: how much was learned, and how much forgotten."""
    study, rows = stored.read(f"whole/forgetting-{task}"), defaultdict(list)
    for run in study["runs"]:
        if run["method"] == method:
            rows[run["rate"]].append((study["before"]["new"] - run["new"], run["old"] - study["before"]["old"]))
    return {rate: np.array(rows[rate]) for rate in sorted(rows)}


def _forgotten_by_lora(task: str, learned: float) -> float | None:
    """On the line from no training through LoRA's means, up to its best. None if LoRA never learns so much."""
    means = np.array([(0, 0), *(seeds.mean(0) for seeds in _changes(task, "lora").values())])
    rising = means[: means[:, 0].argmax() + 1]
    return float(np.interp(learned, *rising.T)) if 0 < learned <= rising[-1, 0] else None


def table() -> str:
    rows = []
    for task, title in _TASKS.items():
        for method, name in _METHODS.items():
            for rate, seeds in _changes(task, method).items():
                cells = [f"{column.mean():.3f} ± {column.std(ddof=1):.3f}".replace("-", "−") for column in seeds.T]
                other = None if method == "lora" else _forgotten_by_lora(task, seeds[:, 0].mean())
                rows.append([title, name, f"{rate:g}", *cells, "" if other is None else f"{other:.3f}"])
    header = ["Task", "Adapters", "Learning rate", "Learned", "Forgotten", "LoRA forgets, at equal learning"]
    return stored.table(header, rows, words=2)


def plot() -> Figure:
    figure = Figure((10, 3.4), layout="constrained")
    for axes, (task, title) in zip(figure.subplots(1, len(_TASKS)), _TASKS.items(), strict=True):
        for (method, name), marker in zip(_METHODS.items(), "os", strict=True):
            # A rate that diverged would squeeze the others into a corner. The table has it.
            runs = {rate: seeds for rate, seeds in _changes(task, method).items() if seeds[:, 0].mean() > 0}
            (line,) = axes.plot(*np.array([seeds.mean(0) for seeds in runs.values()]).T, marker=marker, label=name)
            axes.scatter(*np.concatenate(list(runs.values())).T, s=6, color=line.get_color(), alpha=0.5)
            for rate, seeds in runs.items():
                axes.annotate(f"{rate:g}", seeds.mean(0), (4, -10), textcoords="offset points", size=7)
        axes.margins(0.1)
        axes.grid(alpha=0.25)
        axes.set(title=title, xlabel="learned")
    figure.axes[0].set_ylabel("forgotten")
    figure.axes[0].legend(frameon=False)
    return figure
