"""What a command has done, and what the model's owner should do next, in sentences."""

from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from ckpd_fast import runtime
from ckpd_fast.cli import summary
from ckpd_fast.cli.console import duration
from ckpd_fast.inference import confidence
from ckpd_fast.inference.audit import Finding
from ckpd_fast.inference.held_out import HeldOutFit
from ckpd_fast.inference.wording import counted, listed
from ckpd_fast.state import State
from ckpd_fast.storage.manifest import read_manifest
from ckpd_fast.teach import Taught

_PAIRS_SHOWN = 30


def of_teaching(taught: Taught, model: Path) -> Iterator[str]:
    yield from _of_session(taught.state) if taught.changed else ["There was nothing new to learn."]
    yield runtime.on_leader(lambda: summary.stored_images(model))
    yield summary.size(taught.state.classes, model)


def of_forgetting(state: State, names: Sequence[str], model: Path) -> Iterator[str]:
    yield f"Forgot {listed(names)}, in the model's earlier version too, so `ckpd undo` cannot bring that back."
    if (manifest := read_manifest(model))["previous"]:
        yield f"It would undo the change before this one: {summary.last_change(manifest)}."
    if any(record["steps"] for record in state.history):
        yield "What those images taught the trained weights stays. To be rid of that too, train again without them."
    yield summary.size(state.classes, model)


def _of_session(state: State) -> Iterator[str]:
    record = state.history[-1]
    lists = (("learned", record["new_classes"]), ("extended", record.get("extended_classes")))
    taught = " and ".join(f"{verb} {listed(names)}" for verb, names in lists if names)
    how = f"in {counted(record['steps'], 'step')}" if record["steps"] else "without training"
    how += f" with {counted(len(record['layers']), 'adapter')}" if record["layers"] else ""
    took = duration(sum(record["stages"].values()))
    yield f"The model {taught} from {counted(record['images'], 'image')}, {how} ({took})."
    if (expected := record.get("expected_accuracy")) is not None:
        yield f"Expect about {expected:.0f}% of new images of these classes to be labelled correctly."
    if check := record.get("check"):
        old = len(state.classes) - len(record["new_classes"])
        yield (
            f"The check passed on {counted(check['images'], 'image')} of {check['classes']} of the {old} old classes: "
            f"accuracy went from {check['before']:.1f}% to {check['after']:.1f}%, "
            f"and no class lost more than {check['largest_drop']:.1f} points"
            + (", which could be chance with so few images." if check["largest_drop"] > check["max_drop"] else ".")
        )
    yield from _of_pairs(record.get("confusable", ()))
    if doubt := confidence.doubt(state):
        yield f"Note: {doubt}."


def _of_pairs(pairs: Sequence[dict[str, Any]]) -> Iterator[str]:
    """One line for each pair of classes, in both directions."""
    shares = {(pair["class"], pair["with"]): pair["share"] for pair in pairs}
    lines: dict[frozenset[str], str] = {}
    for (name, rival), share in shares.items():
        back = f", and {shares[rival, name]:.0%} the other way round" if (rival, name) in shares else ""
        line = f"  {name} is easily confused with {rival} (about {share:.0%} of its images{back})"
        lines.setdefault(frozenset((name, rival)), line)
    if not lines:
        return
    yield "Expect these mistakes:"
    yield from list(lines.values())[:_PAIRS_SHOWN]
    if len(lines) > _PAIRS_SHOWN:
        yield f'  and {counted(len(lines) - _PAIRS_SHOWN, "rarer pair")}, listed under "confusable" in model.json'
    yield "To reduce them, add images that show how the two classes differ with `ckpd learn MODEL FOLDER --extend`."
    yield "`ckpd audit MODEL FOLDER` finds images that are filed under the wrong one."


def of_fit(fit: HeldOutFit) -> Iterator[str]:
    before, after = fit.before, fit.after
    yield f"Fitted to {counted(fit.images, 'held-out image')}, of which the model gets {after.accuracy:.1%} right."
    yield f"Their mean probability was {before.probability:.1%}, and is now {after.probability:.1%}."
    yield f"With --unknown, {before.labelled:.1%} of them got a label, and now {after.labelled:.1%} do."
    if fit.passed_over:
        yield f"Nothing changed for {listed(fit.passed_over)}: the folder covers too little of their sessions."


def of_audit(findings: Sequence[Finding], images: int) -> str:
    found = Counter(finding.problem for finding in findings)
    parts = {
        "misfiled": "probably misfiled",
        "conflict": "also in another class",
        "duplicate": "repeated within a class",
        "unreadable": "unreadable",
    }
    counts = ", ".join(f"{found[problem]:,} {words}" for problem, words in parts.items() if found[problem])
    return f"Looked at {counted(images, 'image')}: {counts or 'none looks misfiled, and none is repeated'}."
