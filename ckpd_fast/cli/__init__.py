"""The `ckpd` command: argument parsing and printing only.

Each command imports what it needs when it runs, so that `--help` and `info` never wait for torch.
"""

import importlib
import io
import os
import sys
from pathlib import Path
from typing import Annotated

import typer

from ckpd_fast.cli import benchmarks, diagnostics, own_data

app = typer.Typer(
    help="Teach a pretrained vision model new classes from a few images, without forgetting the old ones.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for command in (
    benchmarks.run,
    benchmarks.sweep,
    benchmarks.report,
    own_data.train,
    own_data.learn,
    own_data.forget,
    own_data.rename,
    own_data.info,
    own_data.predict,
    own_data.evaluate,
    own_data.export,
    diagnostics.profile,
    diagnostics.bench,
    diagnostics.doctor,
):
    app.command()(command)


@app.callback()
def _plugins(
    plugin: Annotated[
        list[Path] | None,
        typer.Option(metavar="FILE", help="First run this Python file, which registers methods or heads. Repeatable."),
    ] = None,
) -> None:
    for path in plugin or []:
        if not path.is_file():
            raise FileNotFoundError(f"--plugin: there is no file {path}")
        sys.path.insert(0, str(path.resolve().parent))
        if Path(str(importlib.import_module(path.stem).__file__)).resolve() != path.resolve():
            raise ValueError(f"--plugin: another module is called {path.stem}; rename {path}")


def main(arguments: list[str] | None = None) -> None:
    # transformers lists the classifier weights that a backbone leaves unused. Missing ones are an error of ours.
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding=None if stream.isatty() else "utf-8", errors="backslashreplace")
    try:
        app(arguments, prog_name="ckpd")
    except RuntimeError as error:
        if type(error).__name__ != "OutOfMemoryError":
            raise
        sys.exit("error: the device ran out of memory; lower runtime.micro_batch or runtime.cache_mb with --set")
    except (ValueError, OSError, FloatingPointError) as error:
        if os.environ.get("CKPD_TRACEBACK"):
            raise
        sys.exit(f"error: {error}")
