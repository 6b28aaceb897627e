"""The self-contained HTML page, and the same tables and plots as files."""

import base64
import io
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from jinja2 import Environment, FileSystemLoader
from matplotlib.figure import Figure

from ckpd_fast.config.trees import flatten
from ckpd_fast.files import write_text
from ckpd_fast.report import formats, plots, tables
from ckpd_fast.report.groups import Group

FILES = (
    *("report.html", "tables.md", "tables.tex", "plots/accuracy.pdf", "plots/shapes.pdf"),
    *(f"plots/{name}-[0-9]*.pdf" for name in ("classes", "layers")),
    *(f"{name}.csv" for name in ("summary", "accuracy", "base", "novel", "harmonic", "retained", "time", "cost")),
    *(f"{name}.csv" for name in ("speed", "files", "remarks", "cases", "profiles")),
)
"""Patterns for all that a report of either kind may write or delete in its folder."""


def render(template: str, **values: object) -> str:
    environment = Environment(loader=FileSystemLoader(Path(__file__).parent), autoescape=True, trim_blocks=True)
    return environment.get_template(template).render(values)


def write_page(groups: Sequence[Group], path: Path) -> None:
    details = [
        {
            "label": group.label,
            "run": group.first,
            "class_curves": inline(plots.class_curves(group.first)),
            "layer_map": inline(plots.layer_map(group.first)),
            "over_time": tables.over_time(group),
            "per_class": tables.per_class(group),
            "settings": flatten(group.first["config"]),
        }
        for group in groups
    ]
    curves = inline(plots.accuracy_curves(groups))
    write_text(path, render("page.html", tables=tables.all_tables(groups), curves=curves, groups=details))


def write_tables(named: Mapping[str, formats.Table], folder: Path) -> None:
    """`tables.md`, `tables.tex`, and a CSV file for each table."""
    write_text(
        folder / "tables.md", "\n".join(f"## {t.title}\n\n{formats.markdown(t)}\n{t.note}\n" for t in named.values())
    )
    write_text(folder / "tables.tex", "\n".join(map(formats.latex, named.values())))
    for name, table in named.items():
        # Without the byte-order mark, Excel garbles ± and accents.
        write_text(folder / f"{name}.csv", "\ufeff" + formats.csv_text([table.header, *table.rows]))


def write_plots(groups: Sequence[Group], folder: Path) -> None:
    """The page's plots as PDF files in `plots/`. Those of one run are numbered by its row in the summary table."""
    figures: dict[str, Figure | None] = {"accuracy": plots.accuracy_curves(groups)}
    for row, group in enumerate(groups, 1):
        figures |= {f"classes-{row}": plots.class_curves(group.first), f"layers-{row}": plots.layer_map(group.first)}
    for name, figure in figures.items():
        if figure is not None:
            plots.save(figure, folder / "plots" / f"{name}.pdf")
    # An earlier report's plot would pass for one of this report's runs.
    for path in (folder / "plots").glob("*.pdf"):
        if re.fullmatch(r"(classes|layers)-\d+", path.stem) and figures.get(path.stem) is None:
            path.unlink()


def inline(figure: Figure | None) -> str | None:
    if figure is None:
        return None
    image = io.BytesIO()
    figure.savefig(image, format="png", dpi=130)
    return "data:image/png;base64," + base64.b64encode(image.getvalue()).decode()
