"""The suite's stage of this name, with more rounds."""

from ckpd_fast.measure.suite import scan


def test_scan(run_cases):
    run_cases(scan)
