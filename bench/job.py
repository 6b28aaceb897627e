"""The whole job, from a cold start to the last score: `ckpd run small` beside transformers + PEFT.

    python -m bench.job --data cifar100 --splits cifar100/sessions [--set KEY=VALUE] [--store FILE]

Each contender is a process of its own, on the same images and threads, and they take turns. On a CPU ours applies
frozen weights in int8 and the peers do not, so the ratio compares the time to an accuracy.
"""

import argparse
import json
import os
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

NAMES = {"ours": "ckpd run small", "frozen": "PEFT, frozen after the base", "lora": "PEFT, LoRA in every session"}


def command(side, overrides):
    if side == "ours":
        flags = [f"--set={key}={json.dumps(value)}" for key, value in overrides.items()]
        return ["ckpd_fast", "run", "small", "--overwrite", *flags, "--out"]
    return ["bench.peft_job", side, json.dumps(overrides)]


def timed(arguments, out):
    """A process's wall time and peak resident memory, and the accuracy that it wrote."""
    start = time.perf_counter()
    process = subprocess.Popen([sys.executable, "-m", *arguments, str(out)])
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"{arguments[0]} failed")
    cost = {"seconds": time.perf_counter() - start, "peak_mb": usage.ru_maxrss * 1024 / 1e6}
    return cost | {"accuracy": json.loads((out / "results.json").read_bytes())["average_accuracy"]}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--data", required=True)
    parser.add_argument("--splits")
    parser.add_argument("--set", action="append", metavar="KEY=VALUE")
    parser.add_argument("--rounds", type=int, default=1, help="each gives ours another base seed")
    parser.add_argument("--peer-rounds", type=int, help="the peers run in only so many of them")
    parser.add_argument("--only", nargs="+", choices=[*NAMES, "peer"], help="run these; keep the others' figures")
    parser.add_argument("--out", type=Path, help="keep the runs' folders there")
    parser.add_argument("--store", type=Path, metavar="FILE")
    options = parser.parse_args()
    overrides = {"data.eval": "val"} | settings(
        options.set, None, {"data.root": options.data, "data.splits": options.splits}
    )

    runs, chosen = {}, set(options.only or NAMES)
    chosen |= {"frozen", "lora"} if "peer" in chosen else set()
    with tempfile.TemporaryDirectory() as scratch:
        for number in range(options.rounds):
            for side in (side for side in NAMES if side in chosen):
                if side != "ours" and number >= (options.peer_rounds or options.rounds):
                    continue
                seeded = overrides | ({"base.seed": number} if side == "ours" and number else {})
                record = timed(command(side, seeded), (options.out or Path(scratch)) / f"{side}-{number}")
                runs.setdefault(name := NAMES[side], []).append(record | {"commit": commit()})
                print(f"{name}: {record['seconds']:.0f} s, {record['peak_mb']:.0f} MB, {record['accuracy']:.2f}%")
    if options.store:
        earlier = json.loads(options.store.read_bytes())["runs"] if options.store.exists() else {}
        environment = describe(pick_device(overrides.get("runtime.device", "auto")))
        write_json(options.store, {"set": options.set or [], "environment": environment, "runs": earlier | runs})


if __name__ == "__main__":
    main()
