"""A profile as text, as a Chrome trace and as a page."""

import json
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ckpd_fast import files
from ckpd_fast.report.formats import Table, plain

Record = Mapping[str, Any]
_PRINTED_ROWS = 6  # for each stage


@dataclass(frozen=True, repr=False)
class Profile:
    """The result of `profile`. It prints as a table.

    Example:
        >>> import tempfile
        >>> import torch
        >>> import ckpd_fast as ckpd
        >>> report = ckpd.profile(torch.nn.Sequential(torch.nn.Linear(32, 32)), [torch.randn(64, 32)], rank=4)
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     report.save(f"{folder}/profile.json")
    """

    record: Record
    """What `save` writes."""
    plan: Any = None
    """The `Plan` that was timed, unless the model had adapters already."""

    @property
    def layers(self) -> list[dict[str, Any]]:
        """For each module, without its children: "name", "seconds", "share_of_limit", and the same by "stages"."""
        return self.record["layers"]

    @property
    def stages(self) -> list[dict[str, Any]]:
        """For each: "name", "seconds", "share_of_limit", "peak_bytes", and the sum of its layers' "layer_seconds"."""
        return self.record["stages"]

    def __repr__(self) -> str:
        tables = by_stage(self.record), by_kind(self.record, _PRINTED_ROWS), advice(self.record)
        return "\n\n".join([*(plain(table) for table in tables if table.rows), verdict(self.record)])

    def save(self, path: files.PathLike) -> None:
        """Write JSON, or a page with a roofline and a timeline if the name ends in `.html`."""
        if Path(path).suffix.lower() in (".html", ".htm"):
            from ckpd_fast.report import speed_page

            speed_page.write([], {self.record["model"]: self.record}, Path(path))
        else:
            files.write_json(Path(path), {"about": files.MARK, **self.record})

    def save_trace(self, path: files.PathLike) -> None:
        """Write the stages and their layers for Perfetto, or for Chrome's `about:tracing`."""
        events, offset = [], 0.0
        for stage in self.stages:
            name, seconds = stage["name"], stage["layer_seconds"]
            for layer, start, length, lane in [(name, 0, seconds, -1), *self.record["timeline"][name]]:
                times = {"ts": 1e6 * (offset + start), "dur": 1e6 * length}
                events.append({"name": layer, "cat": name, "ph": "X", "pid": 0, "tid": lane + 1, **times})
            offset += seconds
        files.write_text(Path(path), json.dumps({"otherData": {"about": files.MARK}, "traceEvents": events}))


def kind_of(layer: str) -> str:
    """One name for the same layer of every block."""
    return re.sub(r"(?<=\.)\d+(?=\.)", "*", layer, count=1)


def kinds(layers: Iterable[Record], stage: str) -> list[dict[str, Any]]:
    """A stage's layers, added up by kind, the slowest first."""
    groups = defaultdict(list)
    for layer in layers:
        if stage in layer["stages"]:
            groups[kind_of(layer["name"])].append(layer["stages"][stage] | {"name": layer["name"]})
    found = []
    for kind, parts in groups.items():
        sums = {key: sum(part[key] for part in parts) for key in ("seconds", "memory_bytes", "flops", "bytes_moved")}
        least = sum(part["seconds"] * part["share_of_limit"] for part in parts)
        routes = dict.fromkeys(route for part in parts for route in part["route"].split(", "))
        name, share = kind if len(parts) > 1 else parts[0]["name"], least / (sums["seconds"] or 1)
        found.append({"name": name, "count": len(parts), "share_of_limit": share, "route": ", ".join(routes), **sums})
    return sorted(found, key=lambda kind: -kind["seconds"])


def bottleneck(layers: list[dict[str, Any]]) -> dict[str, Any]:
    """The slowest kind of layer in the slowest stage."""
    stages = {stage: kinds(layers, stage) for stage in dict.fromkeys(s for layer in layers for s in layer["stages"])}
    totals = {stage: sum(kind["seconds"] for kind in found) for stage, found in stages.items()}
    stage = max(totals, key=totals.__getitem__)
    worst = stages[stage][0]
    share = worst["seconds"] / totals[stage]
    return {"stage": stage, "layers": worst["name"], "share_of_stage": share, "share_of_limit": worst["share_of_limit"]}


def verdict(record: Record) -> str:
    worst = record["bottleneck"]
    text = (
        f"The bottleneck is {worst['layers']} in {worst['stage']}: {worst['share_of_stage']:.0%} of the slowest stage, "
        f"at {worst['share_of_limit']:.0%} of this machine's limit."
    )
    if best := next((each for each in record["advice"] if each["stage"] == worst["stage"]), None):
        return f"{text} {best['setting']} should make that stage {_gain(best)} as fast."
    return f"{text} No setting is predicted to gain 5% there."


def _gain(each: Record) -> str:
    return f"{'at most ' * each['bound']}{each['gain']:.1f}×"


def _ms(seconds: float) -> str:
    return f"{seconds * 1e3:,.{1 if seconds >= 1e-2 else 3}f}"


def _megabytes(count: int | None) -> str:
    return "" if count is None else f"{count / 1e6:,.1f}"


def by_stage(record: Record) -> Table:
    rows = [
        [
            s["name"],
            _ms(s["seconds"]),
            _ms(s["layer_seconds"]),
            f"{s['share_of_limit']:.0%}",
            _megabytes(s["peak_bytes"]),
        ]
        for s in record["stages"]
    ]
    title, note = f"{record['model']} on {record['machine']}", "The training step takes the first batch."
    if seen := record["calibration"]:
        title += f": {seen['layers']} layers, {seen['images']} images or sequences"
        note += f" Rank {record['rank']} in {len(record['chosen'])} layers. Statistics: {_megabytes(seen['bytes'])} MB."
    return Table(title, ["Stage", "Time (ms)", "Sum of layers (ms)", "Of the limit", "Extra memory (MB)"], rows, note)


_COLUMNS = ["Time (ms)", "Of the stage", "Of the limit", "Allocates (MB)", "Route"]


def _cells(part: Record, stage: Record) -> list[str]:
    shares = f"{part['seconds'] / stage['layer_seconds']:.1%}", f"{part['share_of_limit']:.0%}"
    return [_ms(part["seconds"]), *shares, _megabytes(part["memory_bytes"]), part["route"]]


def by_kind(record: Record, most: int) -> Table:
    rows = [
        [stage["name"], kind["name"], str(kind["count"]), *_cells(kind, stage)]
        for stage in record["stages"]
        for kind in kinds(record["layers"], stage["name"])[:most]
    ]
    note = (
        "A module's time leaves out its children's, so attention itself counts under the module that holds q, k and v."
    )
    return Table("The slowest layers of each stage", ["Stage", "Layers", "Count", *_COLUMNS], rows, note, (1, 7))


def by_layer(record: Record) -> Table:
    rows = [
        [layer["name"], stage["name"], *_cells(layer["stages"][stage["name"]], stage)]
        for layer in record["layers"]
        for stage in record["stages"]
        if stage["name"] in layer["stages"]
    ]
    return Table("Every layer", ["Layer", "Stage", *_COLUMNS], rows, words=(1, 6))


def advice(record: Record) -> Table:
    rows = [[each["stage"], each["setting"], _gain(each), each["cost"]] for each in record["advice"]]
    return Table("What would help", ["Stage", "Setting", "Predicted gain", "Cost"], rows, words=(1, 3))
