"""Tables on stdout, and progress on stderr and in TensorBoard."""

from __future__ import annotations

import sys
import time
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

# Seconds between two lines of a log.
_FIRST_WAIT, _LONGEST_WAIT = 5, 60
_STAGES = {
    "read": "reading the images",
    "judge": "checking whether the classes are told apart",
    "cache": "running the frozen layers",
    "replay": "calibrating",
    "calibrate": "calibrating",
    "decompose": "choosing the adapters",
    "remember": "computing the class means",
    "confidence": "fitting the probabilities",
    "evaluate": "scoring the images",
}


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
def watching(tensorboard: Path | None = None, *, sessions: bool = False) -> Iterator[Callback | None]:
    """A callback that says what is happening and how long is left: as a bar on a terminal, and as lines in a log.

    With `sessions` it numbers them, and sums up each in a line.
    """
    from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn

    from ckpd_fast import runtime

    if runtime.rank():
        yield None
        return
    columns = TextColumn("{task.description}"), BarColumn(), TaskProgressColumn(), TextColumn("{task.fields[left]}")
    console, clock = Console(stderr=True), _Clock()
    with ExitStack() as stack:
        log = _TensorBoard(tensorboard, stack) if tensorboard else None
        # Rows that a command prints on stdout must not be drawn into the bar's stream.
        bar = Progress(
            *columns, console=console, transient=True, redirect_stdout=False, disable=not console.is_terminal
        )
        task = bar.add_task("starting", total=None, left="")
        if console.is_terminal:  # some versions of rich print an empty line when even a disabled bar stops
            stack.enter_context(bar)

        def advance(name: str, done: int, total: int, detail: str) -> None:
            left = clock.left(name, done, total)
            bar.update(task, description=name, completed=done, total=total, left=left)
            if not console.is_terminal and done < total and clock.line_is_due():
                say(f"{name}: {', '.join(filter(None, (detail, left)))}")

        def callback(event: dict[str, Any]) -> None:
            prefix = f"session {event['session']}: " if sessions else ""
            if "text" in event:
                say(prefix + event["text"])
            elif event["kind"] == "progress":
                done, total = event["done"], event["total"]
                advance(prefix + _STAGES.get(event["stage"], event["stage"]), done, total, f"{done / total:.0%}")
            elif event["kind"] == "step":
                detail = f"step {event['step']} of {event['steps']}, loss {event['loss']:.3f}"
                advance(f"{prefix}training", event["step"], event["steps"], detail)
            elif sessions:
                say(prefix + _summary(event))
            if log:
                log(event)

        yield callback


def _summary(record: dict[str, Any]) -> str:
    new = len(record["new_classes"])
    trained = f"{record['steps']} steps with {len(record['layers'])} adapters" if record["layers"] else ""
    trained = trained or (f"{record['steps']} steps" if record["steps"] else "no training")
    scored = f", accuracy {record['accuracy']:.2f}%" if "accuracy" in record else ""
    return f"{new} new class{'es' * (new != 1)}, {trained}{scored}, {duration(sum(record['stages'].values()))}"


def duration(seconds: float) -> str:
    minutes = round(seconds / 60)
    if seconds < 100:
        return f"{max(1, round(seconds))} s"
    return f"{minutes} min" if minutes < 100 else f"{minutes // 60} h {minutes % 60} min"


class _Clock:
    """Estimates what is left of the current stage, and paces the lines of a log."""

    def __init__(self) -> None:
        self._stage, self._done = "", 0
        self._first, self._since = 0, time.monotonic()
        self._lines, self._last_line = 0, self._since

    def left(self, stage: str, done: int, total: int) -> str:
        now = time.monotonic()
        if stage != self._stage or done <= self._done:
            # From the first event, since a resumed stage does not start at zero.
            self._stage, self._first, self._since, self._lines = stage, done, now, 0
        self._done = done
        if done == self._first:
            return ""
        return f"about {duration((now - self._since) / (done - self._first) * (total - done))} left"

    def line_is_due(self) -> bool:
        """The first line of a stage comes as soon as it has an estimate. Later ones come ever more rarely."""
        now = time.monotonic()
        wait = min(_FIRST_WAIT * 2**self._lines, _LONGEST_WAIT) if self._lines else 0
        if due := self._done > self._first and now - self._last_line >= wait:
            self._lines, self._last_line = min(self._lines + 1, 16), now
        return due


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
