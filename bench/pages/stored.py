"""Reading the stored results, and writing figures as Markdown."""

import json
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from ckpd_fast.report.formats import Table, markdown

ROOT = Path(__file__).parents[2]
RESULTS = ROOT / "bench/results"


def read(name: str) -> Any:
    return json.loads((RESULTS / f"{name}.json").read_bytes())


def read_all(pattern: str) -> dict[str, Any]:
    if not (paths := sorted(RESULTS.glob(f"{pattern}.json"))):
        raise FileNotFoundError(f"no stored result matches {RESULTS / pattern}.json")
    return {str(path): json.loads(path.read_bytes()) for path in paths}


def table(header: Sequence[str], rows: Iterable[Iterable[object]], words: int = 1) -> str:
    """The first `words` columns hold text, and the others figures."""
    text = markdown(Table("", header, [[str(cell) for cell in row] for row in rows]))
    return text.replace("|--:", "|---", words - 1)


def number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:#.3g}".removesuffix(".")


def span(values: Sequence[float]) -> str:
    return " to ".join(dict.fromkeys(number(value) for value in (min(values), max(values))))
