"""Simulated counts whose truth is known."""

from skimpute.datasets._simulate import SimulatedCounts, make_counts

__all__ = ["SimulatedCounts", "make_counts"]
