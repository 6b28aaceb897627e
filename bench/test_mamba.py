"""The suite's stage of this name, with more rounds."""

from ckpd_fast.measure.suite import mamba


def test_mamba(run_cases):
    run_cases(mamba)
