"""Runs over a grid of settings and seeds, which train each distinct base session once."""

import hashlib
import itertools
import json
import math
import re
import warnings
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from safetensors import safe_open

from ckpd_fast import limits, runtime
from ckpd_fast.config.idle import why_idle
from ckpd_fast.config.loading import changed
from ckpd_fast.config.schema import FIXED_BY_BASE, AdaptSettings, Config, SessionSchedule
from ckpd_fast.events import Callback
from ckpd_fast.experiments.run import Results, run
from ckpd_fast.storage.model_folder import read_manifest
from ckpd_fast.training.admission import check_names


def sweep(
    config: Config,
    grid: Mapping[str, Sequence[Any]],
    out: Path,
    *,
    resume: bool,
    overwrite: bool,
    callback: Callback | None,
) -> Iterator[Path]:
    """Run every combination in `grid`, and yield each run's folder when it is done.

    It warns of a varied setting that has no effect: at once if the other settings tell, and otherwise at the end.
    """
    # The base session keeps the config's own seed, so that each run's stored config reproduces it alone.
    config = changed(config, {"base.seed": config.base_seed})
    limits.check("--vary", math.prod(map(len, grid.values())), limits.RUNS, "runs")
    points = [dict(zip(grid, values, strict=True)) for values in itertools.product(*grid.values())]
    configs = {_folder_name(point): changed(config, point) for point in points}
    if len(configs) < len(points):
        raise ValueError("--vary: two of the values are the same, or differ only in punctuation")
    for varied in configs.values():
        check_names(varied)
    effective = []
    for key in grid:
        if all(reasons := [why_idle(varied, key) for varied in configs.values()]):
            warnings.warn(f"--vary {key} will have no effect: {reasons[0]}", stacklevel=2)
        elif len(grid[key]) > 1:
            effective.append(key)
    outcomes, trained = [], False
    bases: dict[str, Path] = {}
    for name, varied in configs.items():
        base = _base_only(varied)
        key = json.dumps(base.model_dump(include={*FIXED_BY_BASE, "data", "runtime"}))
        if key not in bases:
            bases[key] = out / f"base-{len(bases) + 1}"
            run(base, bases[key], resume=resume, overwrite=overwrite, callback=callback)
        results = run(varied, out / name, resume=resume, overwrite=overwrite, base_run=bases[key], callback=callback)
        outcomes.append(runtime.on_leader(partial(_outcome, results, out / name / "model")))
        trained |= any(session["steps"] and session.get("kept") != 0 for session in results["sessions"][1:])
        yield out / name
    for key in effective:
        # Runs that differ in this setting alone have the same name without it.
        others = [_folder_name({other: value for other, value in point.items() if other != key}) for point in points]
        if len(set(zip(others, outcomes, strict=True))) == len(set(others)):
            hint = ""
            if key.startswith(("adapt.", "session.")) and not trained:
                hint = ". No later session changed the backbone; with session.margin=none, each one does"
            warnings.warn(f"--vary {key} had no effect: its values gave the same model and scores{hint}", stacklevel=2)


def _outcome(results: Results, model: Path) -> str:
    """The same for two runs only if their weights and their scores are."""
    digest = hashlib.sha256(json.dumps([session["per_class"] for session in results["sessions"]]).encode())
    # The file's own checksum will not do: safetensors writes its metadata in any order.
    with safe_open(model / read_manifest(model)["weights"], "numpy") as weights:
        for name in sorted(weights.keys()):
            digest.update(weights.get_tensor(name).tobytes())
    return digest.hexdigest()


def _base_only(config: Config) -> Config:
    unused = {"session": SessionSchedule().model_dump(), "adapt": AdaptSettings(method="freeze").model_dump()}
    return changed(config, unused | {"seed": config.base_seed, "data.max_sessions": 1, "data.way": 1, "data.shot": 1})


def _folder_name(point: Mapping[str, Any]) -> str:
    return ",".join(f"{key}={re.sub(r'[^0-9A-Za-z._-]+', '_', str(value))}" for key, value in point.items()) or "run"
