"""Metacells, and the sharing of such results among the candidates of one fit."""

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar, cast

import numpy as np

from skimpute.utils import (
    Array,
    CellFeatures,
    NeighborIndex,
    compute_centroids,
    find_pools,
    to_dense,
)

T = TypeVar("T")

_CELLS_PER_METACELL = 15
#: Decay of a metacell's weight with squared distance in the embedding, whose radius is 1.
KERNEL_PRECISION = 8.0
_SHARED: ContextVar[dict[Hashable, Any]] = ContextVar("shared_results")


@contextmanager
def share_results() -> Iterator[None]:
    """Let the candidates that learn in this context reuse each other's `compute_once`."""
    token = _SHARED.set({})
    try:
        yield
    finally:
        _SHARED.reset(token)


def compute_once(cells: CellFeatures, key: Hashable, compute: Callable[[], T]) -> T:
    """Return ``compute()``, or its earlier result for the same ``cells`` and ``key``."""
    results = _SHARED.get({})
    if (id(cells), key) not in results:
        # The entry holds the cells, so that their id is not reused.
        results[id(cells), key] = cells, compute()
    return cast(T, results[id(cells), key][1])


def find_metacells(cells: CellFeatures) -> tuple[Array, NeighborIndex]:
    """Return each cell's metacell, of at least 10 cells, and the index of their centroids."""

    def cluster_cells() -> tuple[Array, NeighborIndex]:
        labels = find_pools(cells.points, len(cells.points) // _CELLS_PER_METACELL, seed=0)
        return labels, NeighborIndex(to_dense(compute_centroids(cells.points, labels)))

    return compute_once(cells, "metacells", cluster_cells)


def weigh_metacells(
    index: NeighborIndex, cells: CellFeatures, n_neighbors: int, precision: float
) -> tuple[Array, Array]:
    """Return each cell's nearest metacells, and their Gaussian weights; 1 for the nearest."""
    neighbors, distances = index.search(cells.points, cells.counts, n_neighbors)
    squares = np.where(neighbors >= 0, distances, 0) ** 2
    return np.maximum(neighbors, 0), np.exp(-precision * (squares - squares[:, :1])) * (
        neighbors >= 0
    )
