"""From a preset or a TOML file, and overrides, to a checked `Config`."""

import difflib
import tomllib
from collections.abc import Iterable, Iterator, Mapping
from itertools import accumulate, islice
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from ckpd_fast import limits
from ckpd_fast.config.idle import warn_of_idle
from ckpd_fast.config.names import PRESETS, preset_names
from ckpd_fast.config.schema import Config, Origin
from ckpd_fast.config.trees import differences, flatten, merge, nest
from ckpd_fast.text import read_text

# A resumed session or run may change these.
_FREE = ("runtime.", "data.root", "data.splits", "data.then")
_PROBLEMS_NAMED = 5


def load_config(source: str | Path, overrides: Mapping[str, Any] | None = None) -> Config:
    """`source` is a preset's name or a TOML file. `overrides` has dotted keys, such as `adapt.rank`.

    It warns of each override, and each setting in a file that is not a preset, that has no effect under the others.
    """
    preset, own = _read(_locate(str(source), Path()), ())
    origin = Origin(preset.get("name"), frozenset({"name"}))
    return _given(preset, merge(own, _nested(overrides or {})), str(source), origin)


def override(config: Config, overrides: Mapping[str, Any]) -> Config:
    """With settings that the user gave. It warns as `load_config` does."""
    return _given(config.model_dump(), _nested(overrides), config.name, config.origin)


def changed(config: Config, settings: Mapping[str, Any]) -> Config:
    """As `override`, without the warnings."""
    tree = _nested(settings)
    return checked(merge(config.model_dump(), tree), config.name, config.origin.giving(flatten(tree)))


def with_recipe(config: Config, recipe: str | Path) -> Config:
    """With the `session.*` and `adapt.*` of a preset or a TOML file in place of its own."""
    other = load_config(recipe)
    origin = config.origin.giving(key for key in other.origin.given if key.startswith(("session.", "adapt.")))
    return checked(config.model_dump() | other.model_dump(include={"session", "adapt"}), config.name, origin)


def resumed(config: Config, begun: Mapping[str, Any], given: Iterable[str] = ()) -> tuple[Config, list[str]]:
    """The settings that stopped work has `begun` with, and those of them that `config` contradicts.

    Only what the user gave, now or (`given`) then, can contradict. The rest is a preset's, which a release may change.
    """
    now, then = flatten(config.model_dump()), checked(begun, config.name).model_dump()
    chosen = {key: now[key] for key in {*config.origin.given, *given, "runtime.device"} if key in now}
    result = checked(merge(then, nest(chosen)), config.name, config.origin)
    return result, [key for key in differences(then, result.model_dump()) if not key.startswith(_FREE)]


def _given(below: Mapping[str, Any], given: Mapping[str, Any], source: str, origin: Origin) -> Config:
    config = checked(merge(below, given), source, origin.giving(flatten(given)))
    # Switching off what is already idle does as the user asks.
    warn_of_idle(config, [key for key, value in flatten(given).items() if value])
    return config


def _nested(settings: Mapping[str, Any]) -> dict[str, Any]:
    if any(key.count(".") > limits.NESTING for key in settings):
        raise limits.too_deep("a setting")
    limits.check_nesting("a setting", dict(settings))
    return nest(settings)


def parse_value(text: str) -> Any:
    """A value typed on a command line: TOML if it reads as such, and plain text otherwise."""
    text = text.strip()
    if text.lower() in ("none", "null"):
        return None
    if max(accumulate((character in "[{") - (character in "]}") for character in text), default=0) > limits.NESTING:
        raise limits.too_deep("a setting")
    try:
        return tomllib.loads(f"value = {text}")["value"]
    except tomllib.TOMLDecodeError:
        # A shell strips the quotes from ["a","b"].
        return [parse_value(item) for item in text[1:-1].split(",")] if text[:1] + text[-1:] == "[]" else text


def checked(tree: Mapping[str, Any], source: str, origin: Origin | None = None) -> Config:
    try:
        return Config.model_validate(tree).coming_from(origin or Origin())
    except ValidationError as error:
        problems = "; ".join(islice(_problems(error), _PROBLEMS_NAMED))
        more = f"; and {rest:,} more" if (rest := error.error_count() - _PROBLEMS_NAMED) > 0 else ""
        raise ValueError(f"settings of {source}: {problems}{more}") from None


def _problems(error: ValidationError) -> Iterator[str]:
    known = list(flatten(Config().model_dump()))
    for problem in error.errors():
        key = ".".join(map(str, problem["loc"]))
        # For a setting of several types, pydantic appends the type that it tried.
        key = next((name for name in known if key.startswith(f"{name}.")), key)
        if problem["type"] == "extra_forbidden":
            close = [name for name in known if name.endswith(f".{key}")] or difflib.get_close_matches(key, known, 1)
            yield f"there is no setting {key}" + (f" (did you mean {' or '.join(close)}?)" if close else "")
        elif problem["type"] == "less_than_equal" and (limit := problem["ctx"]["le"]) > 1:
            yield f"{key}: {problem['input']} is over the limit of {limit:,.0f}"
        elif problem["type"] == "value_error":
            yield f"{key}: {problem['ctx']['error']}".removeprefix(": ")
        else:
            yield f"{key}: {problem['msg'].replace('Input', 'it', 1)}, not {problem['input']!r}"


def _locate(source: str, beside: Path) -> Path:
    if source in preset_names():
        return PRESETS / f"{source}.toml"
    if not (path := beside / Path(source).expanduser()).is_file():
        raise ValueError(f"{source} is neither a file nor a preset; the presets are {', '.join(preset_names())}")
    return path


def _read(path: Path, children: tuple[Path, ...]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The settings that come from presets, and those from the user's own files, which go over them."""
    if path.resolve() in children:
        raise ValueError(f"{path} extends itself")
    text = read_text(path, limits.SETTINGS_BYTES)
    # The parser's time grows with the square of a dotted key's length.
    if len(children) > limits.NESTING or any(line.count(".") > limits.NESTING**2 for line in text.splitlines()):
        raise limits.too_deep(path)
    try:
        limits.check_nesting(path, tree := tomllib.loads(text))
    except RecursionError:
        raise limits.too_deep(path) from None
    except tomllib.TOMLDecodeError as error:
        raise ValueError(f"{path} is not valid TOML: {error}") from None
    if not tree:
        raise ValueError(f"{path} holds no settings")
    parent = tree.pop("extends", None)
    preset, own = ({}, {}) if parent is None else _read(_locate(str(parent), path.parent), (*children, path.resolve()))
    tree = {"name": path.stem} | tree
    return (merge(preset, tree), own) if PRESETS in path.parents else (preset, merge(own, tree))
