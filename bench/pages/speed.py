"""The tables of time and memory."""

import statistics
from collections import defaultdict
from collections.abc import Iterator
from operator import itemgetter
from typing import Any

from matplotlib.figure import Figure

from bench.pages.stored import number, read, read_all, span, table
from ckpd_fast.measure.suite.targets import PEERS, TARGETS
from ckpd_fast.measure.timing import milliseconds
from ckpd_fast.report import speed

Record = dict[str, Any]
_OURS, _FROZEN = "ckpd run small", "PEFT, frozen after the base"
_UNPATCHED = "Unpatched, the faster of eager and compiled"
_HEADLINES = {
    "patch vit": ("LoRA step of DINOv2-small and ViT-B", _UNPATCHED),
    "patch language": ("LoRA step of SmolLM2-135M", _UNPATCHED),
    "patch dropout": ("LoRA step of distilgpt2, with dropout", _UNPATCHED),
    "equal work": ("Calibrating and decomposing ViT-B", "PEFT's CorDA"),
    "text": ("Calibrating and decomposing SmolLM2-135M", "PEFT's CorDA"),
    "scan long": ("Mamba's scan, forward and backward", "A compiled PyTorch loop"),
}


def _machines() -> dict[str, list[Record]]:
    """The full suites of each machine, with GPUs first."""
    machines = defaultdict(list)
    for stored in sorted(read_all("*").values(), key=lambda stored: stored.get("device") != "cuda"):
        if "machine" in stored and not stored["quick"]:
            # A file from `ckpd bench --suite` holds several.
            suites = [stored | stage for stage in stored.get("stages", [{}])]
            machines[stored["machine"]] += [suite for suite in suites if suite["cases"] or suite["figures"]]
    return machines


def _races(key: str, suites: list[Record]) -> Iterator[tuple[Record, str, Record]]:
    """Our record, and the name and record of the fastest peer, in each case that belongs to a comparison."""
    for race in (race for suite in suites for case in suite["cases"] for race in speed.races(case)):
        if race.target == key:
            yield race.ours, race.peer, race.theirs


def _comparison(key: str, races: list[tuple[Record, str, Record]]) -> list[str]:
    def ratios(theirs: str, own: str) -> list[float]:
        return [peer[theirs] / ours[own] for ours, _, peer in races]

    def megabytes(side: int) -> str:
        peaks = [race[side]["peak_bytes"] for race in races]
        return "" if None in peaks else span([peak / 1e6 for peak in peaks])

    spread = ratios("min_seconds", "max_seconds") + ratios("max_seconds", "min_seconds")
    against = "; ".join(dict.fromkeys(PEERS.get(name, name) for _, name, _ in races))
    return [TARGETS[key], against, f"{span(ratios('seconds', 'seconds'))}× ({span(spread)})", *map(megabytes, (0, 2))]


def comparisons(*keys: str) -> str:
    """For each machine that has run them, the named comparisons of `TARGETS`, or all of them."""
    parts = []
    for machine, suites in _machines().items():
        if rows := [_comparison(key, races) for key in keys or TARGETS if (races := list(_races(key, suites)))]:
            parts.append(table([machine, "Against", "Times as fast", "Our peak MB", "Its peak MB"], rows, words=2))
    return "\n".join(parts)


def cases() -> str:
    def timing(record: Record) -> list[str]:
        return [milliseconds(record), "" if record["peak_bytes"] is None else number(record["peak_bytes"] / 1e6)]

    header = ["Case", "Who", "Median ms (least to most)", "Peak MB", "Time over ours", "Ceiling"]
    parts = []
    for machine, suites in _machines().items():
        parts.append(f"## {machine}\n")
        for suite in suites:
            commit = f", commit `{suite['commit']}`" if suite.get("commit") else ""
            parts.append(f"### {suite['suite'].replace('_', ' ').capitalize()}\n")
            parts.append(f"torch {suite['environment']['versions']['torch']}{commit}.\n")
            rows = []
            for case in suite["cases"]:
                ceiling = case["ceiling"] and f"{case['ceiling']['share']:.0%} of {case['ceiling']['kind']}"
                rows.append([case["case"], "ours", *timing(case["ours"]), "", ceiling or ""])
                for name, peer in (case["also"] | case["peers"]).items():
                    rows.append(["", name, *timing(peer), number(peer["seconds"] / case["ours"]["seconds"]) + "×", ""])
            if rows:
                parts.append(table(header, rows, words=2))
            if figures := [[f["name"], f"{number(f['value'])} {f['unit']}".strip()] for f in suite["figures"]]:
                parts.append(table(["Figure", "Value"], figures))
    return "\n".join(parts)


def _job(runs: list[Record]) -> tuple[float, float, float]:
    """The median seconds, the mean accuracy and the highest peak over the stored rounds."""
    seconds, accuracies, peaks = ([run[key] for run in runs] for key in ("seconds", "accuracy", "peak_mb"))
    return statistics.median(seconds), statistics.fmean(accuracies), max(peaks)


def _machine(hardware: Record) -> str:
    cpu = f", {hardware['instructions']}, {hardware['threads']} threads"
    return hardware["device"] + cpu * (hardware["device"] == hardware["cpu"])


def _jobs() -> list[Record]:
    return sorted(read_all("whole/job*").values(), key=lambda stored: _machine(stored["environment"]["hardware"]))


def whole_job() -> str:
    parts = []
    for stored in _jobs():
        ours, rows = _job(stored["runs"][_OURS])[0], []
        for name, runs in stored["runs"].items():
            seconds, accuracy, peak = _job(runs)
            spread = f" ({span([run['seconds'] for run in runs])})" * (len(runs) > 1)
            rows.append(
                [name, len(runs), number(seconds) + spread, f"{seconds / ours:.2f}×", number(peak), f"{accuracy:.1f}"]
            )
        header = ["Runs", "Seconds", "Time over ours", "Peak MB", "Average accuracy (%)"]
        parts.append(table([_machine(stored["environment"]["hardware"]), *header], rows))
    return "\n".join(parts)


def _headlines() -> Iterator[tuple[str, str, list[float]]]:
    """The README's comparisons: the work, the peer, and the ratio in each case and on each machine."""
    for key, (work, against) in _HEADLINES.items():
        races = [race for suites in _machines().values() for race in _races(key, suites)]
        yield work, against, [theirs["seconds"] / ours["seconds"] for ours, _, theirs in races]
    ratios = [_job(stored["runs"][_FROZEN])[0] / _job(stored["runs"][_OURS])[0] for stored in _jobs()]
    yield "CIFAR-100 in nine sessions", "A script with transformers and PEFT", ratios


def _range(ratios: list[float]) -> str:
    return " to ".join(dict.fromkeys(f"{ratio:.1f}" for ratio in (min(ratios), max(ratios)))) + "×"


def headline() -> str:
    rows = [[work, against, _range(ratios)] for work, against, ratios in _headlines()]
    return table(["Work", "Against", "Times as fast"], rows, words=2)


def headline_plot() -> Figure:
    works, _, ratios = zip(*_headlines(), strict=True)
    figure = Figure((7, 0.6 + 0.3 * len(works)), layout="constrained")
    axes = figure.subplots()
    axes.bar_label(axes.barh(works, list(map(max, ratios)), color="#aec7e8"), list(map(_range, ratios)), padding=3)
    axes.barh(works, list(map(min, ratios)))
    axes.axvline(1, color="black", linewidth=0.8)
    axes.invert_yaxis()
    axes.margins(x=0.15)
    axes.spines[["top", "right"]].set_visible(False)
    axes.set_xlabel("times as fast as the peer")
    return figure


def cuda_scan() -> str:
    """The most over the three dtypes."""
    kernels = [kernel for kernel in read("compiled/scan")["kernels"] if "instructions_per_update" in kernel]

    def cell(name: str, figure: str) -> str:
        mine = [kernel for kernel in kernels if kernel["kernel"] == name]
        return " / ".join(str(max(k[figure] for k in mine if k["architecture"] == a)) for a in ("sm_80", "sm_90"))

    figures = "registers", "spill_bytes", "instructions_per_update"
    rows = [[name, *(cell(name, f) for f in figures)] for name in sorted({kernel["kernel"] for kernel in kernels})]
    return table(["Kernel", "Registers", "Spill bytes", "Instructions per update"], rows)


def triton() -> str:
    """One row for each kernel. Where a case launches it several times, the launch with the most registers stands."""
    keys, rows = ("case", "kernel"), defaultdict(lambda: defaultdict(list))
    for kernel in read("compiled/triton")["kernels"]:
        figures = {key: value for key, value in kernel.items() if key not in (*keys, "architecture")}
        rows[tuple(kernel[key] for key in keys)][kernel["architecture"]].append(figures)

    def cells(launches: dict[str, list[Record]]) -> list[str]:
        a, b = (max(launches[name], key=itemgetter("registers")) for name in ("sm_80", "sm_90"))
        return [f"{a[figure]} / {b[figure]}".strip(" /") for figure in a]

    header = [key.replace("_", " ").capitalize() for key in (*keys, *figures)]
    return table(header, [[*key, *cells(launches)] for key, launches in rows.items()], words=2)
