"""Where the presets are. `ckpd --help` lists them without loading the schema."""

from pathlib import Path

PRESETS = Path(__file__).parent / "presets"
EARLIER_PRESETS = "If version 0.1 began it, name its preset as it was then, such as 0.1/small"
"""What a refusal to resume adds."""


def preset_names() -> list[str]:
    return sorted(path.stem for path in PRESETS.glob("*.toml"))
