"""Partitioners: counts in, groups of cells out."""
