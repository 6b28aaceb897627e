"""The suite's stage of this name, with more rounds."""

from ckpd_fast.measure.suite import adapter


def test_adapter(run_cases):
    run_cases(adapter)
