import copy
import csv
import json
import re
from pathlib import Path

import pytest

from ckpd_fast.report import page, tables
from ckpd_fast.report.groups import forgetting, group_runs, harmonic

STORED = (Path(__file__).parents[1] / "stored/v1/results.json").read_text(encoding="utf-8")


@pytest.fixture
def run():
    return json.loads(STORED)


def test_metrics():
    assert harmonic({"base_accuracy": 90, "novel_accuracy": 10}) == pytest.approx(18)
    assert harmonic({"base_accuracy": 90, "novel_accuracy": 0}) == 0
    history = [{"a": 80}, {"a": 90, "b": 50}, {"a": 60, "b": 60, "c": 0}]
    assert forgetting({"sessions": [{"per_class": scores} for scores in history]}) == (30 - 10) / 2


def test_seeds_are_averaged_and_other_runs_are_not(run):
    seed, rank, stopped = (copy.deepcopy(run) for _ in range(3))
    run["average_accuracy"], seed["average_accuracy"], seed["config"]["seed"] = 70, 74, 1
    rank["config"]["adapt"]["rank"] = 99
    stopped["sessions"].pop()
    rows = tables.summary(group_runs({"a": run, "b": seed, "c": rank, "d": stopped})).rows
    assert rows[0][1:3] == ["2", "72.00 ± 2.83"] and rows[1][0].endswith(" adapt.rank=99")
    assert len({row[0] for row in rows}) == 3


@pytest.mark.parametrize(("part", "shown"), [("test", True), ("val", False)])
def test_published_figures_appear_where_the_setting_matches(run, part, shown):
    run["config"]["backbone"]["name"] = "open_clip:ViT-B-16-quickgelu/openai"
    run["config"]["data"] |= {"name": "miniimagenet", "eval": part}
    run["sessions"] = [run["sessions"][-1] | {"classes": count} for count in range(60, 101, 5)]
    assert (tables.accuracy(group_runs({"a": run})).rows[-1][-2:] == ["86.23", "90.66"]) == shown


def test_users_text_stays_text(tmp_path):
    run = json.loads(STORED.replace('"a"', '"<b>x</b>"'))
    run["config"]["name"] = "=1+1|$\\x$_&"
    groups = group_runs({"run": run})
    page.write_page(groups, tmp_path / "report.html")
    page.write_tables(tables.all_tables(groups), tmp_path)
    html = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert "&lt;b&gt;x&lt;/b&gt;" in html and "<b>" not in html
    assert set(re.findall(r'(?:src|href)="(\w+)', html)) == {"data"}
    assert list(csv.reader((tmp_path / "summary.csv").read_text("utf-8-sig").splitlines()))[1][0] == "'=1+1|$\\x$_&"
    assert r"| =1+1\|\$\\x\$\_\& |" in (tmp_path / "tables.md").read_text(encoding="utf-8")
    assert r"=1+1\textbar{}\$\textbackslash{}x\$\_\& &" in (tmp_path / "tables.tex").read_text(encoding="utf-8")


def test_each_plot_is_a_file_for_a_paper_and_none_outlives_its_run(run, tmp_path):
    frozen = copy.deepcopy(run)
    frozen["config"]["adapt"]["method"] = "freeze"
    for session in frozen["sessions"]:
        session["scores"] = {}
    page.write_plots(group_runs({"a": run, "b": frozen}), tmp_path)
    files = {path.name: path.read_bytes() for path in (tmp_path / "plots").iterdir()}
    assert set(files) == {"accuracy.pdf", "classes-1.pdf", "layers-1.pdf", "classes-2.pdf"}
    assert all(pdf.startswith(b"%PDF") and b"/Type3" not in pdf for pdf in files.values())

    (tmp_path / "plots/mine.pdf").touch()
    page.write_plots(group_runs({"b": frozen}), tmp_path)
    assert {path.name for path in (tmp_path / "plots").iterdir()} == {"accuracy.pdf", "classes-1.pdf", "mine.pdf"}
