"""Detectors: the counts of one group in, a mask of its dropouts out."""
