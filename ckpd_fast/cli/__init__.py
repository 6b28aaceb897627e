"""The `ckpd` command: argument parsing and printing only."""

import os
import sys

import torch
import typer

from ckpd_fast.cli import diagnostics, experiments, own_data

app = typer.Typer(
    help="Teach a pretrained vision model new classes from a few images, without forgetting the old ones.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for command in (
    experiments.run,
    experiments.sweep,
    experiments.report,
    own_data.train,
    own_data.learn,
    own_data.predict,
    own_data.evaluate,
    own_data.export,
    diagnostics.profile,
    diagnostics.doctor,
):
    app.command()(command)


def main(arguments: list[str] | None = None) -> None:
    # transformers lists the classifier weights that a backbone leaves unused. Missing ones are an error of ours.
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    try:
        app(arguments, prog_name="ckpd")
    except torch.OutOfMemoryError:
        sys.exit("error: the device ran out of memory; lower runtime.micro_batch or runtime.cache_mb with --set")
    except (ValueError, OSError, FloatingPointError) as error:
        if os.environ.get("CKPD_TRACEBACK"):
            raise
        sys.exit(f"error: {error}")
