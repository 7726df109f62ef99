"""A shrunk linear low-rank fit."""

from typing import Self

import numpy as np

from skimpute.base import BaseCandidate
from skimpute.utils import (
    Array,
    CellFeatures,
    check_number,
    compute_pooled_profile,
    matmul_by_row,
    register_state,
    sparse_transpose_matmul,
    take_columns,
    to_dense,
)


@register_state(
    "linear_low_rank", {"coef_": "_ genes", "_floor": "genes", "_depths": "_", "_depth_scale": ""}
)
class LinearLowRank(BaseCandidate):
    """A candidate for `StackingDenoiser`: ridge regression of gene fractions on the embedding.

    It follows gradients that cut across cell types, depth among them.

    Parameters
    ----------
    alpha : float, default=0.0005
        The ridge penalty, per fitted cell.

    Attributes
    ----------
    coef_ : ndarray of shape (n_features, n_genes)

    Examples
    --------
    >>> from skimpute import StackingDenoiser
    >>> StackingDenoiser().set_params(linear__alpha=0.01).candidates["linear"]
    LinearLowRank(alpha=0.01)
    """

    _depth_scale = 0.3

    def __init__(self, alpha: float = 0.0005) -> None:
        self.alpha = alpha

    def _build_features(self, cells: CellFeatures) -> Array:
        low, middle, high = self._depths
        depth = np.clip(np.log1p(cells.totals), low, high) - middle
        return np.column_stack([np.ones(len(depth)), cells.points, self._depth_scale * depth])

    def learn(self, cells: CellFeatures, weight: Array, columns: Array) -> Self:
        """Regress the genes in ``columns``, weighting each cell by its molecules."""
        check_number("alpha", self.alpha, 1e-9, integer=False)
        # Rounded, so that the extremes are not the totals of single cells.
        self._depths = np.quantile(np.log1p(cells.totals), [0, 0.5, 1]).round(1)
        features, mean_total = self._build_features(cells), max(cells.totals.mean(), 1e-9)
        gram = (features.T * cells.totals / mean_total) @ features
        gram += np.diag([1e-9] + [self.alpha * len(features)] * (len(gram) - 1))
        moments = sparse_transpose_matmul(take_columns(cells.counts, columns), features).T
        self.coef_ = to_dense(np.linalg.inv(gram) @ moments / mean_total)
        self._floor = to_dense(0.05 * compute_pooled_profile(cells.counts, weight)[columns])
        return self

    def shares(self, cells: CellFeatures) -> Array:
        """Return the fitted fractions, kept above a twentieth of the pooled ones."""
        fractions = matmul_by_row(self._build_features(cells), self.coef_)
        return np.maximum(fractions, self._floor, out=fractions)
