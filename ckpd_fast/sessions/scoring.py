from ckpd_fast.training.scoring import Evaluation, Prediction

__all__ = ["Evaluation", "Prediction"]
