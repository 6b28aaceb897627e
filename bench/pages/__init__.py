"""Rewrites the tables and plots of the manual from the stored results: `python -m bench.pages [PAGE ...]`.

A page holds `<!-- NAME -->` or `<!-- NAME: ARGUMENT, ARGUMENT -->`, the generated text, and `<!-- end -->`. NAME is a
key of `BLOCKS`, or the dotted name of a function that returns Markdown, such as `bench.photos.table`.
"""

import pkgutil
import re
from functools import partial
from pathlib import Path

from bench.pages import accuracy, commands, forgetting, speed
from bench.pages.stored import ROOT
from ckpd_fast.report import plots, tables

BLOCKS = {
    "speed": speed.comparisons,
    "headline": speed.headline,
    "cases": speed.cases,
    "job": speed.whole_job,
    "cuda scan": speed.cuda_scan,
    "triton": speed.triton,
    "language model": accuracy.language_model,
    "commands": commands.reference,
    # These take patterns of files under bench/results/experiments/, without the suffix.
    "beside the paper": accuracy.beside_the_paper,
    "summary": partial(accuracy.report_table, tables.summary),
    "cost": partial(accuracy.report_table, tables.cost),
}
PLOTS = {
    "language-model.png": accuracy.language_model_plot,
    "speed.png": speed.headline_plot,
    "forgetting.png": forgetting.plot,
}
_BLOCK = re.compile(r"(<!-- (?!end )([\w. ]+?)(?:: ([^\n]+?))? -->\n).*?(<!-- end -->)", re.S)


def refreshed(text: str) -> str:
    def filled(match: re.Match[str]) -> str:
        opening, name, arguments, closing = match.groups()
        block = pkgutil.resolve_name(name) if "." in name else BLOCKS[name]
        return opening + block(*(arguments.split(", ") if arguments else ())) + closing

    return _BLOCK.sub(filled, text)


def pages() -> list[Path]:
    return [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def rewrite(page: Path) -> None:
    """Its tables, and the plots that it shows."""
    text = refreshed(page.read_text(encoding="utf-8"))
    page.write_text(text, encoding="utf-8")
    for name, plot in PLOTS.items():
        if f"{name})" in text:
            plots.save(plot(), ROOT / "docs" / name)
