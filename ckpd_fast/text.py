"""Reading the text files that users write."""

from pathlib import Path

from ckpd_fast import limits


def read_text(path: Path, limit: int = limits.TEXT_BYTES) -> str:
    """UTF-8, with or without a byte-order mark, and with any line endings. `limit` is in bytes."""
    limits.check(path, path.stat().st_size, limit, "bytes")
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 text; save it as UTF-8") from error


def numbered_lines(path: Path) -> list[tuple[int, str]]:
    """The lines that are not blank, stripped, with their line numbers."""
    return [(number, line.strip()) for number, line in enumerate(read_text(path).split("\n"), 1) if line.strip()]
