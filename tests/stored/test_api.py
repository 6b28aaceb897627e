"""What programs may rely on: all that the manual's reference, commands and settings pages show.

A line leaves `api.txt` only where users gain by it, and the changelog then gives the upgrade step.
"""

import dataclasses
import inspect
from pathlib import Path

import typer

import ckpd_fast as ckpd
from ckpd_fast.cli import app
from ckpd_fast.config.names import preset_names
from ckpd_fast.config.schema import Config
from ckpd_fast.config.trees import flatten
from ckpd_fast.inference.scoring import Evaluation, Prediction


def arguments(name, function):
    """A line for the function, and one for each argument: its place, and its default."""
    yield name
    for index, p in enumerate(inspect.signature(function).parameters.values()):
        default = "" if p.default is p.empty else f"={p.default!r}"
        yield f"{name}({'*' if p.kind is p.KEYWORD_ONLY else index}: {p.name}{default})"


def public():
    for module in (ckpd, ckpd.ops):
        for name, member in ((f"{module.__name__}.{name}", getattr(module, name)) for name in module.__all__):
            if callable(member):
                yield from arguments(name, member)
            for key, value in inspect.getmembers(member) if inspect.isclass(member) else ():
                if not key.startswith("_"):
                    yield from arguments(f"{name}.{key}", value) if callable(value) else [f"{name}.{key}"]
    yield from (f"Evaluation.{field.name}" for field in dataclasses.fields(Evaluation))
    yield f"Prediction{Prediction._fields}"
    for name, command in typer.main.get_command(app).commands.items():
        yield from (f"ckpd {name} {option}" for parameter in command.params for option in parameter.opts)
    yield from (f"preset {name}" for name in preset_names())
    yield from (f"setting {key}={value!r}" for key, value in flatten(Config().model_dump()).items())


def test_the_public_names_and_signatures_are_the_pinned_ones():
    pinned, found = set(Path(__file__).with_name("api.txt").read_text().splitlines()), set(public())
    assert pinned - found == set(), "programs written against a release would break"
    assert found - pinned == set(), "these are newly public: add them to api.txt, or make them private"
