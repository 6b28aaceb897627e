"""An owner's job on photos of groceries or cars: our defaults beside a frozen model with LDA.

    python -m bench.photos groceries --data GroceryStoreDataset/dataset [--eval val] [--store FILE]
    python -m bench.photos cars --data car_dataset1

Each class order has a base session and some later ones of five photos a class, and is scored at the end on held-out
photos. Each contender is a process of its own, from a cold start, and its CPU time is taken.
"""

import argparse
import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from bench.pages import stored
from bench.store import commit
from ckpd_fast.cli.options import settings
from ckpd_fast.files import write_json
from ckpd_fast.measure.environment import describe
from ckpd_fast.runtime import pick_device

# For each session its classes and the photos of each, and then the held-out photos of each class.
SIZES = {"groceries": ([(40, 15), (8, 5), (8, 5), (8, 5)], 10), "cars": ([(15, 12), (5, 5), (5, 5)], 16)}
# Cars are numbered by make, so neighbours look alike. Each class order takes 25 in a row, from one of these on.
FIRST_CARS = {"val": (53, 78, 103), "test": (1, 132, 160)}
CONTENDERS = {
    "small": ("Our defaults", "bench.learner_job", {}),
    "freeze": ("Ours with `adapt.method=freeze`", "bench.learner_job", {"adapt.method": "freeze"}),
    "script": ("The script on DINOv2-small", "bench.lda_job", {"model": "facebook/dinov2-small"}),
    "script-base": ("The script on DINOv2-base", "bench.lda_job", {"model": "facebook/dinov2-base"}),
}


def photos(folder):
    """The files of each class. The data set nests its class folders by kind of goods."""
    found = {}
    for path in sorted(folder.resolve().rglob("*.jpg")):
        found.setdefault(path.parent.name, []).append(str(path))
    if not found:
        raise SystemExit(f"{folder} holds no photos; --data is the folder dataset/ of the Grocery Store data set")
    return found


def cars(root, first):
    """The training and the held-out files of each of 25 classes."""
    found = {}
    for number, label in enumerate(map(int, (root / "train_perfect_preds.txt").read_text().split()), 1):
        if first <= label < first + 25:
            found.setdefault(f"car {label}", []).append(str(root.resolve() / f"cars_train/{number:05}.jpg"))
    return [{name: files[part] for name, files in found.items()} for part in (slice(12), slice(12, None))]


def draw(kind, root, part, order):
    """The sessions and the held-out photos of one class order, as (path, label) pairs."""
    train, held_out = (
        cars(root, FIRST_CARS[part][order % 3]) if kind == "cars" else (photos(root / "train"), photos(root / part))
    )
    classes, chance, (sizes, scored) = sorted(train.keys() & held_out.keys()), random.Random(order), SIZES[kind]
    chance.shuffle(classes)

    def some(files, names, count):
        return [(path, name) for name in names for path in chance.sample(files[name], min(count, len(files[name])))]

    sessions, taught = [], 0
    for way, shot in sizes:
        sessions.append(some(train, classes[taught : taught + way], shot))
        taught += way
    return {"sessions": list(filter(None, sessions)), "held_out": some(held_out, classes[:taught], scored)}


def timed(module, job):
    """A process's results and CPU time. It has one thread, since a thread that waits for another counts as busy."""
    with tempfile.TemporaryDirectory() as scratch:
        given, out = Path(scratch, "job.json"), Path(scratch, "results.json")
        given.write_text(json.dumps(job))
        limits = {"OMP_NUM_THREADS": "1", "MKL_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
        process = subprocess.Popen([sys.executable, "-m", module, given, out], env=os.environ | limits)
        _, status, usage = os.wait4(process.pid, 0)
        if status:
            raise SystemExit(f"{module} failed")
        return json.loads(out.read_bytes()) | {"cpu_seconds": usage.ru_utime + usage.ru_stime}


def table(kind):
    """The stored result as Markdown: means over the class orders, and their range."""
    runs, rows = stored.read(f"whole/photos-{kind}")["runs"], []
    for name in (name for name in CONTENDERS if name in runs):
        own = runs[name].values()
        keys = ("accuracy", "base_accuracy", "novel_accuracy", "teaching_seconds", "cpu_seconds")
        accuracy, base, novel, teaching, whole = (statistics.fmean(run[key] for run in own) for key in keys)
        spread = f" ({stored.span([run['accuracy'] for run in own])})" if len(own) > 1 else ""
        gaps = [run["probability"] - run["accuracy"] for run in own if "probability" in run]
        figures = [
            f"{accuracy:.1f}{spread}",
            f"{base:.1f}",
            f"{novel:.1f}",
            f"{statistics.fmean(gaps):+.1f}" if gaps else "",
        ]
        rows.append([CONTENDERS[name][0], len(own), *figures, stored.number(teaching), stored.number(whole)])
    header = [kind.capitalize(), "Orders", "Accuracy", "Base classes", "Later classes", "Overconfidence"]
    return stored.table([*header, "CPU seconds to teach", "With scoring"], rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("kind", choices=SIZES)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--eval", choices=FIRST_CARS, default="test", help="val is for tuning")
    parser.add_argument("--orders", type=int, nargs="+", default=[0, 1, 2], help="the seeds of the class orders")
    parser.add_argument("--only", choices=CONTENDERS, nargs="+", default=list(CONTENDERS))
    parser.add_argument("--set", action="append", metavar="KEY=VALUE", help="a change to our preset")
    parser.add_argument("--store", type=Path, metavar="FILE", help="its other runs are kept")
    options = parser.parse_args()
    for order in options.orders:
        job = draw(options.kind, options.data, options.eval, order)
        for name in options.only:
            _, module, own = CONTENDERS[name]
            run = timed(module, job | {"settings": {"seed": order} | settings(options.set, None, {}) | own})
            print(f"{options.kind}, order {order}, {name}: {json.dumps(run)}", flush=True)
            if options.store:
                runs = json.loads(options.store.read_bytes())["runs"] if options.store.exists() else {}
                runs.setdefault(name, {})[str(order)] = run | {"commit": commit()}
                header = {"eval": options.eval, "set": options.set or [], "threads": 1}
                write_json(options.store, header | {"environment": describe(pick_device("cpu")), "runs": runs})


if __name__ == "__main__":
    main()
