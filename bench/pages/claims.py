"""The tables of `bench.claims`: each method's figures, and whether the paper's claims hold."""

import math
import statistics
from collections.abc import Mapping, Sequence
from typing import Any

from bench.claims import SEEDS
from bench.pages.stored import read, table
from ckpd_fast.report.formats import figure

Record = Mapping[str, Any]
LABELS = {
    "variant": "Our variant",
    "ckpd": "The paper's split",
    "kpd": "KPD",
    "uniform": "Uniform layers",
    "lora": "LoRA",
    "svd": "SVD",
    "asvd": "ASVD",
    "full": "Full fine-tuning",
    "freeze": "Frozen backbone",
}
_MEASURES = {
    "average": "Average",
    "base": "Base, last session",
    "novel": "Novel, all so far",
    "just_taught": "Novel, just taught",
}
# Where the paper makes it, the rival, the measure, and its lead on CIFAR-100. Figure 4 gives no numbers.
_CLAIMS = [
    ("Table 5", "kpd", "average", 2.18),
    ("Table 6", "freeze", "average", 1.25),
    ("Table 6", "full", "average", 2.87),
    ("Table 6", "svd", "average", 0.59),
    ("Table 6", "asvd", "average", 1.90),
    ("Table 6", "lora", "average", 0.80),
    ("Table 6", "freeze", "base", 1.02),
    ("Table 6", "full", "base", 2.85),
    ("Table 6", "svd", "base", 1.80),
    ("Table 6", "asvd", "base", 4.83),
    ("Table 6", "lora", "base", 1.72),
    ("Figure 4", "uniform", "novel", None),
    ("Figure 4", "uniform", "just_taught", None),
]
# Student's t for a 95% interval, by the number of seeds.
_T = {3: 4.303}


def _tested(study: str) -> dict[str, list[Record]]:
    """Each method's runs on test images, in the order of `SEEDS`."""
    runs = {(run["arm"], run["seed"]): run for run in read(f"whole/claims-{study}")["runs"] if run["eval"] == "test"}
    return {arm: [runs[arm, seed] for seed in SEEDS] for arm in LABELS if (arm, SEEDS[0]) in runs}


def lead(ours: Sequence[Record], theirs: Sequence[Record], measure: str) -> tuple[float, float]:
    """The mean difference between runs of the same seed, and half of its 95% confidence interval."""
    pairs = list(zip(ours, theirs, strict=True))
    if any((a["seed"], a["base_before"]) != (b["seed"], b["base_before"]) for a, b in pairs):
        raise ValueError("runs are compared only if they share a seed and a base session")
    gaps = [a[measure] - b[measure] for a, b in pairs]
    return statistics.fmean(gaps), _T[len(gaps)] * statistics.stdev(gaps) / math.sqrt(len(gaps))


def verdict(mean: float, half: float) -> str:
    return "Within noise" if abs(mean) <= half else "Holds" if mean > 0 else "Does not hold"


def _signed(mean: float, half: float) -> str:
    return f"{mean:+z.2f} ± {half:.2f}".replace("-", "−")


def methods(study: str) -> str:
    rows = [
        [LABELS[arm], f"{runs[0]['rate']:g}" if arm != "freeze" else ""]
        + [figure(run[measure] for run in runs) for measure in _MEASURES]
        for arm, runs in _tested(study).items()
    ]
    return table(["Method", "Learning rate", *_MEASURES.values()], rows)


def verdicts(study: str) -> str:
    tested, rows = _tested(study), []
    for place, rival, measure, published in _CLAIMS:
        if rival in tested:
            found = lead(tested["ckpd"], tested[rival], measure)
            paper = f"{published:+.2f}" if published else ""
            rows.append([place, LABELS[rival], _MEASURES[measure], verdict(*found), _signed(*found), paper])
    return table(["Claim", "The split beats", "In", "Verdict", "Lead here", "In the paper"], rows, words=4)


def leads(study: str, arm: str) -> str:
    """Of one method over each of the others."""
    tested = _tested(study)
    rows = [
        [LABELS[rival], *(_signed(*lead(tested[arm], runs, measure)) for measure in _MEASURES)]
        for rival, runs in tested.items()
        if rival != arm
    ]
    return table([f"Lead of {LABELS[arm].lower()} over", *_MEASURES.values()], rows)
