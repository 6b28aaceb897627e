"""`predict` in int8 beside fp32 on one stored model: images a second, accuracy, and agreement with the export.

    python -m bench.predict MODEL FOLDER [--store FILE]

FOLDER has a folder of images for each class. The times include reading the images, and leave out loading the model.
"""

import argparse
import json
import statistics
import tempfile
import time
from pathlib import Path

import torch

import ckpd_fast as ckpd
from bench.store import RESULTS, commit
from ckpd_fast.data.decoding import Sample
from ckpd_fast.files import write_json
from ckpd_fast.measure.environment import describe
from ckpd_fast.storage import model_folder

PARTS = 8


def exported_labels(model, paths):
    learner, prepare = ckpd.Learner.load(model), model_folder.load(model, "cpu").classifier.backbone.preprocess
    with tempfile.TemporaryDirectory() as folder, torch.no_grad():
        learner.export(folder)
        program = torch.export.load(Path(folder) / "classifier.pt2").module()
        samples = [Sample(path, "", str(path)) for path in paths]
        scores = [program(prepare.batch(samples[i : i + 16]) / 255) for i in range(0, len(samples), 16)]
    return [learner.classes[number] for number in torch.cat(scores).argmax(1).tolist()]


def percent_equal(first, second):
    return 100 * statistics.fmean(a == b for a, b in zip(first, second, strict=True))


def table():
    """The stored result, for the manual."""
    stored = json.loads((RESULTS / "whole/predict.json").read_bytes())
    rates = stored["images_per_second"]
    rows = ["| Precision | Images a second | Accuracy | Labels equal to the export's |", "|---|--:|--:|--:|"]
    for precision, agreement in stored["agreement_with_export"].items():
        rate = f"{statistics.median(rates[precision]):.0f} ({min(rates[precision]):.0f} to {max(rates[precision]):.0f})"
        rows.append(f"| {precision} | {rate} | {stored['accuracy'][precision]:.2f} | {agreement:.2f}% |")
    return "\n".join(rows) + "\n"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", type=Path)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--store", type=Path, metavar="FILE")
    options = parser.parse_args()
    paths = sorted(options.folder.glob("*/*"))
    parts = [paths[part::PARTS] for part in range(PARTS)]
    paths = [path for part in parts for path in part]

    learners = {
        precision: ckpd.Learner.load(options.model, {"runtime.device": "cpu", "runtime.eval_precision": precision})
        for precision in ("int8", "fp32")
    }
    labels, rates = ({precision: [] for precision in learners} for _ in range(2))
    for learner in learners.values():
        list(learner.predict(paths[:16]))
    for part in parts:
        for precision, learner in learners.items():
            start = time.perf_counter()
            labels[precision] += [answer.label for answer in learner.predict(part)]
            rates[precision].append(len(part) / (time.perf_counter() - start))

    truth, exported = [path.parent.name for path in paths], exported_labels(options.model, paths)
    results = {
        "images": len(paths),
        "images_per_second": rates,
        "accuracy": {precision: percent_equal(found, truth) for precision, found in labels.items()},
        "agreement_with_export": {precision: percent_equal(found, exported) for precision, found in labels.items()},
    }
    print(results)
    if options.store:
        write_json(options.store, results | {"commit": commit(), "environment": describe(torch.device("cpu"))})


if __name__ == "__main__":
    main()
