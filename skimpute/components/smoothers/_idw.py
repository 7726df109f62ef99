"""tsImpute's inverse distance weighting."""

from typing import Self

import numpy as np
from sklearn.utils import gen_batches

from skimpute.base import BaseSmoother
from skimpute.components.smoothers._inputs import check_weighted_input
from skimpute.utils import (
    Array,
    Matrix,
    Seed,
    check_input,
    check_number,
    hash_rows,
    is_fitted,
    make_rng,
    register_state,
    safe_divide,
    sample_indices,
    to_dense,
)


@register_state(
    "idw_smoother",
    {
        "n_features_in_": "=genes",
        "mean_": "genes",
        "donors_": "donors genes",
        "smoothed_": "donors genes",
        "_donor_hashes": "donors",
        "_squared_norms": "donors",
    },
    describe_training_data=lambda smoother: "the log values of donor cells" * is_fitted(smoother),
)
class IDWSmoother(BaseSmoother):
    """Average a group's cells, weighting each by an inverse power of its distance.

    Takes one group's log-normalised values, and returns a dense estimate on that scale. A
    cell and its duplicates get the largest of the other cells' weights.

    Parameters
    ----------
    power : float, default=2.0
    n_passes : int, default=10
        How often the averaging is repeated. The paper shows one pass; its program makes ten,
        which end close to the group's mean.
    n_neighbors : int or None, default=None
        If set, only so many of the nearest donors count, which makes the smoother local.
    max_donors : int, default=200
        The maximum number of cells to average over. Among thousands of genes the weights are nearly
        equal, so a sample does as well as all. Raise it together with ``n_neighbors``.
    random_state : int, RandomState or None, default=None

    Attributes
    ----------
    donors_ : ndarray of shape (n_donors, n_genes)
    smoothed_ : ndarray of shape (n_donors, n_genes)
        The donors after all passes but the last, which `transform` makes.
    mean_ : ndarray of shape (n_genes,)

    Notes
    -----
    The weights are computed once; the authors' program renews them at each pass.

    Examples
    --------
    >>> X = [[0.0], [1.0], [3.0]]
    >>> IDWSmoother(n_passes=1).fit(X).transform([[2.0]]).round(2)
    array([[1.78]], dtype=float32)
    """

    def __init__(
        self,
        power: float = 2.0,
        *,
        n_passes: int = 10,
        n_neighbors: int | None = None,
        max_donors: int = 200,
        random_state: Seed = None,
    ) -> None:
        self.power = power
        self.n_passes = n_passes
        self.n_neighbors = n_neighbors
        self.max_donors = max_donors
        self.random_state = random_state

    def check_parameters(self) -> None:
        check_number("power", self.power, 0, integer=False)
        check_number("n_passes", self.n_passes, 1)
        check_number("n_neighbors", self.n_neighbors, 1, optional=True)
        check_number("max_donors", self.max_donors, 1)

    def fit(self, X: Matrix, y: None = None, entry_weight: Matrix | None = None) -> Self:
        """Choose donors from ``X``. An entry of weight below 1 moves towards its gene's mean."""
        values, weight, self.mean_ = check_weighted_input(self, X, entry_weight)
        donor_indices = sample_indices(
            values.shape[0], self.max_donors, make_rng(self.random_state)
        )
        self.donors_ = to_dense(values[donor_indices]).astype(np.float64)
        self._donor_hashes = hash_rows(self.donors_)
        self._squared_norms = np.einsum("ij,ij->i", self.donors_, self.donors_)
        donor_values = self.donors_
        if weight is not None:
            donor_values = self.mean_ + weight[donor_indices] * (donor_values - self.mean_)
        # Shift the donors to the group mean, which removes their sampling error.
        donor_values = donor_values + (self.mean_ - donor_values.mean(axis=0)) * donor_values.any(
            axis=0
        )
        passes = np.linalg.matrix_power(self._compute_weights(self.donors_), self.n_passes - 1)
        self.smoothed_ = passes @ donor_values
        return self

    def _compute_weights(self, cells: Array) -> Array:
        is_duplicate = hash_rows(cells)[:, None] == self._donor_hashes
        cells = cells.astype(np.float64)
        squared_norms = np.einsum("ij,ij->i", cells, cells)[:, None]
        squares = np.maximum(
            squared_norms - 2 * (cells @ self.donors_.T) + self._squared_norms, 1e-6
        )
        squares[is_duplicate] = np.inf
        min_square = np.nan_to_num(squares.min(axis=1, keepdims=True), posinf=1)
        squares = np.where(is_duplicate, min_square, squares)
        weights = (min_square / squares) ** (self.power / 2)
        if self.n_neighbors is not None and self.n_neighbors < weights.shape[1]:
            others = np.partition(
                np.where(is_duplicate, np.inf, squares), self.n_neighbors - 1, axis=1
            )
            weights *= squares <= others[:, [self.n_neighbors - 1]] * (1 + 1e-9)
        return safe_divide(weights, weights.sum(axis=1, keepdims=True))

    def transform(self, X: Matrix) -> Array:
        """Return the smoothed log values of the cells ``X``."""
        X = check_input(self, X, reset=False)
        out = np.empty(X.shape, np.float32)
        for row_slice in gen_batches(len(out), 512):
            out[row_slice] = self._compute_weights(to_dense(X[row_slice])) @ self.smoothed_
        return np.asarray(np.maximum(out, 0, out=out))
