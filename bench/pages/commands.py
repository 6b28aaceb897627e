"""The reference of the commands, from the text that `--help` prints."""

import inspect
import re
import textwrap
from typing import Any

import typer

from ckpd_fast.cli import app


def commands() -> dict[str, Any]:
    return dict(typer.main.get_command(app).commands)


def parts(command: Any) -> tuple[str, str]:
    """A command's description, and the lines of its example."""
    text = "\n\n".join(inspect.cleandoc(part) for part in (command.help, command.epilog) if part).replace("\b\n", "")
    description, *example = re.split(r"^Examples?:\s*?\n", text, maxsplit=1, flags=re.M)
    lines = [line for line in "".join(example).splitlines() if line.strip() and "```" not in line]
    return description.strip(), textwrap.dedent("\n".join(lines))


def _name(parameter: Any) -> str:
    if parameter.param_type_name == "argument":
        return parameter.metavar or parameter.name.upper() + "..." * (parameter.nargs == -1)
    value = parameter.metavar or parameter.name.upper()
    return " / ".join(parameter.opts + parameter.secondary_opts) + ("" if parameter.is_flag else f" {value}")


def _entry(parameter: Any) -> str:
    default = getattr(parameter.default, "value", parameter.default)
    shown = "" if default is None or isinstance(default, bool) else f"Default: `{default}`."
    text = " ".join(filter(None, (parameter.help, shown)))
    return f"- `{_name(parameter)}`{': ' if text else ''}{text}\n"


def reference() -> str:
    sections = []
    for name, command in commands().items():
        description, example = parts(command)
        needed = [
            _name(p) if p.required else f"[{_name(p)}]" for p in command.params if p.required or p.opts[0][0] != "-"
        ]
        sections.append(f"## {name}\n\n`{' '.join(['ckpd', name, *needed])}`\n\n{description}\n")
        sections += [f"```sh\n{example}\n```\n"] * bool(example)
        sections.append("".join(_entry(p) for p in command.params if not p.hidden))
    return "\n".join(sections)
