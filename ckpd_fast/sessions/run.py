from ckpd_fast.experiments.run import read_results

__all__ = ["read_results"]
