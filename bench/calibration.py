"""How well a model's probabilities and its "none of these" hold on labelled folders.

    python -m bench.calibration MODEL FOLDER...

Images of classes that the model has not learned are the unknowns. Prints JSON.
"""

import json
import sys
from pathlib import Path

import torch

from ckpd_fast import runtime
from ckpd_fast.data.folders import class_folders
from ckpd_fast.inference.confidence import fit_calibration
from ckpd_fast.inference.scoring import chunk_size, score_chunks
from ckpd_fast.storage import model_folder

BINS = 15


def measure(model, folders):
    state = model_folder.load(model, "auto")
    samples, numbers = (
        [s for folder in folders for s in class_folders(folder)],
        {c: n for n, c in enumerate(state.classes)},
    )
    prepare, chunks = state.classifier.backbone.preprocess, runtime.chunks(len(samples), chunk_size(state))
    scores = torch.cat([part for _, part in score_chunks(state, lambda chunk: prepare.batch(samples[chunk]), chunks)])
    truth = torch.tensor([numbers.get(sample.label, -1) for sample in samples], device=scores.device)
    calibration, (best, chosen) = fit_calibration(state), scores.max(1)
    excess = (confidence := calibration.probabilities(scores).amax(1)) - (chosen == truth).float()

    def figures(rows):
        bins = (BINS * confidence[rows]).long().clamp(max=BINS - 1)
        error = float(bins.bincount(excess[rows]).abs().sum() / rows.sum())
        return {
            "images": int(rows.sum()),
            "error": error,
            "accepted": float(calibration.known(scores[rows]).float().mean()),
        }

    base = state.classifier.head.base_classes
    groups = {"base": (truth >= 0) & (truth < base), "later": truth >= base, "unknown": truth < 0}
    found = {name: figures(rows) for name, rows in groups.items() if rows.any()}
    if "unknown" in found:
        found["unknown"] |= {"error": None, "auroc": float((best[truth >= 0, None] > best[truth < 0]).float().mean())}
    return found


if __name__ == "__main__":
    print(json.dumps(measure(Path(sys.argv[1]), map(Path, sys.argv[2:])), indent=1))
