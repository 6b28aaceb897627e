from ckpd_fast.inference.scoring import Evaluation, Prediction

__all__ = ["Evaluation", "Prediction"]
