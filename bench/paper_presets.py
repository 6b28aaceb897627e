"""Whether the loss of the paper's presets falls over a few steps, at full size and on the published weights.

    python -m bench.paper_presets --data cifar100 [PRESET ...]

Every step takes all of a session's few images, without augmentation, so that the losses of two steps can be compared.
The model, the optimiser and the rates are the preset's. The exit status is 1 if any loss does not fall.
"""

import argparse
from collections import defaultdict
from pathlib import Path
from typing import Any

from ckpd_fast import Learner
from ckpd_fast.config.schema import Config

PRESETS = [f"{data}{weights}" for weights in ("", "-21k") for data in ("cifar100", "miniimagenet", "cub200")]
STEPS, BASE_CLASSES, WAY, SHOT = 8, 4, 2, 3


def losses(preset: str, data: Path) -> dict[str, list[float]]:
    """Of each step, in the base session and in the next."""
    plain = Config().base.augment.model_dump() | {"views": 1}
    short = {"epochs": 0, "steps": STEPS, "augment": plain}
    settings = {f"{part}.{key}": value for part in ("base", "session") for key, value in short.items()}
    settings |= {"base.batch": BASE_CLASSES * SHOT, "session.batch": WAY * SHOT + BASE_CLASSES, "session.means": 0}
    found: dict[str, list[float]] = defaultdict(list)

    def note(event: dict[str, Any]) -> None:
        if event["kind"] == "step":
            found["session" if event["session"] else "base"].append(event["loss"])

    learner, folders = Learner(preset, settings | {"base.start_images": 1}), sorted((data / "train").iterdir())
    for taught in (folders[:BASE_CLASSES], folders[BASE_CLASSES : BASE_CLASSES + WAY]):
        pairs = [(path, folder.name) for folder in taught for path in sorted(folder.iterdir())[:SHOT]]
        learner.learn(pairs, callback=note)
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("presets", nargs="*", default=PRESETS)
    parser.add_argument("--data", type=Path, required=True, help="a folder with class folders in train/")
    options, results = parser.parse_args(), {}
    for preset in options.presets:
        results[preset] = losses(preset, options.data)
        print(preset, dict(results[preset]), flush=True)
    raise SystemExit(any(steps[-1] >= steps[0] for sessions in results.values() for steps in sessions.values()))


if __name__ == "__main__":
    main()
