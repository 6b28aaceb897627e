"""The `ckpd` command: argument parsing and printing only.

Each command imports what it needs when it runs, so that `--help` and `info` never wait for torch.
"""

import importlib.util
import io
import os
import sys
import warnings
from importlib.machinery import SourceFileLoader
from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperCommand, TyperGroup

from ckpd_fast.cli import answering, benchmarks, diagnostics, own_data
from ckpd_fast.heap import keep_freed_memory


class _PlainFlags(TyperCommand):
    """Some versions of typer print `<bool>` after a flag, as if it took a value."""

    def get_params(self, ctx: Any) -> list[Any]:
        return _without_type(super().get_params(ctx))


class _PlainGroup(TyperGroup):
    def get_params(self, ctx: Any) -> list[Any]:
        return _without_type(super().get_params(ctx))


def _without_type(parameters: list[Any]) -> list[Any]:
    for parameter in parameters:
        if getattr(parameter, "is_flag", False):
            parameter.metavar = ""
    return parameters


app = typer.Typer(
    cls=_PlainGroup,
    help="Teach a pretrained vision model new classes from a few images, without forgetting the old ones.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
_PANELS: dict[str, list[Any]] = {
    "Teach a model": [
        own_data.train,
        own_data.learn,
        own_data.fit_confidence,
        own_data.forget,
        own_data.rename,
        own_data.undo,
    ],
    "Use a model": [answering.predict, answering.evaluate, answering.audit, own_data.info, own_data.export],
    "Run benchmarks": [benchmarks.run, benchmarks.sweep, benchmarks.report],
    "Check this machine": [diagnostics.doctor, diagnostics.tune, diagnostics.profile, diagnostics.bench],
}
for panel, commands in _PANELS.items():
    for command in commands:
        app.command(cls=_PlainFlags, rich_help_panel=panel)(command)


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
        _import_file(path.resolve())


def _import_file(path: Path) -> None:
    """Once, and under its own name, so that the files beside it can import it and it can import them."""
    name = path.stem.replace(".", "_")  # a dot would name a package
    taken = importlib.util.find_spec(name)
    if taken and Path(taken.origin or "").resolve() != path:
        raise ValueError(f"--plugin: another module is called {name}; rename {path}")
    sys.path.insert(0, str(path.parent))
    importlib.invalidate_caches()
    if name not in sys.modules:
        loader = SourceFileLoader(name, str(path))
        spec = importlib.util.spec_from_file_location(name, path, loader=loader)
        assert spec
        module = sys.modules[name] = importlib.util.module_from_spec(spec)
        loader.exec_module(module)


def main(arguments: list[str] | None = None) -> None:
    keep_freed_memory()
    # transformers lists the classifier weights that a backbone leaves unused. Missing ones are an error of ours.
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")  # their redrawn lines would litter a log
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding=None if stream.isatty() else "utf-8", errors="backslashreplace")
    # A file name and a line of our source would only hide what the warning says.
    usual, warnings.formatwarning = warnings.formatwarning, lambda message, *_, **__: f"warning: {message}\n"
    try:
        app(arguments, prog_name="ckpd")
    except (RuntimeError, MemoryError) as error:
        exhausted = type(error).__name__.endswith("MemoryError") or "can't allocate memory" in str(error)
        if not exhausted or os.environ.get("CKPD_TRACEBACK"):
            raise
        sys.exit(
            "error: the device ran out of memory; lower runtime.micro_batch, runtime.cache_mb or a size with --set"
        )
    except (ValueError, OSError, FloatingPointError) as error:
        if os.environ.get("CKPD_TRACEBACK"):
            raise
        sys.exit(f"error: {error}")
    finally:
        warnings.formatwarning = usual
