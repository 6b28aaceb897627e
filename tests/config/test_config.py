import re
from pathlib import Path

import pytest

from ckpd_fast.config.loading import load_config, parse_value, preset_names
from ckpd_fast.config.schema import Config
from ckpd_fast.config.trees import flatten


@pytest.mark.parametrize("name", preset_names())
def test_presets_load(name):
    assert load_config(name).name == name


def test_a_file_extends_a_preset_and_overrides_win(tmp_path):
    text = '\ufeffextends = "small"\r\n\r\n[adapt]\r\nrank = 9\r\ntop_k = "none"\r\ndropout = 0.5\r\n'
    (tmp_path / "mine.toml").write_bytes(text.encode())
    config = load_config(tmp_path / "mine.toml", {"adapt.dropout": 0.1})
    assert (config.adapt.rank, config.adapt.top_k, config.adapt.dropout) == (9, None, 0.1)
    assert config.base == load_config("small").base


@pytest.mark.parametrize(
    ("text", "value"),
    [("64", 64), ("1e-3", 1e-3), ("None", None), ("lora", "lora"), ("[a.*, b]", ["a.*", "b"]), ("[1,none]", [1, None])],
)
def test_values_as_typed(text, value):
    assert parse_value(text) == value


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"rank = 3", "did you mean base.rank or adapt.rank"),
        (b"adapt.rank = 0", "adapt.rank: it should be greater than 0"),
        (b"adapt.rank =", "not valid TOML"),
        (b'extends = "bad.toml"', "extends itself"),
        (b"", "holds no settings"),
        ("seed = 1".encode("utf-16"), "not UTF-8"),
    ],
)
def test_mistakes_are_named(tmp_path, content, message):
    (tmp_path / "bad.toml").write_bytes(content)
    with pytest.raises(ValueError, match=message):
        load_config(tmp_path / "bad.toml")


def test_the_manual_lists_every_setting():
    manual = (Path(__file__).parents[2] / "docs/settings.md").read_text(encoding="utf-8")
    listed = set(re.findall(r"`([\w.]+)`", manual))
    assert [key for key in flatten(Config().model_dump()) if not {key, key.split(".", 1)[-1]} & listed] == []
