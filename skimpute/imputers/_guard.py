"""The imputers' guard: a zero is filled only if enough of the cell's neighbours have the gene."""

from typing import NamedTuple

import numpy as np

from skimpute.utils import (
    CSR,
    Array,
    NeighborIndex,
    PCAProjection,
    hash_rows,
    mask_zeros,
    register_state,
    safe_divide,
)

_N_COMPONENTS = 30
_N_NEIGHBORS = 10


@register_state("neighbor_guard", {"detected": "_ _"})
class NeighborGuard(NamedTuple):
    """The training cells' detection patterns, and their directions in principal components."""

    projection: PCAProjection
    cells: NeighborIndex
    #: Packed bits, cells x genes.
    detected: Array
    n_neighbors: int
    min_fraction: float

    def find_supported(self, X: CSR) -> Array:
        """Return a mask of the genes that ``min_fraction`` of each cell's neighbours have."""
        neighbors, _ = self.cells.search(
            _compute_directions(self.projection, X), X, self.n_neighbors
        )
        support = np.zeros(X.shape, np.uint8)
        for column in neighbors.T:
            support += np.unpackbits(
                self.detected[column] * (column >= 0)[:, None], axis=1, count=X.shape[1]
            )
        required = np.ceil(self.min_fraction * (neighbors >= 0).sum(axis=1) - 1e-9)
        return np.asarray(support >= required.astype(np.uint8)[:, None])


def _compute_directions(projection: PCAProjection, X: CSR) -> Array:
    points = projection.transform(X.sign())
    return safe_divide(points, np.linalg.norm(points, axis=1, keepdims=True))


def fit_neighbor_guard(X: CSR, min_fraction: float, seed: int) -> NeighborGuard:
    """Return the guard for the raw counts ``X`` of the imputed genes."""
    projection = PCAProjection(X.sign(), _N_COMPONENTS, seed)
    cells = NeighborIndex(_compute_directions(projection, X), hash_rows(X))
    detected = np.packbits(~mask_zeros(X, np.ones(X.shape[1], bool)), axis=1)
    return NeighborGuard(projection, cells, detected, _N_NEIGHBORS, float(min_fraction))
