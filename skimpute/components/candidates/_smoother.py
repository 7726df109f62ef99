"""Adapter from a smoother to the candidate contract."""

from typing import Self

import numpy as np
from sklearn.base import clone

from skimpute.base import BaseCandidate
from skimpute.preprocessing import invert_log_normalize, log_normalize
from skimpute.utils import (
    Array,
    CellFeatures,
    Estimator,
    call_smoother,
    compute_row_totals,
    register_state,
    safe_divide,
    scale_rows,
    to_dense,
)


@register_state("smoother_candidate", {"target_sum_": "", "smoother_": "", "columns_": "_"})
class SmootherCandidate(BaseCandidate):
    """Gives a smoother dense log-normalised values, and turns its result into gene fractions.

    The fitted smoother is ``smoother_``.
    """

    def __init__(self, smoother: Estimator) -> None:
        self.smoother = smoother

    def _normalize(self, cells: CellFeatures) -> Array:
        return to_dense(log_normalize(cells.counts, self.target_sum_))

    def learn(self, cells: CellFeatures, weight: Array, columns: Array) -> Self:
        # At the usual depth the logarithm is nearly linear for most genes, so a mean of logs
        # does not understate them.
        self.target_sum_ = max(float(np.median(cells.totals)), 1.0)
        self.smoother_ = clone(self.smoother).fit(self._normalize(cells), None)
        self.columns_ = columns
        return self

    def shares(self, cells: CellFeatures) -> Array:
        logs = call_smoother(self.smoother_, self._normalize(cells))
        counts = invert_log_normalize(logs, self.target_sum_, np.ones(len(logs)))
        return to_dense(
            scale_rows(counts[:, self.columns_], safe_divide(1, compute_row_totals(counts)))
        )
