"""Models that commit 49b2aba stored under two versions of transformers, whose modules have different names."""

import json
import shutil
from pathlib import Path

import pytest
import torch

import ckpd_fast as ckpd
from tests.stored.test_formats import probe
from tests.tiny import pairs


@pytest.mark.parametrize("kind", ["vit", "deit", "dinov2", "dinov2_with_registers"])
@pytest.mark.parametrize("version", ["5.0.0", "5.27.1"])
def test_it_gives_the_same_scores_and_goes_on_learning(tmp_path, version, kind):
    folder = shutil.copytree(Path(__file__).parent / f"v1/transformers-{version}" / kind, tmp_path / "model")
    learner = ckpd.Learner.load(folder, {"runtime.device": "cpu"})
    expected = torch.tensor(json.loads((folder / "scores.json").read_bytes()))
    torch.testing.assert_close(learner.model(probe(2, 3, 8, 8)), expected, rtol=0, atol=1e-4)
    assert learner.learn(pairs("z", 2))["layers"]
    learner.save(folder)
    assert torch.equal(ckpd.Learner.load(folder).model(probe(2, 3, 8, 8)), learner.model(probe(2, 3, 8, 8)))
