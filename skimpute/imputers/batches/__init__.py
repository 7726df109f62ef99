"""Batch factors: labels, sums, tests and the fitted factors."""
