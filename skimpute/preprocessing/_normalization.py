"""Library-size normalisation with ``log1p``, and its inverse."""

from collections.abc import Iterator
from typing import Any, Self, cast

import numpy as np
import scipy.sparse as sp
from sklearn.base import BaseEstimator, OneToOneFeatureMixin, TransformerMixin
from sklearn.utils import Tags

from skimpute.utils import (
    Array,
    CountsInputMixin,
    Matrix,
    PCAProjection,
    check_input,
    check_number,
    compute_gene_moments,
    compute_row_totals,
    map_row_slices,
    register_state,
    safe_divide,
    scale_rows,
    select_top_indices,
    take_columns,
    to_csr,
)

#: Values whose temporary arrays stay in the processor's cache.
_STEP_ENTRIES = 2**17


def _iter_steps(values: Array) -> Iterator[slice]:
    size = max(_STEP_ENTRIES * len(values) // max(values.size, 1), 1)
    return (slice(start, start + size) for start in range(0, len(values), size))


def _apply_log1p(values: Array) -> None:
    """Apply ``log1p`` in place, through ``log`` and a correction for the rounding of ``1 + x``.

    NumPy vectorises ``log`` and ``exp`` on most processors, but ``log1p`` and ``expm1`` only with
    AVX-512; without it they take six times as long.
    """
    for rows in _iter_steps(values):
        step = values[rows]
        rounded = step + 1
        step -= rounded - 1
        step /= rounded
        step += np.log(rounded)


def log_normalize(X: Matrix, target_sum: float, totals: Array | None = None) -> Matrix:
    """Return ``log1p(X / total * target_sum)`` of a CSR or dense float matrix."""
    out = scale_rows(
        X, safe_divide(target_sum, compute_row_totals(X) if totals is None else totals)
    )
    values: Any = out.data if sp.issparse(out) else out
    map_row_slices(lambda rows: _apply_log1p(values[rows]), len(values), values.size)

    return out


def invert_log_normalize(logs: Array, target_sum: float, totals: Array) -> Array:
    """Undo `log_normalize` on a dense estimate, keeping it between 0 and the cell's total."""
    out, scales = (
        np.empty(logs.shape, np.float32),
        (totals / target_sum).astype(np.float32)[:, None],
    )
    for rows in _iter_steps(out):
        step = logs[rows].clip(np.float32(0), np.float32(np.log1p(target_sum)), out=out[rows])
        # The error of not using expm1 is about 1e-7 of a normalised count.
        np.exp(step, out=step)
        step -= 1
        step *= scales[rows]
    return out


def compute_log_pca(counts: Matrix, n_components: int = 30) -> Array:
    """Return principal components of the log-normalised counts, for CSR or dense input."""
    logs = log_normalize(counts, 1e4)
    variance = compute_gene_moments(logs).variance if sp.issparse(logs) else logs.var(axis=0)
    logs = take_columns(logs, select_top_indices(variance + 1e-30, 2000))
    return PCAProjection(logs, n_components, 0, genes=np.arange(logs.shape[1]), n_iter=7).transform(
        logs
    )


@register_state("log_normalizer", {"n_features_in_": ""})
class LogNormalizer(CountsInputMixin, OneToOneFeatureMixin, TransformerMixin, BaseEstimator):
    """Scale each cell to one total and take ``log1p``. Sparse counts stay sparse.

    Parameters
    ----------
    target_sum : float, default=10000

    Attributes
    ----------
    n_features_in_ : int

    Examples
    --------
    >>> LogNormalizer(target_sum=4).fit_transform([[1.0, 3.0], [0.0, 0.0]]).round(2)
    array([[0.69, 1.39],
           [0.  , 0.  ]])
    """

    def __init__(self, target_sum: float = 1e4) -> None:
        self.target_sum = target_sum

    def fit(self, X: Matrix, y: None = None) -> Self:
        """Record the genes of the counts ``X``; ``y`` is ignored."""
        check_number("target_sum", self.target_sum, 1e-6, integer=False)
        check_input(self, X, reset=True)
        return self

    def transform(self, X: Matrix) -> Matrix:
        """Return the log-normalised values of the counts ``X``."""
        X = check_input(self, X, reset=False)
        dtype = np.float64 if X.dtype == np.float64 else np.float32
        if not sp.issparse(X):
            return log_normalize(X.astype(dtype, copy=False), self.target_sum)
        out = log_normalize(to_csr(X, dtype), self.target_sum)
        # The pattern is copied so that editing the result cannot corrupt the input.
        return cast(Any, type(X))(
            (out.data, out.indices.copy(), out.indptr.copy()), shape=out.shape
        )

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags
