"""Counts pooled over a cell's nearest metacells."""

from typing import Self

import numpy as np

from skimpute.base import BaseCandidate
from skimpute.components.candidates._metacells import (
    KERNEL_PRECISION,
    find_metacells,
    weigh_metacells,
)
from skimpute.utils import (
    Array,
    CellFeatures,
    check_number,
    combine_rows,
    compute_group_sums,
    register_state,
    safe_divide,
    take_columns,
    to_dense,
)


@register_state(
    "neighbor_pool",
    {
        "counts_": "metacells _",
        "totals_": "metacells",
        "_index": "",
        "_precision": "",
        "_half_weight_rank": "",
    },
    describe_training_data=lambda pool: "the summed counts of metacells" * hasattr(pool, "counts_"),
)
class NeighborPool(BaseCandidate):
    """A candidate for `StackingDenoiser`: the counts of a cell's nearest metacells, pooled.

    A metacell is a cluster of at least 10 similar fitted cells. Nearer ones weigh more. A
    model with this candidate is saved only with ``include_training_data``.

    Parameters
    ----------
    n_neighbors : int, default=6
        The number of metacells.

    Attributes
    ----------
    counts_ : ndarray of shape (n_metacells, n_genes)
        The summed counts of each metacell.

    Examples
    --------
    >>> from skimpute import StackingDenoiser
    >>> StackingDenoiser(candidates={"near": NeighborPool(5)}).get_params()["near__n_neighbors"]
    5
    """

    _precision = KERNEL_PRECISION
    #: The metacell of this rank weighs half as much as the nearest, at an equal distance.
    _half_weight_rank = 10

    def __init__(self, n_neighbors: int = 6) -> None:
        self.n_neighbors = n_neighbors

    def count_cell_neighbors(self) -> int:
        """Return 0, since ``n_neighbors`` counts metacells."""
        return 0

    def learn(self, cells: CellFeatures, weight: Array, columns: Array) -> Self:
        """Sum the counts of the genes in ``columns`` by metacell."""
        check_number("n_neighbors", self.n_neighbors, 1)
        labels, self._index = find_metacells(cells)
        self.totals_ = np.bincount(labels, cells.totals)
        counts = take_columns(cells.counts, columns)
        self.counts_ = to_dense(compute_group_sums(counts, labels, len(self.totals_)))
        return self

    def shares(self, cells: CellFeatures) -> Array:
        """Return each gene's fraction of the metacells' molecules."""
        neighbors, weights = weigh_metacells(self._index, cells, self.n_neighbors, self._precision)
        weights = weights / (1 + np.arange(weights.shape[1]) / self._half_weight_rank)
        pooled = (weights * self.totals_[neighbors]).sum(axis=1, keepdims=True)
        return combine_rows(self.counts_, neighbors, safe_divide(weights, pooled))
