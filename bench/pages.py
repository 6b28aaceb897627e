"""Rewrites every table and plot in the docs from the stored results: `python -m bench.pages`.

A page holds `<!-- NAME -->`, the generated text, and `<!-- end -->`.
"""

import json
import re
from dataclasses import replace
from pathlib import Path

from matplotlib.figure import Figure

from bench.targets import TARGETS
from ckpd_fast.measure.timing import milliseconds
from ckpd_fast.report import plots, tables
from ckpd_fast.report.formats import Table, markdown
from ckpd_fast.report.groups import group_runs

ROOT = Path(__file__).parents[1]
RESULTS = ROOT / "bench/results"
CPUS = {"AVX512": "AVX-512", "AVX2": "AVX2"}
SUITES = ("decomposition", "covariance", "adapter", "scan", "mamba", "session")


def read(pattern):
    return {path.stem: json.loads(path.read_bytes()) for path in sorted(RESULTS.glob(pattern))}


def suites():
    full = [suite for suite in read("*.json").values() if not suite["quick"]]
    return sorted(full, key=lambda suite: (suite["machine"], SUITES.index(suite["suite"])))


def table(header, rows):
    return markdown(Table("", header, [[str(cell) for cell in row] for row in rows]))


def number(value):
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def measured(key, suite):
    """Each case's value for a target, with the least and the most that any pair of rounds gives.

    Where several peers name the target, the fastest counts.
    """
    for case in suite["cases"]:
        pairs = [(case["ours"], [peer for peer in case["peers"].values() if peer["target"] == key])]
        pairs += [(ours, list(case["peers"].values())) for ours in case["also"].values() if ours["target"] == key]
        for ours, peers in (pair for pair in pairs if pair[1]):
            peer = min(peers, key=lambda peer: peer["seconds"])
            top, bottom = (ours, peer) if TARGETS[key].kind == "time" else (peer, ours)
            yield tuple(
                top[f"{a}seconds"] / bottom[f"{b}seconds"] for a, b in (("", ""), ("min_", "max_"), ("max_", "min_"))
            )
    yield from ((figure["value"],) * 3 for figure in suite["figures"] if figure["target"] == key)


def results_for(key, kind):
    """`kind` is "cuda", or the instructions of a CPU."""
    return [
        value
        for suite in suites()
        if kind == ("cuda" if suite["device"] == "cuda" else suite["environment"]["hardware"]["instructions"])
        for value in measured(key, suite)
    ]


def span(values):
    return " to ".join(dict.fromkeys(number(value) for value in (min(values), max(values))))


def result(key, kind, bound=None):
    target, found = TARGETS[key], results_for(key, kind)
    if not found:
        return "not measured"
    values, least, most = zip(*found, strict=True)
    spread = "" if target.kind == "figure" else f" ({span(least + most)})"
    misses = sum(value < bound if target.kind == "speedup" else value > bound for value in values) if bound else 0
    verdict = "" if not misses else ", missed" if misses == len(values) else f", missed in {misses} of {len(values)}"
    return span(values) + target.unit + spread + verdict


def targets():
    rows = []
    for key, target in TARGETS.items():
        row = [target.work, target.against.replace("`", "")]
        for kinds, bound in ((CPUS, target.cpu), (("cuda",), target.gpu)):
            row.append(f"{'≥' if target.kind == 'speedup' else '≤'} {bound:g}{target.unit}" if bound else "")
            row += [result(key, kind, bound) if bound or results_for(key, kind) else "" for kind in kinds]
        rows.append(row)
    return table(["Work", "Against", "CPU target", *CPUS.values(), "GPU target", "GPU"], rows)


def timing(record):
    return [milliseconds(record), "" if record["peak_bytes"] is None else number(record["peak_bytes"] / 1e6)]


def cases():
    parts = []
    for suite in suites():
        torch_version = suite["environment"]["versions"]["torch"]
        parts.append(f"### {suite['suite'].capitalize()}: {suite['machine']}\n")
        parts.append(f"torch {torch_version}, commit `{suite['commit']}`.\n")
        rows = []
        for case in suite["cases"]:
            ceiling = case["ceiling"] and f"{case['ceiling']['share']:.0%} of {case['ceiling']['kind']}"
            rows.append([case["case"], "ours", *timing(case["ours"]), "", ceiling or ""])
            for name, peer in (case["also"] | case["peers"]).items():
                rows.append(["", name, *timing(peer), number(peer["seconds"] / case["ours"]["seconds"]) + "×", ""])
        if rows:
            parts.append(
                table(["Case", "Who", "Median ms (least to most)", "Peak MB", "Time over ours", "Ceiling"], rows)
            )
        if figures := [[f["name"], f"{number(f['value'])} {f['unit']}".strip()] for f in suite["figures"]]:
            parts.append(table(["Figure", "Value"], figures))
    return "\n".join(parts)


def cuda_scan():
    """The most over the three dtypes."""
    kernels = [kernel for kernel in read("compiled/*.json")["scan"]["kernels"] if "instructions_per_update" in kernel]

    def cell(name, figure):
        mine = [kernel for kernel in kernels if kernel["kernel"] == name]
        return " / ".join(str(max(k[figure] for k in mine if k["architecture"] == a)) for a in ("sm_80", "sm_90"))

    figures = "registers", "spill_bytes", "instructions_per_update"
    rows = [[name, *(cell(name, f) for f in figures)] for name in sorted({kernel["kernel"] for kernel in kernels})]
    return table(["Kernel", "Registers", "Spill bytes", "Instructions per update"], rows)


def compiled(name, keys):
    """One row for each kernel, with the figures of both architectures side by side."""
    rows = {}
    for kernel in read("compiled/*.json")[name]["kernels"]:
        figures = {key: value for key, value in kernel.items() if key not in (*keys, "architecture")}
        rows.setdefault(tuple(kernel[key] for key in keys), []).append(figures)
    header = [key.replace("_", " ").capitalize() for key in (*keys, *figures)]
    return table(header, [[*key, *(f"{a[f]} / {b[f]}".strip(" /") for f in a)] for key, (a, b) in rows.items()])


def runs(folder):
    groups = group_runs(read(f"experiments/{folder}/*.json"))
    # A rival's rate is in its stored settings and in the text, and would only lengthen every label.
    return [replace(group, label=re.sub(r" session\.backbone_lr=\S+", "", group.label)) for group in groups]


def whole_job():
    stored = read("whole/*.json")["job"]["runs"]
    ours = stored["ckpd run small"][0]["seconds"]
    rows = [
        [
            name,
            number(run["seconds"]),
            f"{run['seconds'] / ours:.2f}×",
            number(run["peak_mb"]),
            f"{run['accuracy']:.2f}",
        ]
        for name, repeats in stored.items()
        for run in repeats
    ]
    return table(["Job", "Seconds", "Time over ours", "Peak MB", "Average accuracy"], rows)


def language_model():
    rows = [
        [name, number(run["seconds"]), number(run["peak_mb"]), *(f"{a:.2f} to {b:.2f}" for a, b in losses)]
        for name, run in read("whole/*.json")["language-model"].items()
        for losses in [zip(run["before"], run["after"], strict=True)]
    ]
    return table(["Method", "Set-up seconds", "Peak MB", "Loss on the new text", "Loss on the unrelated one"], rows)


def calibration():
    def cell(figures, key, form):
        return "" if figures.get(key) is None else format(figures[key], form)

    rows = [
        [f"{model}: {group}", f["images"], cell(f, "error", ".3f"), cell(f, "accepted", ".1%"), cell(f, "auroc", ".3f")]
        for model, groups in read("whole/*.json")["calibration"].items()
        for group, f in groups.items()
    ]
    return table(["Model and classes", "Images", "Calibration error", "Given a label", "AUROC"], rows)


def own_runs(folder):
    """`small` as it is, and with the backbone frozen."""
    groups = (group for group in runs(folder) if group.first["config"]["name"] == "small")
    return [group for group in groups if group.first["config"]["adapt"]["method"] in ("ckpd", "freeze")]


def headline():
    cpus = [cpu for cpu in CPUS if any(results_for(key, cpu) for key in HEADLINE)]
    rows = [
        [TARGETS[key].work, TARGETS[key].against.replace("`", ""), *(result(key, cpu) for cpu in cpus)]
        for key in HEADLINE
    ]
    return table(["Work", "Against", *(f"Faster by, {CPUS[cpu]}" for cpu in cpus)], rows)


HEADLINE = ("replay+decomposition", "equal work", "covariance", "scan short", "scan long", "step")
BLOCKS = {
    "headline": headline,
    "targets": targets,
    "cases": cases,
    "cuda scan": cuda_scan,
    "triton": lambda: compiled("triton", ("case", "kernel")),
    "test": lambda: markdown(tables.summary(runs("test"))),
    "validation": lambda: markdown(tables.summary(runs("validation"))),
    "stages": lambda: markdown(tables.time_by_stage(own_runs("validation"))),
    "domains": lambda: markdown(tables.retained(runs("domains"))),
    "own domains": lambda: markdown(tables.retained(own_runs("domains"))),
    "over time": lambda: markdown(tables.over_time(own_runs("domains")[0])),
    "21k": lambda: markdown(tables.summary(runs("21k"))),
    "demo": lambda: markdown(tables.summary(runs("demo"))),
    "job": whole_job,
    "language model": language_model,
    "calibration": calibration,
    "cost": lambda: markdown(tables.cost(runs("full-size"))),
}


def refreshed(text):
    return re.sub(
        r"(<!-- (?!end )([\w ]+) -->\n).*?(<!-- end -->)", lambda m: m[1] + BLOCKS[m[2]]() + m[3], text, flags=re.S
    )


def pages():
    return [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def speed_plot():
    bars = [
        (f"{target.work}\nagainst {target.against.replace('`', '')}", min(values)[0], bound, device)
        for key, target in TARGETS.items()
        for device, bound in (*((cpu, target.cpu) for cpu in CPUS), ("cuda", target.gpu))
        if target.kind == "speedup" and bound and (values := results_for(key, device))
    ]
    labels, speedups, bounds, devices = zip(*bars, strict=True)
    figure = Figure((9, 1 + 0.4 * len(bars)), layout="constrained")
    axes, rows = figure.subplots(), range(len(bars))
    axes.barh(
        rows,
        speedups,
        color=["C2" if device == "cuda" else f"C{list(CPUS).index(device)}" for device in devices],
        alpha=0.8,
        log=True,
    )
    for row, speedup, bound in zip(rows, speedups, bounds, strict=True):
        axes.text(1.03 * max(speedup, bound), row, f"{number(speedup)}×", va="center")
    axes.scatter(bounds, rows, marker="|", s=400, color="black", label="target", zorder=3)
    axes.set_yticks(
        rows, [f"{'GPU' if d == 'cuda' else d}: {label}" for d, label in zip(devices, labels, strict=True)], size=8
    )
    axes.set(
        xlabel="times as fast as the peer, in the worst case with a target", xlim=(0.7, 2 * max(*speedups, *bounds))
    )
    axes.xaxis.set_major_formatter("{x:g}")
    axes.invert_yaxis()
    axes.legend(frameon=False, markerscale=0.6)
    return figure


def main():
    for page in pages():
        page.write_text(refreshed(page.read_text(encoding="utf-8")), encoding="utf-8")
    plots.save(speed_plot(), ROOT / "docs/speed.png")
    plots.save(plots.accuracy_curves(runs("test")), ROOT / "docs/accuracy.png")


if __name__ == "__main__":
    main()
