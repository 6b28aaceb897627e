"""Runs over a grid of settings and seeds, which train each distinct base session once."""

import itertools
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from ckpd_fast.config.loading import override
from ckpd_fast.config.schema import FIXED_BY_BASE, AdaptSettings, Config, SessionSchedule
from ckpd_fast.events import Callback
from ckpd_fast.experiments.run import run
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
    """Run every combination in `grid`, and yield each run's folder when it is done."""
    # The base session keeps the config's own seed, so that each run's stored config reproduces it alone.
    config = override(config, {"base.seed": config.base_seed})
    points = [dict(zip(grid, values, strict=True)) for values in itertools.product(*grid.values())]
    configs = {_folder_name(point): override(config, point) for point in points}
    if len(configs) < len(points):
        raise ValueError("--vary: two of the values are the same, or differ only in punctuation")
    for varied in configs.values():
        check_names(varied)
    bases: dict[str, Path] = {}
    for name, varied in configs.items():
        base = _base_only(varied)
        key = json.dumps(base.model_dump(include={*FIXED_BY_BASE, "data", "runtime"}))
        if key not in bases:
            bases[key] = out / f"base-{len(bases) + 1}"
            run(base, bases[key], resume=resume, overwrite=overwrite, callback=callback)
        run(varied, out / name, resume=resume, overwrite=overwrite, base_run=bases[key], callback=callback)
        yield out / name


def _base_only(config: Config) -> Config:
    unused = {"session": SessionSchedule().model_dump(), "adapt": AdaptSettings(method="freeze").model_dump()}
    return override(config, unused | {"seed": config.base_seed, "data.max_sessions": 1, "data.way": 1, "data.shot": 1})


def _folder_name(point: Mapping[str, Any]) -> str:
    return ",".join(f"{key}={re.sub(r'[^0-9A-Za-z._-]+', '_', str(value))}" for key, value in point.items()) or "run"
