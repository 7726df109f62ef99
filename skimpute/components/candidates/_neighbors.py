"""Counts pooled over a cell's neighbours."""

from typing import Self

import numpy as np

from skimpute.base import BaseCandidate, CellFeatures
from skimpute.utils import Array, check_number, compile_kernel, safe_divide, take_columns

#: The neighbour of this rank weighs half as much as the nearest.
_HALF_WEIGHT_RANK = 10


@compile_kernel()
def _pool_neighbors(
    data: Array, indices: Array, indptr: Array, neighbors: Array, weights: Array, out: Array
) -> None:
    for i in range(len(out)):
        row = out[i]
        for k in range(neighbors.shape[1]):
            cell, weight = neighbors[i, k], weights[i, k]
            if cell >= 0:
                values = data[indptr[cell] : indptr[cell + 1]]
                genes = indices[indptr[cell] : indptr[cell + 1]]
                for entry in range(len(values)):
                    row[genes[entry]] += weight * values[entry]


class NeighborPool(BaseCandidate):
    """A candidate for `StackingDenoiser`: the counts of a cell's nearest fitted cells, pooled.

    Nearer neighbours weigh more, and a cell is never its own neighbour.

    Parameters
    ----------
    n_neighbors : int, default=24

    Attributes
    ----------
    counts_ : CSR matrix
        The fitted cells.

    Examples
    --------
    >>> from skimpute import StackingDenoiser
    >>> StackingDenoiser(candidates={"near": NeighborPool(5)}).get_params()["near__n_neighbors"]
    5
    """

    def __init__(self, n_neighbors: int = 24) -> None:
        self.n_neighbors = n_neighbors

    def learn(self, cells: CellFeatures, weight: Array, columns: Array) -> Self:
        """Keep the fitted cells' counts of the genes in ``columns``."""
        check_number("n_neighbors", self.n_neighbors, 1)
        self.counts_, self.totals_ = take_columns(cells.counts, columns), cells.totals
        return self

    def shares(self, cells: CellFeatures) -> Array:
        """Return each gene's fraction of the neighbours' molecules."""
        neighbors = np.ascontiguousarray(cells.neighbors[:, : self.n_neighbors])
        ranks = np.arange(neighbors.shape[1])
        weights = (neighbors >= 0) / (1 + ranks / _HALF_WEIGHT_RANK)
        pooled = (weights * self.totals_[neighbors]).sum(axis=1, keepdims=True)
        weights = safe_divide(weights, pooled).astype(np.float32)
        out = np.zeros((len(neighbors), self.counts_.shape[1]), np.float32)
        # Unsigned indices spare numba a check for negative ones in the inner loop.
        indices = self.counts_.indices.astype(np.int32, copy=False).view(np.uint32)
        _pool_neighbors(self.counts_.data, indices, self.counts_.indptr, neighbors, weights, out)
        return out
