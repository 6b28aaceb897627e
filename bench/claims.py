"""The paper's ablations at CPU size, with each method at its own best learning rate.

    python -m bench.claims cifar --data cifar100 --work DIR
    python -m bench.claims domains --data cifar100 --then domains --work DIR

A method's rate is chosen on validation images, and then runs with three seeds are scored on test images. Each result
is stored as it comes, and the same command goes on from there. All runs of a study share one base session.
"""

import argparse
import json
import shutil
import statistics
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bench.pages.stored import RESULTS
from ckpd_fast.config.loading import changed, checked, load_config
from ckpd_fast.config.schema import Config
from ckpd_fast.config.trees import differences
from ckpd_fast.experiments.run import Results, run
from ckpd_fast.files import write_json
from ckpd_fast.report.groups import kept

SEEDS = (0, 1, 2)
FACTOR = 3
Settings = Mapping[str, Any]


@dataclass(frozen=True)
class Arm:
    settings: Settings
    first_rate: float | None
    """Where its search begins; None if nothing trains."""
    tuned: str = "session.backbone_lr"


@dataclass(frozen=True)
class Study:
    preset: str
    settings: Settings
    images: Mapping[str, int]
    """The CIFAR-100 images a class that are scored, in `val` and in `test`."""
    arms: Mapping[str, Arm]


def _method(name: str, first_rate: float | None, **settings: Any) -> Arm:
    return Arm({"adapt.method": name} | {f"adapt.{key}": value for key, value in settings.items()}, first_rate)


STUDIES = {
    "cifar": Study(
        "small-paper",
        {"backbone.image_size": 56},
        {"val": 10, "test": 20},
        {
            # The projector's rate is found first, and the other methods keep it.
            "freeze": Arm({"adapt.method": "freeze"}, 0.54, "session.lr"),
            "ckpd": _method("ckpd", 6e-3),
            "kpd": _method("kpd", 6e-3),
            "uniform": _method("ckpd", 6e-3, select="uniform"),
            "lora": _method("lora", 0.018),
            "svd": _method("svd", 6e-3),
            "asvd": _method("asvd", 6e-3),
            "full": _method("full", 2e-4),
        },
    ),
    "domains": Study(
        "small",
        # Each method keeps all of every update.
        {"backbone.image_size": 70, "session.margin": None},
        {"val": 10, "test": 20},
        {
            "freeze": _method("freeze", None),
            "variant": _method("contrast", 6e-5),
            "ckpd": _method("ckpd", 1e-3),
            "lora": _method("lora", 1e-3),
            "svd": _method("svd", 1e-3),
            "asvd": _method("asvd", 1e-3),
            "full": _method("full", 1e-5),
        },
    ),
}


def best_rate(score: Callable[[float], float], first: float) -> float:
    """Walk up or down from `first`, by `FACTOR`, to a rate that neither neighbour beats."""

    def rate(step: int) -> float:
        return float(f"{first * FACTOR**step:.3g}")

    best = 0
    for direction in (1, -1):
        while score(rate(best + direction)) > score(rate(best)):
            best += direction
        if best:
            break
    return rate(best)


def figures(results: Results) -> dict[str, Any]:
    """What the paper's tables and plots compare, in percent."""
    sessions = results["sessions"]
    later = range(1, len(sessions))
    return {
        "average": results["average_accuracy"],
        "last": sessions[-1]["accuracy"],
        "base_before": sessions[0]["accuracy"],
        "base": sessions[-1]["base_accuracy"],
        "novel": statistics.fmean(sessions[index]["novel_accuracy"] for index in later),
        "just_taught": statistics.fmean(kept(results, index, index) or 0 for index in later),
        "kept": [kept(results, index) for index in later],
        "steps": [sessions[index]["steps"] for index in later],
        "seconds": sum(sessions[index]["seconds"] for index in later),
    }


class Runner:
    def __init__(self, study: Study, config: Config, work: Path, store: Path) -> None:
        self._study, self._work, self._store = study, work, store
        self._config = changed(config, {**study.settings, "base.seed": 0})
        shared = self._config.model_dump(exclude={"data": {"root", "splits", "then"}})
        self.stored = json.loads(store.read_bytes()) if store.exists() else {"config": shared, "rates": {}, "runs": []}
        if other := differences(
            checked(self.stored["config"], str(store)).model_dump(), checked(shared, "").model_dump()
        ):
            raise SystemExit(f"{store} was run with other settings: {', '.join(other)}. Give another --store")
        self._bases: dict[str, float] = {}

    def complete(self, names: list[str]) -> None:
        """Of the arms `names`, run what is not stored yet."""
        rates, arms = self.stored["rates"], self._study.arms
        for name in (name for name in names if name not in rates):
            first = arms[name].first_rate
            rates[name] = first and best_rate(lambda rate, name=name: self._run(name, rate, "val", 0)["average"], first)
            write_json(self._store, self.stored)
        for seed in SEEDS:
            if set(names) - {record["arm"] for record in self._records("test", seed)}:
                for name in names:
                    self._run(name, rates[name], "test", seed)

    def _records(self, part: str, seed: int) -> list[dict[str, Any]]:
        return [record for record in self.stored["runs"] if (record["eval"], record["seed"]) == (part, seed)]

    def _scoring(self, part: str) -> Config:
        return changed(self._config, {"data.eval": part, "data.eval_images": self._study.images[part]})

    def _base(self, part: str) -> float:
        """The base session's accuracy. It is trained once, and scored on each part."""
        if part not in self._bases:
            lender, out = None, self._work / f"base-{part}"
            if part == "test":
                self._base("val")
                lender = self._work / "base-val"
            config = changed(self._scoring(part), {"data.max_sessions": 1})
            self._bases[part] = run(config, out, resume=out.exists(), base_run=lender)["average_accuracy"]
        return self._bases[part]

    def _run(self, name: str, rate: float | None, part: str, seed: int) -> dict[str, Any]:
        key, base = {"arm": name, "rate": rate, "eval": part, "seed": seed}, self._base(part)
        for record in self._records(part, seed):
            if key.items() <= record.items():
                if record["base_before"] == base:
                    return record
                # Another processor trains another base session, and runs from different ones cannot be compared.
                self.stored["runs"].remove(record)
        arms, rates = self._study.arms, self.stored["rates"] | {name: rate}
        shared = {arm.tuned: rates[other] for other, arm in arms.items() if other == name or arm.tuned == "session.lr"}
        settings = {**arms[name].settings, "seed": seed} | {key: value for key, value in shared.items() if value}
        out = self._work / "run"
        shutil.rmtree(out, ignore_errors=True)
        try:
            found = figures(run(changed(self._scoring(part), settings), out, base_run=self._work / f"base-{part}"))
        except FloatingPointError:
            if part == "test":
                raise
            found = {"average": 0.0, "base_before": base, "diverged": True}
        self.stored["runs"].append(record := key | found)
        write_json(self._store, self.stored)
        print(record, flush=True)
        return record


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("study", choices=STUDIES)
    parser.add_argument("--data", type=Path, required=True, help="CIFAR-100 in class folders, with sessions/")
    parser.add_argument("--then", help="the folder of the domain sessions")
    parser.add_argument("--work", type=Path, required=True, help="a folder for the base session and the present run")
    parser.add_argument("--store", type=Path, help="the results; by default those that the manual shows")
    options = parser.parse_args()
    if (options.study == "domains") != bool(options.then):
        parser.error("the study domains needs --then, and cifar takes none")
    study = STUDIES[options.study]
    data = {"data.root": str(options.data), "data.splits": str(options.data / "sessions")}
    config = load_config(study.preset, data | {"data.then": [options.then] if options.then else []})
    store = options.store or RESULTS / f"whole/claims-{options.study}.json"
    Runner(study, config, options.work / options.study, store).complete(list(study.arms))


if __name__ == "__main__":
    main()
