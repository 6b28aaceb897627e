"""The tables of time and memory."""

import statistics
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from bench.pages.stored import number, read, read_all, span, table
from bench.targets import PEERS, TARGETS
from ckpd_fast.measure.timing import milliseconds

Record = dict[str, Any]


def _machines() -> dict[str, list[Record]]:
    """The full suites of each machine, with GPUs first."""
    machines = defaultdict(list)
    for suite in sorted(read_all("*").values(), key=lambda suite: suite.get("device") != "cuda"):
        if "suite" in suite and not suite["quick"]:
            machines[suite["machine"]].append(suite)
    return machines


def _races(key: str, suites: list[Record]) -> Iterator[tuple[Record, str, Record]]:
    """Our record, and the name and record of the fastest peer, in each case that belongs to a comparison."""
    for case in (case for suite in suites for case in suite["cases"]):
        pairs = [(case["ours"], {name: peer for name, peer in case["peers"].items() if peer["target"] == key})]
        pairs += [(ours, case["peers"]) for ours in case["also"].values() if ours["target"] == key]
        for ours, peers in pairs:
            if peers:
                yield ours, *min(peers.items(), key=lambda entry: entry[1]["seconds"])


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
    """For each machine that has run them, the named comparisons of `bench/targets.py`, or all of them."""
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
            commit = f", commit `{suite['commit']}`" if suite["commit"] else ""
            parts.append(f"### {suite['suite'].capitalize()}\n")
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


def whole_job(pattern: str = "job*") -> str:
    """The median time and the mean accuracy over the stored rounds, for each machine."""
    parts = []
    for stored in read_all(f"whole/{pattern}").values():
        hardware, rows = stored["environment"]["hardware"], []
        ours = statistics.median(run["seconds"] for run in stored["runs"]["ckpd run small"])
        for name, runs in stored["runs"].items():
            seconds = statistics.median(run["seconds"] for run in runs)
            accuracy = statistics.fmean(run["accuracy"] for run in runs)
            peak = max(run["peak_mb"] for run in runs)
            rows.append([name, len(runs), number(seconds), f"{seconds / ours:.2f}×", number(peak), f"{accuracy:.1f}"])
        machine = hardware["device"]
        if machine == hardware["cpu"]:
            machine += f", {hardware['instructions']}, {hardware['threads']} threads"
        parts.append(table([machine, "Runs", "Seconds", "Time over ours", "Peak MB", "Average accuracy (%)"], rows))
    return "\n".join(parts)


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
    """One row for each kernel, with the figures of both architectures side by side."""
    keys, rows = ("case", "kernel"), defaultdict(list)
    for kernel in read("compiled/triton")["kernels"]:
        figures = {key: value for key, value in kernel.items() if key not in (*keys, "architecture")}
        rows[tuple(kernel[key] for key in keys)].append(figures)
    header = [key.replace("_", " ").capitalize() for key in (*keys, *figures)]
    return table(header, [[*key, *(f"{a[f]} / {b[f]}".strip(" /") for f in a)] for key, (a, b) in rows.items()], 2)
