"""Benchmark results on disk: one JSON file for each machine and suite."""

import subprocess
from pathlib import Path
from typing import Any

import torch

from ckpd_fast.files import write_json
from ckpd_fast.measure.suite.run import header
from ckpd_fast.ops.machine import slug

RESULTS = Path(__file__).parent / "results"


class Store:
    """Rewrites a suite's file after every case, so that a run which is stopped keeps what it had."""

    def __init__(self, folder: Path, device: torch.device, quick: bool) -> None:
        self._folder = folder
        self._suites: dict[str, dict[str, Any]] = {}
        self._header = header(device, quick) | {"commit": commit()}

    def add(self, suite: str, kind: str, record: dict[str, Any]) -> None:
        """`kind` is "cases" or "figures"."""
        content = self._suites.setdefault(suite, {**self._header, "suite": suite, "cases": [], "figures": []})
        content[kind].append(record)
        name = f"{slug(content['machine'])}-{suite}{'-quick' if content['quick'] else ''}.json"
        write_json(self._folder / name, content)


def commit() -> str | None:
    """The checkout's commit, marked when the code differs from it; None outside git."""

    def git(*arguments: str) -> str:
        return subprocess.check_output(["git", *arguments], cwd=RESULTS.parents[1], text=True, stderr=subprocess.PIPE)

    try:
        changed = git("status", "--porcelain", "-uno", "--", ".", ":!bench/results", ":!docs", ":!README.md")
        return git("rev-parse", "--short", "HEAD").strip() + ("-modified" if changed else "")
    except (OSError, subprocess.CalledProcessError):
        return None
