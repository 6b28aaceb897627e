"""The benchmarks that an installed package can run with no network: `ckpd bench --suite`.

Each stage is a module whose `cases(bench)` yields calls. `race.py` has what they measure with, and `run.py` runs them.
"""
