"""Files of timings, from `ckpd bench` and `ckpd profile`, and the tables that compare them."""

import json
import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ckpd_fast import files, limits
from ckpd_fast.report import profile
from ckpd_fast.report.formats import Table

Record = Mapping[str, Any]


@dataclass
class Race:
    """Ours against the fastest peer of one comparison, in one case."""

    target: str
    case: str
    ours: Record
    peer: str
    theirs: Record
    ratios: tuple[float, ...] = field(init=False)
    """Times as fast: by the medians, and the least and the most that any two rounds would give."""

    def __post_init__(self) -> None:
        pairs = ("seconds", "seconds"), ("min_seconds", "max_seconds"), ("max_seconds", "min_seconds")
        if not all(0 < side[key] < math.inf for side in (self.ours, self.theirs) for key, _ in pairs):
            raise TypeError(f"the times of {self.case!r} are not positive numbers")
        self.ratios = tuple(self.theirs[theirs] / self.ours[ours] for theirs, ours in pairs)


@dataclass(frozen=True)
class Timings:
    label: str
    races: list[Race]
    titles: Mapping[str, str]
    """Of the comparisons."""
    facts: list[str]
    """The machine, the versions and the date."""
    remarks: list[tuple[str, str]]
    """By stage: what failed, what was left out, and the figures that are not races."""

    def title(self, race: Race) -> str:
        return self.titles.get(race.target, race.target)


def races(case: Record) -> Iterator[Race]:
    """A peer names the comparison that it is part of. So may another call of ours, which then meets all the peers."""
    peers = case["peers"]
    for target in dict.fromkeys(peer.get("target", "") for peer in peers.values()):
        if target is not None:
            named = [name for name in peers if peers[name].get("target", "") == target]
            fastest = min(named, key=lambda name: peers[name]["seconds"])
            yield Race(target, case["case"], case["ours"], fastest, peers[fastest])
    for ours in case.get("also", {}).values():
        if ours["target"] and peers:
            fastest = min(peers, key=lambda name: peers[name]["seconds"])
            yield Race(ours["target"], case["case"], ours, fastest, peers[fastest])


def load(path: Path) -> Record | None:
    """The content of a file of timings; None for anything else, such as a run."""
    if not path.is_file():
        return None
    limits.check(path, path.stat().st_size, limits.TEXT_BYTES, "bytes")
    with files.damage_named(path):
        # What `--json` prints has no version.
        content = {"format_version": files.FORMAT_VERSION, **json.loads(path.read_bytes())}
    if str(content["format_version"]) != str(files.FORMAT_VERSION):
        return None  # the reader of runs refuses it by name
    return content if content.get("kind") in ("suite", "profile") or "cases" in content else None


@contextmanager
def damage_named(path: Path) -> Iterator[None]:
    try:
        with files.damage_named(path):
            yield
    except (AttributeError, IndexError, ArithmeticError) as error:
        raise ValueError(f"{path} is damaged or truncated ({type(error).__name__}: {error})") from error


def checked_profile(content: Record) -> Record:
    """Reads all that a page will, so that a fault shows while the file's name is at hand."""
    profile.verdict(content), profile.by_stage(content), profile.by_layer(content), profile.advice(content)
    for stage in content["stages"]:
        profile.kinds(content["layers"], stage["name"])
        sum(start + seconds + lane for _, start, seconds, lane in content["timeline"][stage["name"]])
    sum(content["limits"]["flops_per_second"].values()) / content["limits"]["bytes_per_second"]
    return content


def timings(label: str, content: Record) -> Timings:
    """From a suite, from one stage as `make bench` stores it, or from one op."""
    environment = content.get("environment", content)
    versions, hardware = environment["versions"], environment["hardware"]
    machine = content.get("machine") or f"{hardware['device']}, {hardware['threads']} threads"
    form = ", ".join(word for word in ("quick", "tuned") if content.get(word))
    facts = [machine, *(str(versions.get(key) or "") for key in ("ckpd_fast", "torch")), content.get("date", ""), form]
    if "op" in content:
        cases = [case | {"case": ", ".join(f"{k} {v}" for k, v in case["shape"].items())} for case in content["cases"]]
        title = f"{content['op']}, {content['dtype']}"
        found = [Race(title, r.case, r.ours, r.peer, r.theirs) for case in cases for r in races(case)]
        return Timings(label, found, {}, facts, [])
    stages = content.get("stages", [content])
    found = [race for stage in stages for case in stage["cases"] for race in races(case)]
    remarks = [(stage["suite"], remark) for stage in stages for remark in dict.fromkeys(_remarks(stage))]
    return Timings(label, found, content.get("titles", {}), facts, remarks)


def _remarks(stage: Record) -> Iterator[str]:
    if stage.get("outcome", "passed") != "passed":
        yield stage["outcome"]
    if checks := stage.get("checks"):
        yield f"{sum(check['passed'] for check in checks)} of {len(checks)} checks against float64 passed"
    yield from (failure.splitlines()[-1] for failure in stage.get("failures", ()))
    yield from (f"left out: {reason}" for reason in stage.get("skipped", ()))
    yield from (f"{name} was not timed: {why}" for case in stage["cases"] for name, why in case["absent"].items())
    yield from (f"{figure['name']}: {figure['value']:.4g} {figure['unit']}" for figure in stage["figures"])


def machines(every: Sequence[Timings]) -> Table:
    rows = [[each.label, *each.facts] for each in every]
    return Table("Files", ["File", "Machine", "ckpd_fast", "torch", "Date", "Form"], rows, words=(1, 5))


def headlines(every: Sequence[Timings]) -> Table:
    """Where a comparison has several cases, their range."""

    def cell(each: Timings, target: str) -> str:
        found = [race for race in each.races if race.target == target]
        ratios = sorted(race.ratios[0] for race in found)
        span = " to ".join(dict.fromkeys(f"{ratio:.2f}" for ratio in (*ratios[:1], *ratios[-1:])))
        return f"{span}× ({'; '.join(dict.fromkeys(race.peer for race in found))})" if found else ""

    titles = {race.target: each.title(race) for each in every for race in each.races}
    rows = [[title, *(cell(each, target) for each in every)] for target, title in titles.items()]
    header, note = ["Comparison", *(each.label for each in every)], "A figure below 1 means that we are slower."
    return Table("Times as fast as the fastest peer", header, rows, note, tuple(range(len(header))))


def cases(every: Sequence[Timings]) -> Table:
    rows = [
        [
            race.case,
            each.label,
            race.peer,
            *(f"{1e3 * side['seconds']:,.3f}" for side in (race.ours, race.theirs)),
            "{:.2f}× ({:.2f} to {:.2f})".format(*race.ratios),
            each.title(race),
        ]
        for each in every
        for race in each.races
    ]
    header = ["Case", "File", "Fastest peer", "Ours (ms)", "Peer (ms)", "Times as fast", "Comparison"]
    note = "Times are medians. The brackets give the extremes that any two rounds would give."
    return Table("Every case", header, sorted(rows, key=lambda row: row[-1]), note, (1, 2, 6))


def remarks(every: Sequence[Timings]) -> Table:
    rows = [[each.label, *remark] for each in every for remark in each.remarks]
    return Table("Checks, failures and absent peers", ["File", "Stage", "Remark"], rows, words=(1, 2))


def profiles(records: Mapping[str, Record]) -> Table:
    stages = list(dict.fromkeys(stage["name"] for record in records.values() for stage in record["stages"]))
    rows = []
    for label, record in records.items():
        times = {stage["name"]: f"{1e3 * stage['seconds']:,.1f}" for stage in record["stages"]}
        rows.append([label, record["model"], record["machine"], *(times.get(stage, "") for stage in stages)])
    return Table("Profiles: time by stage (ms)", ["File", "Model", "Machine", *stages], rows, words=(1, 2))
