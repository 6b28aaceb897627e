"""Whole commands on a GPU, or on the simulated one."""

import json
from pathlib import Path

import pytest
import torch

from tests.tiny import write_classes

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("error:.*(runs eagerly|failed its check|cuda library)")]
SHORT = ["--set=base.steps=4", "--set=session.steps=4"]


def test_doctor_passes_with_tf32_allowed(ckpd):
    torch.set_float32_matmul_precision("high")
    try:
        printed = ckpd("doctor").out
    finally:
        torch.set_float32_matmul_precision("highest")
    (error,) = (line.split()[-1] for line in printed.splitlines() if "float32 matmul error" in line)
    assert float(error) > 1e-4 and "bfloat16" in printed and "FAILED" not in printed


def test_run_scores_as_on_a_cpu(ckpd, recipes, dataset):
    found = {}
    for device in ("cpu", "cuda"):
        ckpd("run", recipes["etf"], "--data", dataset, "--device", device, "--out", device, *SHORT)
        found[device] = json.loads(Path(device, "results.json").read_bytes())
    backends = found["cuda"]["backends"]
    assert [backends[op] for op in ("selective_scan_2d", "adapter_linear")] == ["native", "triton"]
    for cpu, gpu in zip(*(found[device]["sessions"] for device in found), strict=True):
        assert gpu["scores"] == pytest.approx(cpu["scores"], rel=1e-2)
        assert gpu["accuracy"] == pytest.approx(cpu["accuracy"], abs=5)


def test_a_models_life_with_the_default_recipe(ckpd, backbone_folder, tmp_path):
    settings = [f"backbone.name=timm:local-dir:{backbone_folder}", "backbone.image_size=16", "base.blocks=2"]
    settings += ["base.steps=8", "session.steps=4", "session.margin=none", "adapt.rank=4", "adapt.blocks=1"]
    ckpd("train", write_classes(tmp_path / "old", "abcd", 16), "--out=m", *(f"--set={s}" for s in settings))
    ckpd("learn", "m", write_classes(tmp_path / "new", "ef", 3))
    ckpd("forget", "m", "a")
    unseen = write_classes(tmp_path / "unseen", "be", 1, first=50)
    for device in ("cuda", "cpu"):
        rows = ckpd("predict", "m", unseen, "--probability", "--device", device).out.splitlines()[1:]
        assert [row.split(",")[1] for row in rows] == ["b", "e"]
    assert "100" in ckpd("evaluate", "m", unseen).out


def test_profile_and_bench(ckpd):
    assert "triton" in ckpd("profile", "--shape=8x24", "--shape=24x8", "--images=3", "--rank=2", "--top-k=1").out
    assert "native" in ckpd("bench", "selective_scan", "--shape=1x4x8x4", "--rounds=1").out
