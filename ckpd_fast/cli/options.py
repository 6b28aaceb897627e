"""Options that several commands share."""

from pathlib import Path
from typing import Annotated, Any

from typer import Option

Set = Annotated[
    list[str] | None, Option("--set", metavar="KEY=VALUE", help="Change a setting, such as adapt.rank=64. Repeatable.")
]
Device = Annotated[str | None, Option(help="auto (the default), cpu, cuda or cuda:N.")]
Seed = Annotated[int | None, Option(help="Seeds the shots, batches and new weights.")]
Resume = Annotated[bool, Option("--resume", help="Continue from the last checkpoint, if there is one.")]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace what the output folder holds.")]
TensorBoard = Annotated[Path | None, Option(metavar="DIR", help="Log steps and sessions there for TensorBoard.")]


def split_pair(option: str, text: str) -> tuple[str, str]:
    key, equals, value = text.partition("=")
    if not (equals and key.strip() and value.strip()):
        raise ValueError(f"{option}: expected KEY=VALUE, got {text!r}")
    return key.strip(), value.strip()


def settings(pairs: list[str] | None, device: str | None, flags: dict[str, Any] | None = None) -> dict[str, Any]:
    """The `--set` pairs, then the flags that were given, under dotted keys."""
    from ckpd_fast.config.loading import parse_value

    typed = {key: parse_value(value) for key, value in (split_pair("--set", pair) for pair in pairs or [])}
    named = {"runtime.device": device} | (flags or {})
    return typed | {key: value for key, value in named.items() if value is not None}
