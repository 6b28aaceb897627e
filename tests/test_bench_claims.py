"""The study of the paper's claims: how a rate is chosen, what is run again, and what counts as a lead."""

import json
import math
import shutil

import pytest

from bench import claims
from bench.pages.claims import lead, verdict
from ckpd_fast.config.loading import changed, load_config
from tests.tiny import write_classes


@pytest.mark.parametrize(("peak", "expected"), [(1e-3, 1e-3), (8e-3, 9e-3), (1e-4, 1.11e-4), (10, 6.56)])
def test_the_search_walks_to_the_best_rate(peak, expected):
    assert claims.best_rate(lambda rate: -abs(math.log(rate / peak)), 1e-3) == expected


@pytest.mark.parametrize("study", claims.STUDIES.values(), ids=claims.STUDIES)
def test_no_two_methods_of_a_study_have_the_same_settings(study):
    config = load_config(study.preset, study.settings)
    assert len({changed(config, arm.settings).model_dump_json() for arm in study.arms.values()}) == len(study.arms)


def test_a_study_chooses_on_val_scores_on_test_and_goes_on_from_its_results(recipes, dataset, tmp_path, monkeypatch):
    data, store, seen, run = tmp_path / "data", tmp_path / "claims.json", [], claims.run
    shutil.copytree(dataset, data)
    write_classes(data / "val", "abcdefgh", 2, first=200)
    arms = {"freeze": claims.Arm({"adapt.method": "freeze"}, 0.02, "session.lr"), "ckpd": claims.Arm({}, 0.002)}
    study = claims.Study("", {"base.steps": 4, "session.steps": 2, "data.max_sessions": 2}, {"val": 2, "test": 3}, arms)
    config = load_config(recipes["etf"], {"data.root": str(data)})
    monkeypatch.setattr(claims, "run", lambda config, *args, **kw: seen.append(config) or run(config, *args, **kw))

    def complete():
        seen.clear()
        claims.Runner(study, config, tmp_path / "work", store).complete(list(arms))
        return json.loads(store.read_bytes()), [c for c in seen if c.data.max_sessions > 1]

    stored, ran = complete()
    rates = stored["rates"]
    for name, rate in rates.items():
        tried = {r["rate"]: r["average"] for r in stored["runs"] if (r["arm"], r["eval"]) == (name, "val")}
        assert len(tried) >= 3 and tried[rate] == max(tried.values())
    tested = [(c.adapt.method, c.seed, c.session.lr) for c in ran if c.data.eval == "test"]
    assert tested == [(name, seed, rates["freeze"]) for seed in claims.SEEDS for name in arms]
    assert ran[-1].session.backbone_lr == rates["ckpd"] and str(tmp_path) not in store.read_text()
    assert complete() == (stored, [])

    # The last seed was stopped half way, on a machine whose base session came out otherwise.
    stored["runs"].pop()
    stored["runs"][-1]["base_before"] += 1
    store.write_text(json.dumps(stored))
    again, ran = complete()
    assert [(c.adapt.method, c.seed) for c in ran] == [("freeze", 2), ("ckpd", 2)]
    assert len(again["runs"]) == len(stored["runs"]) + 1
    with pytest.raises(SystemExit, match=r"adapt\.rank"):
        claims.Runner(study, changed(config, {"adapt.rank": 4}), tmp_path / "work", store)


def test_a_lead_is_paired_by_seed():
    def runs(*averages):
        return [{"seed": seed, "base_before": 90, "average": average} for seed, average in enumerate(averages)]

    mean, half = lead(runs(71, 82, 93), runs(70, 80, 90), "average")
    assert (mean, half) == pytest.approx((2, 2.484), abs=1e-3)
    assert [verdict(*found) for found in ((mean, half), (3, half), (-3, half))] == [
        "Within noise",
        "Holds",
        "Does not hold",
    ]
    with pytest.raises(ValueError, match="share a seed"):
        lead(runs(1, 2, 3), runs(1, 2, 3)[::-1], "average")
