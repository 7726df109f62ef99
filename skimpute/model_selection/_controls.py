"""Control estimators that use no information about cell types."""

from typing import Self

import numpy as np
from sklearn.base import BaseEstimator, OneToOneFeatureMixin, TransformerMixin

from skimpute.denoiser import GeneParameters, apply_posterior
from skimpute.utils import (
    Array,
    CountsInputMixin,
    Matrix,
    check_input,
    check_number,
    compute_pooled_profile,
    compute_row_totals,
    map_row_slices,
    slice_rows,
    to_csr,
    to_dense,
)


class ConstantFiller(CountsInputMixin, OneToOneFeatureMixin, TransformerMixin, BaseEstimator):
    """A control that fills every zero of the counts with one value, and returns them dense.

    Parameters
    ----------
    value : float, default=1.0

    Examples
    --------
    >>> ConstantFiller().fit_transform([[0, 3]])
    array([[1., 3.]], dtype=float32)
    """

    def __init__(self, value: float = 1.0) -> None:
        self.value = value

    def fit(self, X: Matrix, y: None = None) -> Self:
        """Record the genes of ``X``."""
        check_number("value", self.value, 0, integer=False)
        check_input(self, X, reset=True)
        return self

    def transform(self, X: Matrix) -> Array:
        """Return ``X`` without zeros."""
        counts = to_csr(check_input(self, X, reset=False)).tocoo()
        filled = np.full(counts.shape, self.value, np.float32)
        filled[counts.row, counts.col] = counts.data
        return filled


class PooledBaseline(CountsInputMixin, OneToOneFeatureMixin, TransformerMixin, BaseEstimator):
    """A control that shrinks each cell's counts towards the profile of all cells together.

    The profile is a gamma prior, updated with the cell's own count. This gains a little even on
    pure noise, so an imputer helps only if it does clearly better.

    Parameters
    ----------
    shape : float, default=2.0
        Of the prior; the larger, the less a cell's own count matters.

    Attributes
    ----------
    profile_ : ndarray of shape (n_genes,)

    Examples
    --------
    >>> PooledBaseline().fit_transform([[0, 4], [4, 0]])
    array([[1., 3.],
           [3., 1.]], dtype=float32)
    """

    def __init__(self, shape: float = 2.0) -> None:
        self.shape = shape

    def fit(self, X: Matrix, y: None = None) -> Self:
        """Pool the counts ``X``."""
        check_number("shape", self.shape, 1e-6, 1e12, integer=False)
        self.profile_ = to_dense(compute_pooled_profile(to_csr(check_input(self, X, reset=True))))
        return self

    def transform(self, X: Matrix) -> Array:
        """Return the dense expected counts of the cells ``X``."""
        counts = to_csr(check_input(self, X, reset=False))
        expected = np.outer(to_dense(compute_row_totals(counts)), self.profile_)
        parameters = np.outer([1, self.shape, 0, 0], np.ones(counts.shape[1]))
        genes = GeneParameters(*to_dense(parameters))
        map_row_slices(
            lambda rows: apply_posterior(
                expected[rows], slice_rows(counts, rows), genes, rescale=False
            ),
            len(expected),
            expected.size,
        )
        return expected
