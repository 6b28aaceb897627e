"""Scores, answers and their confidence. Nothing here trains."""
