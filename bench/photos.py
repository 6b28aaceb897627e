"""An owner's job on phone photos of groceries: our defaults and `baseline` beside a frozen model with LDA.

    python -m bench.photos --data GroceryStoreDataset/dataset [--eval val] [--store FILE]

Each class order has 40 base classes of 15 photos, then three sessions of 8 classes of 5, and is scored at the end on
10 held-out photos a class. Each contender is a process of its own, from a cold start, and its CPU time is taken.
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

# Classes, and photos of each.
SESSIONS = [(40, 15), (8, 5), (8, 5), (8, 5)]
HELD_OUT = 10
CONTENDERS = {
    "small": ("bench.learner_job", "small, the default"),
    "baseline": ("bench.learner_job", "baseline, with no training"),
    "script": ("bench.lda_job", "Frozen DINOv2-small in fp32 with LDA"),
}


def photos(folder):
    """The files of each class. The data set nests its class folders by kind of goods."""
    found = {}
    for path in sorted(folder.resolve().rglob("*.jpg")):
        found.setdefault(path.parent.name, []).append(str(path))
    if not found:
        raise SystemExit(f"{folder} holds no photos; --data is the folder dataset/ of the Grocery Store data set")
    return found


def draw(root, part, order):
    """The sessions and the held-out photos of one class order, as (path, label) pairs."""
    train, held_out, chance = photos(root / "train"), photos(root / part), random.Random(order)
    classes = sorted(train.keys() & held_out.keys())
    chance.shuffle(classes)

    def some(files, names, count):
        return [(path, name) for name in names for path in chance.sample(files[name], min(count, len(files[name])))]

    sessions, taught = [], 0
    for way, shot in SESSIONS:
        sessions.append(some(train, classes[taught : taught + way], shot))
        taught += way
    return {"sessions": list(filter(None, sessions)), "held_out": some(held_out, classes[:taught], HELD_OUT)}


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


def table():
    """The stored result as Markdown: means over the class orders, and their range."""
    runs, rows = stored.read("whole/photos")["runs"], []
    for name, own in runs.items():
        means = [statistics.fmean(run[key] for run in own) for key in ("accuracy", "base_accuracy", "novel_accuracy")]
        ratios = [run["cpu_seconds"] / peer["cpu_seconds"] for run, peer in zip(own, runs["script"], strict=True)]
        seconds = statistics.fmean(run["cpu_seconds"] for run in own)
        accuracy = f"{means[0]:.1f}" + (f" ({stored.span([run['accuracy'] for run in own])})" if len(own) > 1 else "")
        cost = [stored.number(seconds), f"{statistics.fmean(ratios):.2f}×"]
        rows.append([CONTENDERS[name][1], accuracy, f"{means[1]:.1f}", f"{means[2]:.1f}", *cost])
    header = ["Run", "Accuracy", "Base classes", "Later classes", "CPU seconds", "Against the script"]
    orders = len(runs["script"])
    caption = f"Means over {orders} class orders, with their range." if orders > 1 else "One run, in one class order."
    return f"{stored.table(header, rows).rstrip()}\n\n{caption}\n"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--eval", choices=["val", "test"], default="test", help="val, for tuning, has 60 classes")
    parser.add_argument("--orders", type=int, nargs="+", default=[0, 1, 2], help="the seeds of the class orders")
    parser.add_argument("--only", choices=CONTENDERS, nargs="+", default=list(CONTENDERS))
    parser.add_argument("--set", action="append", metavar="KEY=VALUE", help="a change to our presets")
    parser.add_argument("--store", type=Path, metavar="FILE")
    options = parser.parse_args()
    overrides, runs = settings(options.set, None, {}), {name: [] for name in options.only}
    header = {"eval": options.eval, "set": options.set or [], "commit": commit(), "threads": 1}

    for order in options.orders:
        job = draw(options.data, options.eval, order)
        for name, own in runs.items():
            run = timed(CONTENDERS[name][0], job | {"preset": name, "settings": {"seed": order} | overrides})
            own.append({"order": order} | run)
            print(f"order {order}, {name}: {run['accuracy']:.1f}% in {run['cpu_seconds']:.0f} CPU seconds", flush=True)
        if options.store:
            write_json(options.store, header | {"environment": describe(pick_device("cpu")), "runs": runs})


if __name__ == "__main__":
    main()
