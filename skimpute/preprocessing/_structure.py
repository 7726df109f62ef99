"""The test for whether cells differ by more than depth and noise."""

import numpy as np
from scipy.sparse.linalg import LinearOperator, eigsh

from skimpute.preprocessing._normalization import log_normalize
from skimpute.utils import (
    CSR,
    Array,
    build_depth_polynomial,
    compute_gene_moments,
    compute_row_totals,
    map_row_slices,
    regress_out,
    safe_divide,
    scale_to_unit_variance,
    select_top_indices,
    take_columns,
    to_dense,
)

_MIN_CELLS = 10


def compute_structure_ratio(X: CSR) -> tuple[float, float]:
    """Return the leading eigenvalue of the counts over the noise edge, and its threshold.

    The matrix is that of log-normalised genes seen in 5% of the cells, less a cubic in log
    depth, with unit variance in every gene and cell. Independent genes give a ratio near 1.
    The threshold adds 5%, and four times the Tracy-Widom scale, which grows as data shrink.
    """
    n = X.shape[0]
    if n < _MIN_CELLS:
        return 0.0, 1.0
    totals = compute_row_totals(X)
    logs = log_normalize(X, float(np.median(totals)), totals)
    detected, _, variance = compute_gene_moments(logs)
    genes = select_top_indices(variance * (detected >= max(0.05 * n, 3)), 2000)
    if len(genes) < 2:
        return 0.0, 1.0
    dense = to_dense(take_columns(logs, genes))
    depth = build_depth_polynomial(totals)
    regress_out(dense, depth)
    scale_to_unit_variance(dense)
    leverage = np.minimum((depth * np.linalg.pinv(depth, 1e-6).T).sum(axis=1), 0.99)

    def standardize_cells(rows: slice) -> Array:
        cells = dense[rows]
        # A total that dropouts made too low raises all genes alike, which is not structure.
        cells -= cells.mean(axis=1, keepdims=True)
        # Shallow cells are noisier and would raise the noise edge. Each cell is scaled by its
        # residual variance, corrected for ``leverage``, and the regression is repeated with those
        # weights.
        noise = np.einsum("ij,ij->i", cells, cells) / len(genes) / (1 - leverage[rows])
        weights = to_dense(safe_divide(1, np.sqrt(noise)))[:, None]
        cells *= weights
        return weights

    weights = np.vstack(map_row_slices(standardize_cells, n, dense.size))
    regress_out(dense, depth * weights)
    p = np.count_nonzero(scale_to_unit_variance(dense))
    if p < 2:
        return 0.0, 1.0

    def multiply_gram(vector: Array) -> Array:
        parts = map_row_slices(lambda rows: (dense[rows] @ vector) @ dense[rows], n, dense.size)
        return np.asarray(sum(parts))

    gram = LinearOperator((len(genes),) * 2, multiply_gram, dtype=np.float32)
    start = np.random.default_rng(0).normal(size=len(genes)).astype(np.float32)
    leading = eigsh(gram, 1, v0=start, ncv=min(12, len(genes)), tol=0.02)[0][0]
    sqrt_edge = np.sqrt(n - 4) + np.sqrt(p)
    fluctuation = (1 / np.sqrt(n) + 1 / np.sqrt(p)) ** (1 / 3) / sqrt_edge
    return float(leading / sqrt_edge**2 * (n - 4) / n), float(1.05 + 4 * fluctuation)
