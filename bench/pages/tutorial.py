"""Runs the tutorial as a reader would, and puts its output and pictures into it: `python -m bench.pages.tutorial`."""

import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from bench.pages.stored import ROOT

PAGE = ROOT / "docs/tutorial.md"
# A block to paste, and the block of its output if the page shows one.
STEP = re.compile(
    r"(?P<pasted>```(?P<language>sh|python)\n(?P<code>[^`]*)```\n)(?:\n```text\n(?P<shown>.*?)```\n)?", re.S
)
# These lines tell of the machine's load and of other libraries, so the page leaves them out.
PROGRESS = re.compile(r"^(?:.* left|Loading weights.*|W\d{4} .*)\n", re.M)


def run(step: re.Match[str], folder: Path) -> str:
    """What the step prints on both streams."""
    program = ["bash", "-eo", "pipefail"] if step["language"] == "sh" else [sys.executable]
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    environment = os.environ | {"PATH": path, "COLUMNS": "100", "PYTHONUNBUFFERED": "1"}
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "encoding": "utf-8"}
    done = subprocess.run([*program, "-c", step["code"]], cwd=folder, env=environment, **streams)
    if done.returncode:
        raise RuntimeError(f"this step of the tutorial failed:\n{step['code']}\n{done.stdout}")
    return "\n".join(line.rstrip() for line in done.stdout.splitlines()).strip("\n") + "\n"


def pictures(text: str) -> list[str]:
    """The files that the steps draw and the page shows."""
    return re.findall(r"\]\(tutorial/(.+?)\)", text)


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:

        def with_output(step: re.Match[str]) -> str:
            output = PROGRESS.sub("", run(step, Path(scratch)))
            return step["pasted"] + ("" if step["shown"] is None else f"\n```text\n{output}```\n")

        text = STEP.sub(with_output, PAGE.read_text(encoding="utf-8"))
        PAGE.write_text(text, encoding="utf-8")
        (folder := ROOT / "docs/tutorial").mkdir(exist_ok=True)
        for name in pictures(text):
            shutil.copyfile(Path(scratch, name), folder / name)


if __name__ == "__main__":
    main()
