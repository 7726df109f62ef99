"""Figures. Each function draws on ``ax``, or on a new figure, and returns its axes."""

from skimpute.plot._cells import (
    embed_cells,
    embedding,
    genes_on_embedding,
    markers,
    select_top_markers,
    zeros_against_mean,
)
from skimpute.plot._results import ablation, loss_curves, search_results

__all__ = [
    "ablation",
    "embedding",
    "genes_on_embedding",
    "loss_curves",
    "markers",
    "search_results",
    "select_top_markers",
    "zeros_against_mean",
]
