"""A whole benchmark: each session learned, saved and scored, in a folder from which it can be resumed."""

import statistics
from dataclasses import replace
from pathlib import Path
from typing import Any

from ckpd_fast import _files, ops
from ckpd_fast._settings import differences
from ckpd_fast.data.benchmark import Benchmark, load_benchmark
from ckpd_fast.data.images import check_readable
from ckpd_fast.ops._backends import forget_choices
from ckpd_fast.ops._selfcheck import guard
from ckpd_fast.sessions import store, world
from ckpd_fast.sessions.cost import inference_cost
from ckpd_fast.sessions.environment import describe
from ckpd_fast.sessions.events import Callback, Reporter
from ckpd_fast.sessions.held_out import HeldOut
from ckpd_fast.sessions.learner import Learner
from ckpd_fast.sessions.settings import Config
from ckpd_fast.sessions.state import State, initial_state

RESULTS = "results.json"
Results = dict[str, Any]
_SCORING = {"data.eval", "data.eval_images", "runtime.eval_precision"}


def read_results(path: Path) -> Results:
    """From a run's folder, or the file itself."""
    path = path / RESULTS if path.is_dir() else path
    if not path.is_file():
        raise FileNotFoundError(f"there is no run at {path}")
    return _files.read_json(path, ("config", "sessions", "average_accuracy"))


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
    benchmark = load_benchmark(config.data, config.seed)
    check_readable([sample for session in benchmark.sessions[1:] for sample in session])
    model = out / "model"
    with store.claimed(model):
        results = world.on_leader(lambda: _earlier_results(config, out, resume, overwrite))
        if results and results["complete"]:
            return results
        resumed = results and world.on_leader(lambda: store.holds_model(model))
        source = model if resumed else base_run and base_run / "model"
        state = _load(source, config) if source else initial_state(config)
        guard(state.device)
        forget_choices()
        held_out = HeldOut(benchmark, state, Reporter(callback, 0, state.device))
        if results is None:
            world.on_leader(lambda: _clear(model))
            results = _header(config, state, benchmark)
        if base_run and not results["sessions"]:
            lender = world.on_leader(lambda: read_results(base_run))
            if not _SCORING & set(differences(lender["config"], config.model_dump())):
                results["sessions"] = lender["sessions"]

        def write() -> None:
            world.on_leader(lambda: _files.write_json(out / RESULTS, results))

        def forward(event: dict[str, Any]) -> None:
            # The session's event is sent below, once it has its accuracy.
            if callback and event["kind"] != "session":
                callback(event)

        write()
        learner = Learner._of(state)
        for index in range(len(results["sessions"]), len(benchmark.sessions)):
            reporter = Reporter(callback, index, state.device)
            if index == len(learner._state.history):
                learner.learn(
                    benchmark.sessions[index], callback=forward, checkpoint=model / store.CHECKPOINT, resume=resume
                )
                with reporter.stage("save"):
                    learner.save(model)
            world.on_leader(lambda: (model / store.CHECKPOINT).unlink(missing_ok=True))
            _record(results, learner._state, held_out, reporter)
            write()
            reporter.emit("session", **results["sessions"][-1])
        if not world.on_leader(lambda: store.holds_model(model)):
            learner.save(model)
        results |= {"cost": inference_cost(learner._state.classifier), "complete": True}
        _summarise(results)
        write()
        return results


def _earlier_results(config: Config, out: Path, resume: bool, overwrite: bool) -> Results | None:
    if resume and (out / RESULTS).exists():
        results = read_results(out)
        changed = differences(results["config"], config.model_dump())
        if changed := [
            key for key in changed if not key.startswith("runtime.") and key not in ("data.root", "data.splits")
        ]:
            raise ValueError(f"{out} cannot be resumed with other settings: it differs in {', '.join(changed)}")
        return results
    if overwrite:
        return None
    scored = (out / RESULTS).exists() and read_results(out)["sessions"]
    if scored or store.holds_model(out / "model") or (out / "model" / store.CHECKPOINT).exists():
        raise FileExistsError(f"{out} already holds a run; pass --resume, --overwrite or another --out")
    return None


def _clear(model: Path) -> None:
    for name in (store.MANIFEST, store.CHECKPOINT):
        (model / name).unlink(missing_ok=True)


def _load(folder: Path, config: Config) -> State:
    return replace(Learner.load(folder, {"runtime.device": config.runtime.device})._state, config=config)


def _header(config: Config, state: State, benchmark: Benchmark) -> Results:
    return {
        "format_version": _files.FORMAT_VERSION,
        "complete": False,
        "config": config.model_dump(),
        **describe(state.device),
        "precision": "bf16" if world.uses_bf16(config.runtime.precision, state.device) else "fp32",
        "shots": "listed" if config.data.splits else f"drawn with seed {config.seed}",
        "planned_sessions": len(benchmark.sessions),
        "backends": {},
        "average_accuracy": None,
        "sessions": [],
    }


def _record(results: Results, state: State, held_out: HeldOut, reporter: Reporter) -> None:
    evaluation = held_out.evaluate(state, reporter)
    learned = state.history[-1]
    stages = learned["stages"] | reporter.seconds
    results["sessions"].append(
        {
            "classes": len(state.classes),
            "accuracy": evaluation.accuracy,
            "base_accuracy": evaluation.base_accuracy,
            "novel_accuracy": evaluation.novel_accuracy,
            "seconds": sum(stages.values()),
            "stages": stages,
            "scored_images": evaluation.images,
            **{key: learned[key] for key in ("new_classes", "images", "steps", "layers", "ranks", "scores")},
            "per_class": evaluation.per_class,
        }
    )
    _summarise(results)


def _summarise(results: Results) -> None:
    results["average_accuracy"] = statistics.fmean(session["accuracy"] for session in results["sessions"])
    results["backends"] |= {op: choice.backend for op, choice in ops.last_choices().items()}
