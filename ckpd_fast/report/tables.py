"""The tables that compare groups of runs."""

import statistics
from collections.abc import Callable, Mapping, Sequence
from operator import itemgetter
from typing import Any

from ckpd_fast.report.formats import Table, figure
from ckpd_fast.report.groups import Group, Run, forgetting, harmonic, kept
from ckpd_fast.report.published import Published, matching


def all_tables(groups: Sequence[Group]) -> dict[str, Table]:
    """By the name of their CSV file."""
    return {
        "summary": summary(groups),
        "accuracy": accuracy(groups),
        "base": _by_session("Accuracy on base classes (%)", groups, itemgetter("base_accuracy")),
        "novel": _by_session("Accuracy on novel classes (%)", groups, itemgetter("novel_accuracy")),
        "harmonic": _by_session("Harmonic mean of base and novel accuracy (%)", groups, harmonic),
        "retained": retained(groups),
        "time": time_by_stage(groups),
        "cost": cost(groups),
    }


def _published(groups: Sequence[Group]) -> list[Published]:
    return list(dict.fromkeys(entry for group in groups for entry in matching(group.first)))


def summary(groups: Sequence[Group]) -> Table:
    rows = []
    for group in groups:
        last = [run["sessions"][-1] for run in group.runs]
        rows.append(
            [
                group.label + ("" if all(run["complete"] for run in group.runs) else " (unfinished)"),
                str(len(group.runs)),
                figure(run["average_accuracy"] for run in group.runs),
                *(figure(session[key] for session in last) for key in ("accuracy", "base_accuracy", "novel_accuracy")),
                figure(map(harmonic, last)),
                figure(map(forgetting, group.runs)),
            ]
        )
    rows += [[p.label, "", figure([p.average]), figure(p.sessions[-1:]), "", "", "", ""] for p in _published(groups)]
    header = ["Run", "Seeds", "Average", "Last", "Base", "Novel", "Harmonic", "Forgetting"]
    note = (
        "Average is over all sessions, the base session included. Last, base, novel and harmonic are after the last. "
        "Forgetting is the mean fall of a class from its best accuracy. ± is the standard deviation over seeds."
    )
    return Table("Summary (%)", header, rows, note)


def accuracy(groups: Sequence[Group]) -> Table:
    table = _by_session("Accuracy by session (%)", groups, itemgetter("accuracy"))
    rows = [
        [*row, figure(run["average_accuracy"] for run in group.runs)]
        for row, group in zip(table.rows, groups, strict=True)
    ]
    for entry in _published(groups):
        cells = [entry.label, *(figure([value]) for value in entry.sessions)]
        rows.append([*cells, *[""] * (len(table.header) - len(cells)), figure([entry.average])])
    return Table(table.title, [*table.header, "Average"], rows)


def _by_session(title: str, groups: Sequence[Group], metric: Callable[[Mapping[str, Any]], float | None]) -> Table:
    sessions = range(max(len(group.first["sessions"]) for group in groups))

    def cell(group: Group, index: int) -> str:
        return figure(metric(session) for run in group.runs for session in run["sessions"][index : index + 1])

    rows = [[group.label, *(cell(group, index) for index in sessions)] for group in groups]
    return Table(title, ["Run", *map(str, sessions)], rows)


def retained(groups: Sequence[Group]) -> Table:
    later = range(1, max(len(group.first["sessions"]) for group in groups))

    def mean(run: Run) -> float | None:
        found = [value for taught in later if (value := kept(run, taught)) is not None]
        return statistics.fmean(found) if found else None

    rows = [
        [
            group.label,
            str(len(group.runs)),
            *(figure((kept(run, taught) for run in group.runs), 1) for taught in (0, *later)),
            figure(map(mean, group.runs), 1),
            figure(
                (run["sessions"][0]["base_accuracy"] - run["sessions"][-1]["base_accuracy"] for run in group.runs), 1
            ),
        ]
        for group in groups
    ]
    header = ["Run", "Seeds", "Base", *map(str, later), "Mean of later", "Base lost"]
    return Table("Each session's classes after the last session (%)", header, rows, "Scored among all classes.")


def over_time(group: Group) -> Table:
    sessions = range(len(group.first["sessions"]))
    rows = [
        [f"session {taught}", *(figure((kept(run, taught, after) for run in group.runs), 1) for after in sessions)]
        for taught in sessions
    ]
    return Table("Each session's classes over time (%)", ["Classes of", *(f"after {n}" for n in sessions)], rows)


def time_by_stage(groups: Sequence[Group]) -> Table:
    stages = list(dict.fromkeys(name for g in groups for session in g.first["sessions"] for name in session["stages"]))

    def seconds(group: Group, names: list[str]) -> str:
        totals = (sum(s["stages"].get(name, 0) for s in run["sessions"] for name in names) for run in group.runs)
        return figure(totals, 1)

    rows = [[group.label, *(seconds(group, [name]) for name in stages), seconds(group, stages)] for group in groups]
    return Table("Time by stage (s)", ["Run", *stages, "total"], rows, "Summed over sessions.")


def cost(groups: Sequence[Group]) -> Table:
    rows = [
        [f"{group.label}: {part.replace('_', ' ')}"]
        + [f"{counts[key]:,}" if counts.get(key) else "" for key in ("parameters", "flops", "state_updates")]
        for group in groups
        for part, counts in group.first.get("cost", {}).items()
    ]
    note = "For one image. FLOPs count the multiplies and adds of matmuls and convolutions."
    return Table("Cost at inference", ["Part", "Parameters", "FLOPs", "Scan state updates"], rows, note)


def per_class(group: Group) -> Table:
    sessions = group.first["sessions"]
    rows = [[name, *(figure([s["per_class"].get(name)], 1) for s in sessions)] for name in sessions[-1]["per_class"]]
    return Table("Accuracy by class and session (%)", ["Class", *map(str, range(len(sessions)))], rows)
