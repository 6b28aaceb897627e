"""The whole job, from a cold start to the last score: `ckpd run small` beside transformers + PEFT.

    python -m bench.job --data cifar100 --splits cifar100/sessions [--set KEY=VALUE] [--store FILE]

Each contender is a process of its own, on the same images, precision and threads, and they take turns.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from bench.store import commit
from ckpd_fast.cli.options import settings
from ckpd_fast.files import write_json
from ckpd_fast.measure.environment import describe
from ckpd_fast.runtime import pick_device


def timed(module, arguments, out):
    """A process's wall time and peak resident memory, and the results that it wrote."""
    start = time.perf_counter()
    process = subprocess.Popen([sys.executable, "-m", module, *arguments, str(out)])
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"{module} failed")
    cost = {"seconds": time.perf_counter() - start, "peak_mb": usage.ru_maxrss * 1024 / 1e6}
    return cost, json.loads((out / "results.json").read_bytes())


def ours(overrides, out):
    flags = [f"--set={key}={json.dumps(value)}" for key, value in overrides.items()]
    cost, results = timed("ckpd_fast", ["run", "small", "--overwrite", *flags, "--out"], out)
    yield "ckpd run small", cost | {"accuracy": results["average_accuracy"]}


def peer(overrides, out):
    cost, results = timed("bench.peft_job", [json.dumps(overrides)], out)
    # The two variants share one base session, so each takes the process's time less the other's sessions.
    for name, own, other in (("LoRA in every session", "lora", "frozen"), ("frozen after the base", "frozen", "lora")):
        seconds = cost["seconds"] - results[other]["session_seconds"]
        yield f"PEFT, {name}", cost | {"seconds": seconds, "accuracy": statistics.fmean(results[own]["accuracies"])}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--data", required=True)
    parser.add_argument("--splits")
    parser.add_argument("--set", action="append", metavar="KEY=VALUE")
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--only", choices=["ours", "peer"], help="run one side, and keep the other's stored figures")
    parser.add_argument("--out", type=Path, help="keep the runs' folders there")
    parser.add_argument("--store", type=Path, metavar="FILE")
    options = parser.parse_args()
    overrides = {"data.eval": "val"} | settings(
        options.set, None, {"data.root": options.data, "data.splits": options.splits}
    )

    runs = {}
    with tempfile.TemporaryDirectory() as scratch:
        for side in [side for side in (ours, peer) if options.only in (None, side.__name__)] * options.rounds:
            for name, record in side(overrides, (options.out or Path(scratch)) / side.__name__):
                runs.setdefault(name, []).append(record | {"commit": commit()})
                print(f"{name}: {record['seconds']:.0f} s, {record['peak_mb']:.0f} MB, {record['accuracy']:.2f}%")
    if options.store:
        earlier = json.loads(options.store.read_bytes())["runs"] if options.store.exists() else {}
        environment = describe(pick_device(overrides.get("runtime.device", "auto")))
        write_json(options.store, {"set": options.set or [], "environment": environment, "runs": earlier | runs})


if __name__ == "__main__":
    main()
