"""Timing, workloads and profiling."""
