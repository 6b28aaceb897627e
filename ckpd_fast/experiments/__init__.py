"""Whole benchmark runs, sweeps and profiles."""
