"""A setting that the user gave, and that does nothing under the others, is warned about."""

import re
import warnings

import pytest

from ckpd_fast.config.loading import load_config, override, with_recipe
from ckpd_fast.config.names import preset_names
from ckpd_fast.experiments.sweep import sweep


@pytest.mark.parametrize(
    ("preset", "key", "value", "others", "reason"),
    [
        ("small-paper", "session.margin", "auto", {}, "etf head"),
        ("base", "base.minutes", 3, {}, "is auto"),
        ("small", "etf.states", 4, {}, "head is etf"),
        ("small", "session.lr", 0.1, {}, "session.backbone_lr"),
        ("baseline", "adapt.rank", 128, {}, "no adapters"),
        ("baseline", "base.losses.mine", 1, {}, "nothing trains"),
    ],
)
def test_it_is_named_with_the_reason(preset, key, value, others, reason):
    with pytest.warns(UserWarning, match=f"^{key} has no effect: .*{reason}") as caught:
        config = load_config(preset, others | {key: value})
    assert len(caught) == 1
    with pytest.warns(UserWarning, match=f"^{key} has no effect"):
        override(config, {key: value})


def test_a_users_file_counts_as_given_and_a_preset_does_not(tmp_path):
    (path := tmp_path / "mine.toml").write_text('extends = "small"\nadapt = { method = "freeze", rank = 8, top_k = 2 }')
    with pytest.warns(UserWarning, match="^adapt.rank, adapt.top_k have no effect") as caught:
        assert load_config(path).adapt.rank == 8
    assert len(caught) == 1
    with warnings.catch_warnings(action="error"):
        for name in preset_names():
            load_config(name)
        load_config("small", {"adapt.method": "freeze", "adapt.fixed_a": False})
        assert with_recipe(load_config("small-paper"), "small").session == load_config("small").session


@pytest.mark.parametrize(
    ("grid", "settings", "said"),
    [
        (
            {"adapt.rank": [2, 4]},
            {"session.margin": "auto", "data.shot": 1},
            ["--vary adapt.rank had no effect.*No later session changed"],
        ),
        ({"adapt.rank": [2, 4]}, {"adapt.method": "full"}, ["--vary adapt.rank will have no effect.*no adapters"]),
        ({"adapt.rank": [2, 4], "adapt.method": ["freeze", "ckpd"]}, {}, []),
    ],
)
def test_a_sweep_says_when_its_setting_made_no_difference(recipes, dataset, tmp_path, grid, settings, said):
    short = {"data.root": str(dataset), "data.max_sessions": 2, "base.steps": 1, "session.steps": 1}
    config = load_config(recipes["prototype"], short | settings)
    with warnings.catch_warnings(record=True, action="always") as caught:
        list(sweep(config, grid, tmp_path, resume=False, overwrite=False, callback=None))
    messages = [str(warning.message) for warning in caught if "--vary" in str(warning.message)]
    assert len(messages) == len(said) and all(map(re.match, said, messages))
