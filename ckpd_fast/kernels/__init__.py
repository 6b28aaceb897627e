"""The Triton kernels. An install puts their files here; in a checkout they are in `kernels/` at the top."""

from pathlib import Path

if (_checkout := Path(__file__).parents[2] / "kernels" / "tiles.py").is_file():
    __path__.append(str(_checkout.parent))
