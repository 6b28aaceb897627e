"""A short whole job that needs no network: `bench/job.py` on a random backbone and generated images.

The backbone has DINOv2-small's shape and the sessions have CIFAR-100's, so only the accuracy is unreal.
"""

import json
import subprocess
import sys

import pytest

from tests.tiny import write_classes

transformers = pytest.importorskip("transformers")
pytest.importorskip("peft")


def test_job(figure, device, quick, tmp_path):
    base, novel, shots, blocks = (4, 5, 8, 4) if quick else (60, 40, 50, 12)
    config = transformers.Dinov2Config(hidden_size=384, num_attention_heads=6, num_hidden_layers=blocks, patch_size=14)
    transformers.Dinov2Model(config).save_pretrained(tmp_path / "model")
    transformers.BitImageProcessor().save_pretrained(tmp_path / "model")
    names = [f"{number:03}" for number in range(base + novel)]
    write_classes(tmp_path / "data/train", names[:base], shots)
    write_classes(tmp_path / "data/train", names[base:], 5)
    write_classes(tmp_path / "data/val", names, 2 if quick else 20, first=shots)
    settings = {"backbone.name": f"hf:{tmp_path / 'model'}", "data.base_classes": base, "runtime.device": device}
    settings |= {"base.steps": 2, "session.steps": 2, "backbone.image_size": 28} if quick else {}
    options = ["--data", tmp_path / "data", "--store", tmp_path / "job.json"]
    options += [f"--set={key}={value}" for key, value in settings.items()]
    subprocess.run([sys.executable, "-m", "bench.job", *options], check=True)
    job = f"{base} classes of {shots} images, then {novel} in sessions of 5; random weights"
    for name, (run,) in json.loads((tmp_path / "job.json").read_bytes())["runs"].items():
        figure(f"{name} ({job})", run["seconds"], "s")
