"""Every limit on size, nesting and count. Each lies far above ordinary use, and is refused by name before any work.

`docs/settings.md` lists them for users.
"""

CLASSES = 20_000
IMAGES = 10_000_000
FOLDER_DEPTH = 64
PIXELS = 150_000_000
IMAGE_BYTES = 1 << 30
HEADER_READS = 1_000_000
"""Pillow looks for an image's start byte by byte, which would take minutes in a large damaged file."""

SETTINGS_BYTES = 1 << 16
TEXT_BYTES = 1 << 28
"""Of a JSON file, a table or a list of images."""
NESTING = 32
"""Of the tables and lists in settings or JSON, and of files that extend one another."""

IMAGE_SIZE = 2048
BATCH = 65_536
STEPS = 1_000_000
EPOCHS = 100_000
VIEWS = 1000
REPEATS = 1000
"""How often a class's mean stands in the pool that batches draw from."""
WIDTH = 32_768
"""Of a head's layers."""
STATES = 4096
COUNT = 10**12
"""Of any other setting: torch's integers have 64 bits, and megabytes are turned into bytes."""
RUNS = 10_000
"""In one sweep."""


def check(what: object, amount: int, limit: int, unit: str) -> None:
    """`what` names the thing that has this `amount`, such as a file."""
    if amount > limit:
        raise ValueError(f"{what}: {amount:,} {unit} is over the limit of {limit:,}")


def too_deep(what: object) -> ValueError:
    return ValueError(f"{what} is nested deeper than the limit of {NESTING} levels")


def check_nesting(what: object, tree: object) -> None:
    """Level by level, since recursion is what the limit protects."""
    level = [tree]
    for _ in range(NESTING + 1):
        branches = (
            node.values() if isinstance(node, dict) else node for node in level if isinstance(node, dict | list)
        )
        if not (level := [node for branch in branches for node in branch]):
            return
    raise too_deep(what)
