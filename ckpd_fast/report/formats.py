"""A table as Markdown, CSV or LaTeX, in each of which users' text stays text."""

import csv
import io
import re
import statistics
from collections.abc import Iterable, Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Table:
    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    """The first cell names the row. The others are figures."""
    note: str = ""
    words: Sequence[int] = ()
    """The other columns that hold text, and are aligned as the first is."""


def figure(values: Iterable[float | None], digits: int = 2) -> str:
    """The mean, with the standard deviation if there are several values; empty if there is none."""
    known = [value for value in values if value is not None]
    spread = f" ± {statistics.stdev(known):.{digits}f}" if len(known) > 1 else ""
    return f"{statistics.fmean(known):.{digits}f}{spread}" if known else ""


def plain(table: Table) -> str:
    """In aligned columns, for a terminal."""
    lines = [table.header, *table.rows]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    sides = ["<" if column in (0, *table.words) else ">" for column in range(len(widths))]
    rows = ("  ".join(f"{c:{side}{w}}" for c, side, w in zip(line, sides, widths, strict=True)) for line in lines)
    return "\n".join(filter(None, [table.title, *map(str.rstrip, rows), table.note]))


def markdown(table: Table) -> str:
    def line(cells: Iterable[str]) -> str:
        escaped = (re.sub(r"[\\`*<>|\[\]$&~]|(?<!\w)_", r"\\\g<0>", " ".join(cell.split())) for cell in cells)
        return f"| {' | '.join(escaped)} |\n"

    return line(table.header) + f"|---|{'--:|' * (len(table.header) - 1)}\n" + "".join(map(line, table.rows))


_FORMULA = re.compile(r'(?:^|(?<=[;\t\r\n]))(?=[\s"]*[=+@＝＋＠－-])|^(?=[\t\r])')


def csv_text(rows: Iterable[Iterable[str]]) -> str:
    """A spreadsheet would run a cell that starts like a formula, so such text gets a leading apostrophe.

    One that splits at semicolons or tabs ignores our quotes, and starts a cell after each of those and each line break.
    """

    def guarded(cell: str) -> str:
        return cell if re.fullmatch(r"-\d+(\.\d+)?( ± [\d.]+)?", cell) else _FORMULA.sub("'", cell)

    def line(row: Iterable[str]) -> str:
        # The writer quotes only the line breaks of its own terminator, so that has to hold both.
        csv.writer(text := io.StringIO(), lineterminator="\r\n").writerow(map(guarded, row))
        return text.getvalue().removesuffix("\r\n") + "\n"

    return "".join(map(line, rows))


_LATEX = str.maketrans(
    {character: f"\\{character}" for character in "&%$#_{}"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "±": r"$\pm$"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "[": "{[}", "]": "{]}"}
)


def latex(table: Table) -> str:
    """Needs the booktabs package."""
    header, *rows = (" & ".join(cell.translate(_LATEX) for cell in row) + r" \\" for row in (table.header, *table.rows))
    opening = rf"\begin{{tabular}}{{l{'r' * (len(table.header) - 1)}}}"
    return "\n".join(
        [f"% {table.title}", opening, r"\toprule", header, r"\midrule", *rows, r"\bottomrule", "\\end{tabular}\n"]
    )
