"""Metacells: clusters of a few similar cells."""

import numpy as np

from skimpute.utils import (
    Array,
    CellFeatures,
    NeighborIndex,
    compute_centroids,
    find_pools,
    to_dense,
)

_CELLS_PER_METACELL = 15
#: Decay of a metacell's weight with squared distance in the embedding, whose radius is 1.
KERNEL_PRECISION = 8.0


def find_metacells(cells: CellFeatures) -> tuple[Array, NeighborIndex]:
    """Return each cell's metacell, of at least 10 cells, and the index of their centroids."""
    labels = find_pools(cells.points, len(cells.points) // _CELLS_PER_METACELL, seed=0)
    return labels, NeighborIndex(to_dense(compute_centroids(cells.points, labels)))


def weigh_metacells(
    index: NeighborIndex, cells: CellFeatures, n_neighbors: int, precision: float
) -> tuple[Array, Array]:
    """Return each cell's nearest metacells, and their Gaussian weights; 1 for the nearest."""
    neighbors, distances = index.search(cells.points, cells.counts, n_neighbors)
    squares = np.where(neighbors >= 0, distances, 0) ** 2
    return np.maximum(neighbors, 0), np.exp(-precision * (squares - squares[:, :1])) * (
        neighbors >= 0
    )
