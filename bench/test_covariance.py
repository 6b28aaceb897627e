"""The suite's stage of this name, with more rounds."""

from ckpd_fast.measure.suite import covariance


def test_covariance(run_cases):
    run_cases(covariance)
