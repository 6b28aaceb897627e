"""A whole benchmark: each session learned, saved and scored, in a folder from which it can be resumed."""

import statistics
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from ckpd_fast import files, runtime
from ckpd_fast.config.schema import Config
from ckpd_fast.config.trees import differences
from ckpd_fast.data.benchmark import Benchmark, load_benchmark
from ckpd_fast.data.decoding import check_readable
from ckpd_fast.events import Callback, Reporter
from ckpd_fast.experiments import resuming
from ckpd_fast.experiments.cost import inference_cost
from ckpd_fast.experiments.held_out import HeldOut
from ckpd_fast.inference.scoring import Evaluation
from ckpd_fast.inference.wording import listed
from ckpd_fast.measure.environment import describe
from ckpd_fast.ops.backends import recording
from ckpd_fast.ops.selfcheck import guard
from ckpd_fast.state import State, initial_state, suited
from ckpd_fast.storage import model_folder
from ckpd_fast.storage.manifest import CHECKPOINT
from ckpd_fast.storage.resume import continues
from ckpd_fast.training.admission import check_names, check_recipe
from ckpd_fast.training.intake import with_levels
from ckpd_fast.training.request import Request
from ckpd_fast.training.session import run_session

RESULTS = "results.json"
_REPLACEMENT = ".replacement"
Results = dict[str, Any]
_SCORING = {"data.eval", "data.eval_images", "runtime.eval_precision"}


def read_results(path: Path) -> Results:
    """From a run's folder, or the file itself."""
    path = path / RESULTS if path.is_dir() else path
    if not path.is_file():
        raise FileNotFoundError(f"there is no run at {path}")
    return files.read_json(path, ("config", "sessions", "average_accuracy"))


def run(
    config: Config,
    out: Path,
    *,
    resume: bool = False,
    overwrite: bool = False,
    base_run: Path | None = None,
    callback: Callback | None = None,
) -> Results:
    """Write `out/results.json` and `out/model` after each session. `base_run` lends its finished base session."""
    check_names(config)
    begun = runtime.on_leader(lambda: _begun(out)) if resume else None
    if begun:
        wanted, config = config, resuming.stopped_settings(config, begun, out)
        if changes := differences(wanted.model_dump(), config.model_dump()):
            note = f"The run goes on with the values that it began with for {listed(changes)}."
            Reporter(callback, len(begun["sessions"]), torch.device("cpu")).note(note)
    benchmark = load_benchmark(config.data, config.seed)
    with runtime.failing_together(runtime.world_size() > 1):
        check_readable([sample for shots in benchmark.sessions[1:] for sample in shots])
    with model_folder.claimed(out / "model"):
        draft = out / _REPLACEMENT
        runtime.on_leader(lambda: _clear_leftovers(out, draft))
        pending = runtime.on_leader(lambda: _scored(draft) or model_folder.holds_work(draft / "model"))
        earlier = runtime.on_leader(lambda: _scored(out))
        going_on = continues(out / "model", resume=resume, overwrite=overwrite, results=earlier)
        holds_work = earlier or runtime.on_leader(lambda: model_folder.holds_model(out / "model"))
        if not ((pending and resume) or (holds_work and not going_on)):
            return _run(config, benchmark, out, going_on, base_run, callback)
        # The earlier run stays until its replacement is complete.
        with model_folder.claimed(draft / "model"):
            results = _run(config, benchmark, draft, bool(pending and resume), base_run, callback)
        model_folder.save(model_folder.load(draft / "model", "cpu"), out / "model", overwrite=True)
        model_folder.drop_checkpoint(out / "model")
        runtime.on_leader(lambda: _promote(draft, out))
        return results


def _begun(out: Path) -> Results | None:
    """Those of the run that `--resume` continues: a stopped replacement's, or else the folder's own."""
    for folder in (out / _REPLACEMENT, out):
        if _scored(folder) or ((folder / RESULTS).exists() and model_folder.holds_work(folder / "model")):
            return read_results(folder)
    return None


def _scored(out: Path) -> Path | None:
    """The results file, unless it is ours and holds no session."""
    with suppress(ValueError):
        if not (out / RESULTS).exists() or not read_results(out)["sessions"]:
            return None
    return out / RESULTS


def _promote(draft: Path, out: Path) -> None:
    (draft / RESULTS).replace(out / RESULTS)
    _clear_leftovers(out, draft)


def _clear_leftovers(out: Path, draft: Path) -> None:
    """A replacement without results has either taken the run's place or never begun."""
    files.remove_drafts(out)
    files.remove_drafts(draft)
    if not (draft / RESULTS).exists():
        model_folder.remove(draft / "model")
        with suppress(OSError):
            draft.rmdir()


def _run(
    config: Config, benchmark: Benchmark, out: Path, resume: bool, base_run: Path | None, callback: Callback | None
) -> Results:
    model = out / "model"
    with recording() as choices:
        results = runtime.on_leader(lambda: read_results(out)) if resume else None
        resumed = results and runtime.on_leader(lambda: model_folder.holds_model(model))
        source = model if resumed else base_run and base_run / "model"
        if not (results and results["complete"]):
            scored = len(results["sessions"]) if results else 0
            runtime.on_leader(lambda: resuming.check_model(out, source, config, benchmark, scored))
        state = (
            replace(model_folder.load(source, config.runtime.device), config=config)
            if source
            else initial_state(config)
        )
        # The scoring images are decoded first, and need the size and the scale that the sessions will set.
        state = suited(state, benchmark.sessions[0])
        for samples in benchmark.sessions:
            state = with_levels(state, samples)
        check_recipe(state)
        guard(state.device, state.classifier.head.ops)
        choices.clear()
        held_out = HeldOut(benchmark, state, Reporter(callback, 0, state.device))
        if results is None:
            model_folder.drop_checkpoint(model)
            runtime.on_leader(lambda: model_folder.remove(model) if model_folder.holds_model(model) else None)
            results = _header(config, state, benchmark) | {"scored_digest": held_out.digest}
        else:
            resuming.check_images(out, results, state, benchmark, held_out)
        if results["complete"]:
            return results
        if base_run and not results["sessions"]:
            lender = runtime.on_leader(lambda: read_results(base_run))
            if not _SCORING & set(differences(lender["config"], config.model_dump())):
                results["sessions"] = lender["sessions"]

        def write() -> None:
            scored = [record["accuracy"] for record in results["sessions"]]
            results["average_accuracy"] = statistics.fmean(scored) if scored else None
            results["backends"] |= {op: choice.backend for op, choice in choices.items()}
            runtime.on_leader(lambda: files.write_json(out / RESULTS, results))

        def forward(event: dict[str, Any]) -> None:
            # The session's event is sent below, once it has its accuracy.
            if callback and event["kind"] != "session":
                callback(event)

        # A benchmark's labels are part of its protocol.
        request = Request((), forward, model / CHECKPOINT, resume, trust_labels=True, exemplars=config.data.exemplars)
        write()
        for index in range(len(results["sessions"]), len(benchmark.sessions)):
            reporter = Reporter(callback, index, state.device)
            if index == len(state.history):
                state = run_session(state, replace(request, samples=benchmark.sessions[index]))
                with reporter.stage("save"):
                    model_folder.save(state, model)
            model_folder.drop_checkpoint(model)
            results["sessions"].append(_record(state, held_out.evaluate(state, reporter), reporter))
            write()
            reporter.emit("session", **results["sessions"][-1])
        if not runtime.on_leader(lambda: model_folder.holds_model(model)):
            model_folder.save(state, model)
        results |= {"cost": inference_cost(state.classifier), "complete": True}
        write()
        return results


def _header(config: Config, state: State, benchmark: Benchmark) -> Results:
    return {
        "format_version": files.FORMAT_VERSION,
        "complete": False,
        "config": config.model_dump(),
        "given": sorted(config.origin.given),
        **describe(state.device),
        "precision": runtime.precision_on(config.runtime.precision, state.device),
        "shots": "listed" if config.data.splits else f"drawn with seed {config.seed}",
        "planned_sessions": len(benchmark.sessions),
        "backends": {},
        "average_accuracy": None,
        "sessions": [],
    }


def _record(state: State, evaluation: Evaluation, reporter: Reporter) -> dict[str, Any]:
    learned = state.history[-1]
    stages = learned["stages"] | reporter.seconds
    return {
        "classes": len(state.classes),
        "accuracy": evaluation.accuracy,
        "base_accuracy": evaluation.base_accuracy,
        "novel_accuracy": evaluation.novel_accuracy,
        "seconds": sum(stages.values()),
        "stages": stages,
        "scored_images": evaluation.images,
        **{key: learned[key] for key in ("new_classes", "images", "digest", "steps", "layers", "ranks", "scores")},
        "kept": learned.get("kept"),
        "per_class": evaluation.per_class,
    }
