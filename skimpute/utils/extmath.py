"""Dense linear algebra and elementwise routines."""

from collections.abc import Callable, Iterator

import numpy as np
import scipy.sparse as sp

from skimpute.utils.conversion import to_dense
from skimpute.utils.parallel import map_row_slices
from skimpute.utils.typing import CSR, Array

_BLOCK_ROWS = 32


def safe_divide(numerator: Array | float, denominator: Array | float) -> Array:
    """Divide, giving 0 where the divisor is not positive."""
    out = np.zeros(np.broadcast_shapes(np.shape(numerator), np.shape(denominator)))
    return np.divide(numerator, denominator, out=out, where=np.greater(denominator, 0))


def encode_one_hot(labels: Array, n_groups: int) -> Array:
    """Return the cells x groups indicator matrix of consecutive labels."""
    return (labels[:, None] == np.arange(n_groups)).astype(np.float64)


def encode_sparse_one_hot(
    labels: Array, n_groups: int | None = None, weight: Array | None = None
) -> CSR:
    """Return `encode_one_hot` as CSR, with each cell's ``weight`` in place of 1."""
    values = np.ones(len(labels), np.float32) if weight is None else weight
    shape = len(labels), n_groups or labels.max() + 1
    return sp.csr_matrix((values, labels, np.arange(len(labels) + 1)), shape)


def select_top_indices(scores: Array, limit: int) -> Array:
    """Return the sorted indices of at most ``limit`` highest scores, all above zero."""
    order = np.argsort(-scores, kind="stable")[:limit]
    return np.sort(order[scores[order] > 0])


def _sum_over_rows(function: Callable[[slice], Array], dense: Array) -> Array:
    """Return the sum of ``function(rows)`` over row slices of ``dense``, computed in threads."""
    return np.asarray(sum(map_row_slices(function, len(dense), dense.size)))


def matmul(dense: Array, right: Array) -> Array:
    """Return ``dense @ right``, computed in threads."""
    return np.concatenate(map_row_slices(lambda rows: dense[rows] @ right, len(dense), dense.size))


def matmul_by_row(features: Array, table: Array) -> Array:
    """Return ``features @ table`` in float32, where no row's rounding depends on the other rows.

    BLAS picks its kernel by the shape, so it is given blocks of one size.
    """
    padded = np.pad(to_dense(features), ((0, -len(features) % _BLOCK_ROWS), (0, 0)))
    blocks = padded.reshape(-1, _BLOCK_ROWS, len(table)) @ to_dense(table)
    return np.asarray(blocks.reshape(-1, table.shape[1])[: len(features)])


def iter_group_chunks(labels: Array, size: int) -> Iterator[Array]:
    """Yield row indices in nearly equal chunks of one group and at most ``size`` rows."""
    for group in np.unique(labels):
        rows = np.flatnonzero(labels == group)
        yield from np.array_split(rows, -(-len(rows) // size))


def transpose_matmul(dense: Array, right: Array) -> Array:
    """Return ``dense.T @ right``, computed in threads."""
    return _sum_over_rows(lambda rows: dense[rows].T @ right[rows], dense)


def regress_out(dense: Array, covariates: Array) -> Array:
    """Replace ``dense`` by its residuals on the covariates, and return the coefficients."""
    inverse, covariates = to_dense(np.linalg.pinv(covariates, 1e-6)), to_dense(covariates)
    coefficients = _sum_over_rows(lambda rows: inverse[:, rows] @ dense[rows], dense)

    def subtract_fit(rows: slice) -> None:
        # Small steps keep the product in the processor's cache.
        for start in range(rows.start, rows.stop, 64):
            step = slice(start, min(start + 64, rows.stop))
            dense[step] -= np.dot(covariates[step], coefficients)

    map_row_slices(subtract_fit, len(dense), dense.size)
    return coefficients


def scale_to_unit_variance(dense: Array) -> Array:
    """Scale centred columns to variance 1 in place, and return the factors (0 if constant)."""
    squares = _sum_over_rows(lambda rows: np.einsum("ij,ij->j", dense[rows], dense[rows]), dense)
    deviation = np.sqrt(squares / len(dense))
    factors = safe_divide(deviation > 1e-4, deviation).astype(np.float32)
    map_row_slices(
        lambda rows: np.multiply(dense[rows], factors, out=dense[rows]), len(dense), dense.size
    )
    return factors


def build_depth_polynomial(totals: Array, reference: Array | None = None) -> Array:
    """Return the powers 0 to 3 of log depth, kept within the range of the reference depths."""
    log_reference = np.log1p(totals if reference is None else reference)
    depth = np.clip(np.log1p(totals), log_reference.min(), log_reference.max())
    return np.vander(
        (depth - log_reference.mean()) / max(log_reference.std(), 0.01), 4, increasing=True
    )


def combine_rows(table: Array, indices: Array, weights: Array) -> Array:
    """Return ``sum(weights[:, k, None] * table[indices[:, k]] for k)``, in float32."""
    indptr = np.arange(len(indices) + 1) * indices.shape[1]
    selection = sp.csr_matrix(
        (to_dense(weights).ravel(), indices.ravel(), indptr), (len(indices), len(table))
    )
    selection.check_format()
    return np.asarray(selection @ to_dense(table))
