"""Tables on stdout, and progress on stderr and in TensorBoard."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import rich.table
from rich import box
from rich.console import Console

from ckpd_fast.report.formats import Table

if TYPE_CHECKING:
    from ckpd_fast.events import Callback


def show(table: Table, *, figures: bool = True) -> None:
    grid = rich.table.Table(title=table.title, title_justify="left", box=box.SIMPLE_HEAD)
    for index, name in enumerate(table.header):
        grid.add_column(name, justify="right" if index and figures else "left", overflow="fold")
    for row in table.rows:
        grid.add_row(*row)
    Console(markup=False, emoji=False, highlight=False, width=None if sys.stdout.isatty() else 200).print(grid)


def say(message: str) -> None:
    from ckpd_fast import runtime

    if runtime.rank() == 0:
        print(message, file=sys.stderr, flush=True)


@contextmanager
def watching(tensorboard: Path | None) -> Iterator[Callback | None]:
    """A callback that draws a bar on a terminal, and writes a few lines to a log."""
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

    from ckpd_fast import runtime

    if runtime.rank():
        yield None
        return
    columns = TextColumn("{task.description}"), BarColumn(), MofNCompleteColumn(), TimeRemainingColumn()
    console = Console(stderr=True)
    with ExitStack() as stack:
        log = _TensorBoard(tensorboard, stack) if tensorboard else None
        bar = stack.enter_context(Progress(*columns, console=console, transient=True, disable=not console.is_terminal))
        task, stage = bar.add_task("starting", total=None), None

        def advance(name: str, done: int, total: int, detail: str = "") -> None:
            nonlocal stage
            if name != stage:
                stage = name
                bar.reset(task)
            bar.update(task, description=name + detail, completed=done, total=total)

        def callback(event: dict[str, Any]) -> None:
            session = f"session {event['session']}"
            if "text" in event:
                say(event["text"])
            elif event["kind"] == "progress":
                advance(f"{session}: {event['stage']}", event["done"], event["total"])
            elif event["kind"] == "step":
                advance(f"{session}: train", event["step"], event["steps"], f", loss {event['loss']:.3f}")
                if not console.is_terminal and (event["steps"] - event["step"]) % max(50, event["steps"] // 10) == 0:
                    say(f"{session}: step {event['step']} of {event['steps']}, loss {event['loss']:.3f}")
            else:
                scored = f", accuracy {event['accuracy']:.2f}%" if "accuracy" in event else ""
                learned = f"{len(event['new_classes'])} new classes, {len(event['layers'])} adapters"
                if event.get("margin") is not None:
                    learned += f" (margin {event['margin']:.2f})"
                say(f"{session}: {learned}{scored}, {sum(event['stages'].values()):.0f} s")
            if log:
                log(event)

        yield callback


class _TensorBoard:
    def __init__(self, folder: Path, stack: ExitStack) -> None:
        try:
            from torch.utils.tensorboard import SummaryWriter
        except ImportError:
            raise ValueError("--tensorboard needs the tensorboard extra: pip install tensorboard") from None
        self._writer = stack.enter_context(SummaryWriter(str(folder)))

    def __call__(self, event: dict[str, Any]) -> None:
        if event["kind"] == "step":
            self._writer.add_scalar(f"loss/session {event['session']}", event["loss"], event["step"])
        elif event["kind"] == "session":
            values = {f"accuracy/{key}": event.get(key) for key in ("accuracy", "base_accuracy", "novel_accuracy")}
            for tag, value in (values | {f"seconds/{key}": s for key, s in event["stages"].items()}).items():
                if value is not None:
                    self._writer.add_scalar(tag, value, event["session"])
