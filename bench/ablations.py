"""Each part of the preset `small` against the same recipe without it, on validation images.

    python -m bench.ablations STUDY --data FOLDER [--then domains] --work DIR [--only PART ...]

The studies run DINOv2-small on reduced images, so that a run takes a minute or two. Each result is stored as it comes,
and runs that differ only in later sessions share a base session.
"""

import argparse
import hashlib
import json
import statistics
import time
import warnings
from pathlib import Path

import torch

import ckpd_fast as ckpd
from bench import photos
from bench.pages import stored
from bench.store import commit
from ckpd_fast.budget import SMALL
from ckpd_fast.files import write_json

WHOLE = "The whole recipe"
# For each study: its size, and how each part is switched off.
STUDIES = {
    "groceries": (
        {"backbone.image_size": 112, "base.minutes": 0.5},
        {
            "Training the base session": {"base.steps": 0},
            "The base classes' means in the whitening": {"prototype.between": 0},
            "Dropping patches, within one budget": {"base.drop_patches": 0},
        },
    ),
    "cars": (
        {"backbone.image_size": 112, "base.minutes": 0.7},
        {"Random crops": {"base.augment.crop": 1}, "Deciding by evidence": {"session.margin": None}},
    ),
    "cifar": (
        {"backbone.image_size": 56, "base.minutes": 0.4},
        {
            "Clipping gradients": {"base.clip": None},
            "The few-shot correction": {"prototype.debias": 0},
            "Statistics from a sample, within one budget": {"base.remember": None},
        },
    ),
    "domains": (
        {"backbone.image_size": 70, "base.minutes": 0.8},
        {
            "Training later sessions": {"adapt.method": "freeze"},
            "The contrast method, against LoRA": {"adapt.method": "lora", "session.backbone_lr": 1.1e-4},
            "Centring on all classes": {"prototype.recentre": False},
            "New classes in the whitening": {"session.whiten": 0},
            "Distillation": {"session.distill": 0},
            "Rehearsing the nearest classes": {"session.nearest": 0},
            "Several exemplars": {"session.exemplars": 1},
            "Warped views": {"session.augment.warp": 0},
            "Colour jitter": {"session.augment.jitter": 0},
        },
    ),
}


def _pairs(folder, most=None):
    return [(str(path), own.name) for own in sorted(folder.iterdir()) for path in sorted(own.iterdir())[:most]]


def job_of(study, data, then):
    if study in photos.SIZES:
        return photos.draw(study, data, "val", 0)
    lists = (sorted(data.glob("sessions/session_*.txt")))[: 1 if study == "domains" else None]
    sessions = [[(str(data / line), Path(line).parent.name) for line in path.read_text().split()] for path in lists]
    taught = {label for session in sessions for _, label in session}
    held_out = [pair for pair in _pairs(data / "val", 10 if study == "domains" else None) if pair[1] in taught]
    for domain in sorted(then.iterdir()) if study == "domains" else ():
        train, val = ([(path, f"{domain.name} {name}") for path, name in _pairs(domain / p)] for p in ("train", "val"))
        sessions, held_out = [*sessions, train], held_out + val
    return {"sessions": sessions, "held_out": held_out}


def measure(job, settings, work):
    """Accuracy in percent, the log loss of the model's own probabilities, and the CPU time of teaching."""
    later = {key: value for key, value in settings.items() if key.startswith(("session.", "adapt."))}
    first = {key: value for key, value in settings.items() if key not in later}
    folder = work / hashlib.sha256(json.dumps([first, job["sessions"][0]]).encode()).hexdigest()[:16]
    if not (folder / "seconds").exists():
        start, learner = time.process_time(), ckpd.Learner("small", first)
        learner.learn(job["sessions"][0])
        learner.save(folder, overwrite=True)
        (folder / "seconds").write_text(str(time.process_time() - start))
    learner, start = ckpd.Learner.load(folder, later), time.process_time()
    for session in job["sessions"][1:]:
        learner.learn(session, trust_labels=True)
    seconds = float((folder / "seconds").read_text()) + time.process_time() - start
    return scores(learner, job["held_out"]) | {"seconds": seconds, "kept": [s["kept"] for s in learner.sessions]}


def scores(learner, held_out):
    truth = dict(held_out)
    answers = learner.predict(list(truth), len(learner.classes), probability=True)
    right = [answer.label == truth[answer.image] for answer in answers]
    chances = torch.tensor([answer.probability for answer, hit in zip(answers, right, strict=True) if hit])
    return {"accuracy": 100 * statistics.fmean(right[:: len(learner.classes)]), "loss": -float(chances.log().mean())}


def table():
    """What each part adds: the whole recipe less the recipe without it."""
    rows = []
    for study, (_, parts) in STUDIES.items():
        runs = stored.read(f"whole/ablations-{study}")
        for part in parts:
            change = [
                f"{runs[WHOLE][key] - runs[part][key]:+.{digits}f}"
                for key, digits in (("accuracy", 1), ("loss", 2), ("seconds", 0))
            ]
            rows.append(
                [
                    part,
                    "CIFAR-100" if study == "cifar" else study.capitalize(),
                    *(text.replace("-", "−") for text in change),
                ]
            )
    return stored.table(["Part", "Images", "Accuracy, in points", "Log loss", "CPU seconds"], rows, words=2)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("study", choices=STUDIES)
    parser.add_argument("--data", type=Path, required=True, help="as for bench.photos, or for bench.claims")
    parser.add_argument("--then", type=Path, help="the folder of the domain sessions")
    parser.add_argument("--work", type=Path, required=True, help="a folder for the base sessions")
    parser.add_argument("--only", nargs="+", metavar="PART", help="the first words of the parts to run")
    options = parser.parse_args()
    warnings.simplefilter("ignore", UserWarning)
    (size, parts), job = STUDIES[options.study], job_of(options.study, options.data, options.then)
    store = stored.RESULTS / f"whole/ablations-{options.study}.json"
    for part, off in {WHOLE: {}, **parts}.items():
        if not options.only or part.startswith(tuple(options.only)):
            run = measure(job, settings := {"backbone.name": SMALL} | size | off, options.work)
            print(f"{options.study}, {part}: {json.dumps(run)}", flush=True)
            earlier = json.loads(store.read_bytes()) if store.exists() else {}
            write_json(store, earlier | {part: run | {"set": settings, "commit": commit()}})


if __name__ == "__main__":
    main()
