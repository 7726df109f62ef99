"""Principal components that can be applied to sparse rows, one at a time."""

from typing import NamedTuple

import numpy as np
import scipy.sparse as sp

from skimpute.utils.conversion import take_columns, to_dense
from skimpute.utils.extmath import matmul, safe_divide, select_top_indices, transpose_matmul
from skimpute.utils.sparsefuncs import (
    clip_columns,
    compute_gene_means,
    compute_gene_moments,
    sparse_dense_matmul,
    sparse_transpose_matmul,
)
from skimpute.utils.state import register_state
from skimpute.utils.typing import CSR, Array, Matrix

#: Extra directions of the randomised decomposition; scikit-learn's default.
_N_OVERSAMPLES = 10
#: A stored entry of a sparse product costs about as much as four entries of a dense one.
_MAX_SPARSE_DENSITY = 0.25


@register_state(
    "pca_projection",
    {
        "genes": "genes",
        "cap": "genes",
        "loadings": "genes components",
        "trend": "_ components",
        "signal": "components",
    },
)
class PCAProjection:
    """Leading principal components of chosen genes.

    Parameters
    ----------
    values : CSR of shape (n_cells, n_genes)
        Already on the scale to analyse.
    n_components : int
        Capped at what the data allow.
    seed : int
    genes : array, optional
        The genes to use; by default the 2,000 of highest variance.
    standardize : bool
        Give each gene variance 1, after capping its values at 10 deviations above its mean.
    covariates : array of shape (n_cells, n_covariates), optional
        Regressed out of each gene, here and in `transform`. By default a constant.
    n_iter : int
        Power iterations of the randomised decomposition.

    Attributes
    ----------
    signal : array of shape (n_components,)
        The fraction of each component that is not noise: 0 up to the noise edge of a random
        matrix, then rising to 1 (Gavish and Donoho's shrinker). Needs ``standardize``.
    """

    def __init__(
        self,
        values: CSR,
        n_components: int,
        seed: int,
        *,
        genes: Array | None = None,
        standardize: bool = False,
        covariates: Array | None = None,
        n_iter: int = 4,
    ) -> None:
        if genes is None:
            genes = select_top_indices(compute_gene_moments(values).variance, 2000)
        self.genes = genes if len(genes) else np.arange(1)
        values = take_columns(values, self.genes)
        self.cap = None
        if standardize:
            _, mean, variance = compute_gene_moments(values)
            self.cap = (mean + 10 * np.sqrt(variance)).astype(np.float32)
        values, (n, p) = self._clip_values(values), values.shape
        covariates = np.ones((n, 1)) if covariates is None else covariates
        trend, deviation = _regress_columns(values, covariates)
        factors = safe_divide(deviation > 1e-4, deviation) if standardize else np.ones(p)
        stored = values if values.nnz < _MAX_SPARSE_DENSITY * n * p else to_dense(values)
        residuals = _Residuals(
            stored, to_dense(covariates), to_dense(trend), to_dense(factors[:, None])
        )
        eigenvalues, axes = _compute_randomized_svd(
            residuals, min(n_components, n, p), n_iter, seed
        )
        self.loadings = to_dense(axes * factors[:, None])
        self.trend = trend @ self.loadings
        self.signal = _compute_signal_fraction(eigenvalues, n, int(np.count_nonzero(factors)))

    def _clip_values(self, values: CSR) -> CSR:
        return values if self.cap is None else clip_columns(values, self.cap)

    def transform(self, values: Matrix, covariates: Array | None = None) -> Array:
        """Return the cells x components scores, in float64."""
        return self.project(take_columns(values, self.genes), covariates)

    def project(self, values: CSR, covariates: Array | None = None) -> Array:
        """Like `transform`, for ``values`` that have only the columns ``genes``."""
        scores = sparse_dense_matmul(self._clip_values(values), self.loadings)
        if covariates is None:
            return np.asarray(scores - self.trend[0])
        return np.asarray(scores - np.einsum("ij,jk->ik", covariates, self.trend))


def _regress_columns(values: CSR, covariates: Array) -> tuple[Array, Array]:
    """Return the coefficients of each column on the covariates, and its residual deviation."""
    n_cells = values.shape[0]
    weights = np.ascontiguousarray(np.linalg.pinv(covariates, 1e-6))
    trend = n_cells * np.array([compute_gene_means(values, weight) for weight in weights])
    _, mean, variance = compute_gene_moments(values)
    squares = (n_cells - 1) * variance + n_cells * mean**2
    residual_squares = squares - (trend * (covariates.T @ covariates @ trend)).sum(axis=0)
    return trend, np.sqrt(np.maximum(residual_squares, 0) / n_cells)


class _Residuals(NamedTuple):
    """The matrix ``(values - covariates @ trend) * factors.T``, which is never formed."""

    values: Matrix
    covariates: Array
    trend: Array
    factors: Array

    def multiply(self, right: Array) -> Array:
        right = self.factors * right
        product = (sparse_dense_matmul if sp.issparse(self.values) else matmul)(self.values, right)
        return np.asarray(product - np.dot(self.covariates, self.trend @ right))

    def multiply_transposed(self, left: Array) -> Array:
        multiply = sparse_transpose_matmul if sp.issparse(self.values) else transpose_matmul
        product = multiply(self.values, left)
        return np.asarray(self.factors * (product - np.dot(self.trend.T, self.covariates.T @ left)))


def _compute_randomized_svd(
    matrix: _Residuals, k: int, n_iter: int, seed: int
) -> tuple[Array, Array]:
    """Return the ``k`` largest squared singular values and their right vectors, as columns.

    This is randomised subspace iteration. scikit-learn's takes no implicit matrix.
    """
    n_rows, n_columns = matrix.values.shape
    width = min(k + _N_OVERSAMPLES, n_rows, n_columns)
    left = np.random.default_rng(seed).standard_normal((n_rows, width), np.float32)
    for _ in range(n_iter):
        right = _orthonormalize(matrix.multiply_transposed(left))[1]
        left = _orthonormalize(matrix.multiply(right))[1]
    eigenvalues, axes = _orthonormalize(matrix.multiply_transposed(left))
    return eigenvalues[:k], axes[:, :k]


def _orthonormalize(matrix: Array) -> tuple[Array, Array]:
    """Return a thin matrix's squared singular values and left vectors; null ones are zero."""
    matrix = matrix.astype(np.float64)
    eigenvalues, rotation = np.linalg.eigh(matrix.T @ matrix)
    eigenvalues = np.maximum(eigenvalues[::-1], 0)
    scales = safe_divide(eigenvalues > 1e-11 * eigenvalues[0], np.sqrt(eigenvalues))
    return eigenvalues, to_dense(matrix @ (rotation[:, ::-1] * scales))


def _compute_signal_fraction(eigenvalues: Array, n: int, p: int) -> Array:
    noise_edge = (np.sqrt(n) + np.sqrt(p)) ** 2
    noise = max(1 - np.maximum(eigenvalues - noise_edge, 0).sum() / max(n * p, 1), 0.05)
    scaled = eigenvalues / noise
    signal = np.sqrt(np.maximum((scaled - n - p) ** 2 - 4 * n * p, 0))
    return np.where(scaled > noise_edge, safe_divide(signal, scaled), 0)
