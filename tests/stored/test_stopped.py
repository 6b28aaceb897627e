"""A base session that version 0.1 began with its `small` goes on, and ends as it would have then."""

import json
import shutil
from pathlib import Path

import pytest

import ckpd_fast as ckpd
from tests.tiny import pairs

STORED = Path(__file__).parent / "v1-stopped"


@pytest.mark.filterwarnings("ignore:.* no effect")
def test_the_refusal_names_the_preset_that_resumes_it(tmp_path):
    stored = json.loads((STORED / "small.json").read_bytes())
    options, events = {"checkpoint": shutil.copy(STORED / "small.safetensors", tmp_path), "resume": True}, []
    with pytest.raises(ValueError, match=r"such as 0\.1/small"):
        ckpd.Learner("small", stored["settings"]).learn(pairs("abc", 4), **options)
    learner = ckpd.Learner("0.1/small", stored["settings"])
    learner.learn(pairs("abc", 4), callback=events.append, **options)
    assert [event["step"] for event in events if event["kind"] == "step"] == [4]
    scores = [answer.score for answer in learner.predict([image for image, _ in pairs("abc", 1, 50)], 3)]
    assert scores == pytest.approx(stored["scores"], abs=1e-3)
