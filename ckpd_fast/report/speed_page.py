"""One self-contained page for any number of benchmark and profile files."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from ckpd_fast.files import write_text
from ckpd_fast.report import page, profile, speed, speed_plots
from ckpd_fast.report.formats import Table

_ROWS_OF_A_STAGE = 8


def tables(every: Sequence[speed.Timings], profiles: Mapping[str, speed.Record]) -> dict[str, Table]:
    """By the name of their CSV file."""
    found = {
        "speed": speed.headlines(every),
        "files": speed.machines(every),
        "remarks": speed.remarks(every),
        "cases": speed.cases(every),
        "profiles": speed.profiles(profiles),
    }
    return {name: table for name, table in found.items() if table.rows}


def write(every: Sequence[speed.Timings], profiles: Mapping[str, speed.Record], path: Path) -> None:
    details = [
        {
            "label": label,
            "verdict": profile.verdict(record),
            "stages": profile.by_stage(record),
            "advice": profile.advice(record),
            "kinds": profile.by_kind(record, _ROWS_OF_A_STAGE),
            "layers": profile.by_layer(record),
            "roofline": page.inline(speed_plots.roofline(record)),
            "timeline": page.inline(speed_plots.timeline(record)),
        }
        for label, record in profiles.items()
    ]
    shown = tables(every, profiles if len(profiles) > 1 else {})
    shapes = page.inline(speed_plots.over_shapes(every))
    write_text(path, page.render("speed.html", tables=shown, shapes=shapes, profiles=details))
