"""Oversized input is refused by name, within a cap on memory and time."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from ckpd_fast import limits
from tests.tiny import write_classes

ROOT = Path(__file__).parents[1]
# One process runs every case, each with a gigabyte more than the imports took and ten seconds of processor time.
CAPPED = """
import json, resource, signal, sys
import timm, torch, ckpd_fast.teach, ckpd_fast.experiments.sweep
from ckpd_fast.cli import main

torch.set_num_threads(1)
taken = int(open("/proc/self/statm").read().split()[5]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_DATA, (taken + (1 << 30),) * 2)
for words in json.load(sys.stdin):
    signal.setitimer(signal.ITIMER_PROF, 10)
    try:
        main(words)
    except SystemExit as stopped:
        print(json.dumps(stopped.code), flush=True)
"""


def sparse(path, start, size):
    Path(path).write_bytes(start)
    os.truncate(path, size)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_each_is_refused_by_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_classes(Path("data"), "ab", 1)
    (Path("deep/a") / ("d/" * 100)).mkdir(parents=True)
    jpeg = b"\xff\xd8\xff\xe0\0\x10JFIF\0\1\1\0\0\1\0\1\0\0"
    sparse("huge.jpg", jpeg, 2 << 30)
    sparse("damaged.jpg", jpeg, 900 << 20)
    sparse("huge.toml", b"seed = 1\n", 2 << 30)
    sparse("huge.json", b"{", 2 << 30)
    os.mkfifo("pipe.png")
    texts = {
        "lists.toml": "seed = " + "[" * 5000 + "]" * 5000,
        "tables.toml": "a." * 30_000 + "a = 1",
        "keys.toml": "".join(f"key{number} = 1\n" for number in range(100_000)),
        "lists.json": "[" * 100_000,
        "tables.json": '{"a":' * 500 + "1" + "}" * 500,
    } | {f"chain{number}.toml": f'extends = "chain{number + 1}.toml"' for number in range(50)}
    for name, text in texts.items():
        Path(name).write_text(text)
    train, model = ["train", "data", "--out=model"], str(ROOT / "tests/stored/0.2.0/model")
    settings = ["session.augment.views=1000000000", "base.batch=1000000000", "base.steps=1000000000000"]
    settings += ["backbone.image_size=4000", "backbone.image_size=100000", "base.epochs=1e12", "etf.hidden=1000000"]
    settings += ["session.replay=1000000000", "rival.width=1000000", f"base.remember={10**30}"]
    cases = [(["train", "deep", "--out=model"], "deep")]
    cases += [(["predict", model, name], name) for name in ("huge.jpg", "damaged.jpg")]
    cases += [([*train, f"--preset={name}.toml"], name) for name in ("huge", "lists", "tables", "keys")]
    for name in ("huge", "lists", "tables"):
        Path(name).mkdir()
        for file, words in (("results.json", ["report", name]), ("model.json", ["info", name])):
            Path(name, file).symlink_to(f"../{name}.json")
            cases.append((words, name))
    cases += [([*train, f"--set={setting}"], setting.partition("=")[0]) for setting in settings]
    cases += [([*train, f"--set={text}"], "a setting") for text in ("seed=" + "[" * 5000, "a." * 5000 + "a=1")]
    cases += [([*train, "--preset=chain0.toml"], "chain")]
    values = ",".join(map(str, range(1, 1000)))
    cases += [(["sweep", "demo", *(f"--vary={key}={values}" for key in ("seed", "adapt.rank", "base.rank"))], "--vary")]

    commands = json.dumps([*(words for words, _ in cases), ["predict", model, "pipe.png"]])
    run = subprocess.run([sys.executable, "-c", CAPPED], input=commands, capture_output=True, text=True, timeout=600)
    assert run.returncode == 0, run.stdout + run.stderr
    *messages, last = map(json.loads, run.stdout.splitlines())
    for (_, name), message in zip(cases, messages, strict=True):
        assert name in message and "the limit of" in message and len(message) < 300, message
    assert "not an ordinary file" in last and not Path("model").exists()


def test_the_manual_states_every_limit():
    table = (ROOT / "docs/settings.md").read_text(encoding="utf-8").partition("## Limits")[2]
    stated = {int(number.replace(",", "")) for number in re.findall(r"\d[\d,]*", table)}
    stated |= {int(number) << {"K": 10, "M": 20, "G": 30}[unit] for number, unit in re.findall(r"(\d+) (.)iB", table)}
    assert {name for name, value in vars(limits).items() if name.isupper() and value not in stated} == set()
