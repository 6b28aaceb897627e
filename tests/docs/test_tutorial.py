import csv
import re

import pytest

import ckpd_fast as ckpd
from bench.pages import tutorial


@pytest.mark.weights
def test_the_tutorial_runs_as_pasted_and_does_what_it_says(tmp_path):
    text = tutorial.PAGE.read_text(encoding="utf-8")
    steps = list(tutorial.STEP.finditer(text))
    assert len(steps) == len(re.findall("^```(?:sh|python)$", text, re.M))
    printed = {step["code"].split()[1]: tutorial.run(step, tmp_path) for step in steps}

    assert all((tmp_path / name).is_file() for name in [*tutorial.pictures(text), "confusion.html"])
    rows = csv.DictReader(printed["predict"][printed["predict"].index("path,label") :].splitlines())
    labels = {row["path"]: row["label"] for row in rows}
    assert len(labels) == 3 and labels["digits/test/two/0.png"] == "two" and labels["flower.png"] == ""
    result = ckpd.Learner.load(tmp_path / "model").evaluate(tmp_path / "digits/test")
    assert len(result.per_class) == 9 and result.base_accuracy > 85 and result.novel_accuracy > 55
