"""Smoothers: the log-normalised values of one group in, their reconstruction out."""
