"""Configs, the session trainer, the learner and whole benchmark runs. Internal but for `ckpd_fast.Learner`."""
