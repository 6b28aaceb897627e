"""From a preset or a TOML file, and overrides, to a checked `Config`."""

import difflib
import tomllib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from ckpd_fast.config.idle import warn_of_idle
from ckpd_fast.config.names import PRESETS, preset_names
from ckpd_fast.config.schema import Config
from ckpd_fast.config.trees import flatten
from ckpd_fast.text import read_text


def load_config(source: str | Path, overrides: Mapping[str, Any] | None = None) -> Config:
    """`source` is a preset's name or a TOML file. `overrides` has dotted keys, such as `adapt.rank`.

    It warns of each override, and each setting in a file that is not a preset, that has no effect under the others.
    """
    preset, own = _read(_locate(str(source), Path()), ())
    return _given(preset, _merge(own, _nest(overrides or {})), str(source))


def override(config: Config, overrides: Mapping[str, Any]) -> Config:
    """With settings that the user gave. It warns as `load_config` does."""
    return _given(config.model_dump(), _nest(overrides), config.name)


def changed(config: Config, settings: Mapping[str, Any]) -> Config:
    """As `override`, for settings that the program chose."""
    return checked(_merge(config.model_dump(), _nest(settings)), config.name)


def with_recipe(config: Config, recipe: str | Path) -> Config:
    """With the `session.*` and `adapt.*` of a preset or a TOML file in place of its own."""
    return checked(config.model_dump() | load_config(recipe).model_dump(include={"session", "adapt"}), config.name)


def _given(below: Mapping[str, Any], given: Mapping[str, Any], origin: str) -> Config:
    config = checked(_merge(below, given), origin)
    # Switching off what is already idle does as the user asks.
    warn_of_idle(config, [key for key, value in flatten(given).items() if value])
    return config


def parse_value(text: str) -> Any:
    """A value typed on a command line: TOML if it reads as such, and plain text otherwise."""
    text = text.strip()
    if text.lower() in ("none", "null"):
        return None
    try:
        return tomllib.loads(f"value = {text}")["value"]
    except tomllib.TOMLDecodeError:
        # A shell strips the quotes from ["a","b"].
        return [parse_value(item) for item in text[1:-1].split(",")] if text[:1] + text[-1:] == "[]" else text


def checked(tree: Mapping[str, Any], origin: str) -> Config:
    try:
        return Config.model_validate(tree)
    except ValidationError as error:
        raise ValueError(f"settings of {origin}: {'; '.join(_problems(error))}") from None


def _problems(error: ValidationError) -> Iterator[str]:
    known = list(flatten(Config().model_dump()))
    for problem in error.errors():
        key = ".".join(map(str, problem["loc"]))
        if problem["type"] == "extra_forbidden":
            close = [name for name in known if name.endswith(f".{key}")] or difflib.get_close_matches(key, known, 1)
            yield f"there is no setting {key}" + (f" (did you mean {' or '.join(close)}?)" if close else "")
        elif problem["type"] == "value_error":
            yield f"{key}: {problem['ctx']['error']}".removeprefix(": ")
        else:
            # For a setting of several types, pydantic appends the type that it tried.
            key = next((name for name in known if key.startswith(f"{name}.")), key)
            yield f"{key}: {problem['msg'].replace('Input', 'it', 1)}, not {problem['input']!r}"


def _locate(source: str, beside: Path) -> Path:
    if source in preset_names() or (source.startswith("0.1/") and (PRESETS / f"{source}.toml").is_file()):
        return PRESETS / f"{source}.toml"
    if not (path := beside / Path(source).expanduser()).is_file():
        raise ValueError(f"{source} is neither a file nor a preset; the presets are {', '.join(preset_names())}")
    return path


def _read(path: Path, children: tuple[Path, ...]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The settings that come from presets, and those from the user's own files, which go over them."""
    if path.resolve() in children:
        raise ValueError(f"{path} extends itself")
    try:
        tree = tomllib.loads(read_text(path))
    except tomllib.TOMLDecodeError as error:
        raise ValueError(f"{path} is not valid TOML: {error}") from None
    if not tree:
        raise ValueError(f"{path} holds no settings")
    parent = tree.pop("extends", None)
    preset, own = ({}, {}) if parent is None else _read(_locate(str(parent), path.parent), (*children, path.resolve()))
    tree = {"name": path.stem} | tree
    return (_merge(preset, tree), own) if PRESETS in path.parents else (preset, _merge(own, tree))


def _nest(flat: Mapping[str, Any]) -> dict[str, Any]:
    tree: dict[str, Any] = {}
    for key, value in flat.items():
        for part in reversed(key.split(".")):
            value = {part: value}
        tree = _merge(tree, value)
    return tree


def _merge(below: Mapping[str, Any], above: Mapping[str, Any]) -> dict[str, Any]:
    merged = dict(below)
    for key, value in above.items():
        if isinstance(value, Mapping):
            merged[key] = _merge(below[key] if isinstance(below.get(key), Mapping) else {}, value)
        else:
            # TOML has no null.
            merged[key] = None if value == "none" else value
    return merged
