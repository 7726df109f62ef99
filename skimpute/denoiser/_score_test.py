"""The test of each gene for dependence on cell state."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.special import chdtrc

from skimpute.denoiser._folds import FoldEmbedding
from skimpute.utils import (
    CSR,
    Array,
    compute_gene_means,
    compute_gene_moments,
    compute_row_totals,
    draw_seed,
    encode_one_hot,
    find_pools,
    map_in_threads,
    replace_data,
    safe_divide,
    sparse_transpose_matmul,
    take_columns,
)

_N_CLUSTERS = 16
#: Leading coordinates that are also tested alone, which has more power for broad gradients.
_NESTED_SIZES = (2, 5, 10, 20)
_MIN_DETECTED_CELLS = 3
#: Below these sizes an embedding is all noise.
_MIN_CELLS, _MIN_GENES = 10, 4


class Evidence(NamedTuple):
    """The p-values of one part's genes, and the embeddings on which they were tested."""

    pvalues: Array
    folds: FoldEmbedding
    fold_points: Array


def find_evidence(X: CSR, clipped: CSR, rng: np.random.Generator) -> Evidence:
    """Test the counts ``X``, which without their spikes are ``clipped``."""
    points = (folds := FoldEmbedding(X, rng)).transform(X)
    pvalues = compute_state_pvalues(
        clipped, compute_row_totals(X), folds.gene_folds, points, draw_seed(rng)
    )
    return Evidence(pvalues, folds, points)


def compute_state_pvalues(
    clipped: CSR, totals: Array, gene_folds: Array, fold_points: Array, seed: int
) -> Array:
    """Return each gene's p-value for the hypothesis that its fraction is equal in all cells.

    ``clipped`` holds the counts without spikes, and ``fold_points`` is from `FoldEmbedding`.
    """
    pvalues = np.ones(clipped.shape[1])
    is_tested = compute_gene_moments(clipped).detected >= _MIN_DETECTED_CELLS
    if len(totals) < _MIN_CELLS or is_tested.sum() < _MIN_GENES:
        return pvalues

    def test_fold(fold: int) -> None:
        points, genes = (
            fold_points[:, fold].astype(float),
            np.flatnonzero(is_tested & (gene_folds == fold)),
        )
        # The last component is taken as noise. Distant cells are compared by angle.
        variances = totals @ points**2
        points *= np.sqrt(
            np.maximum(
                1 - safe_divide(variances[variances > 0].min(initial=np.inf), variances), 1e-4
            )
        )
        squares = (points**2).sum(axis=1, keepdims=True)
        points = safe_divide(points, np.sqrt(squares + np.median(squares)))
        n_clusters = min(_N_CLUSTERS, len(totals) // _MIN_CELLS)
        labels = find_pools(points, n_clusters, seed)
        design = np.hstack([points, encode_one_hot(labels, labels.max() + 1)])
        pvalues[genes] = compute_score_pvalues(
            take_columns(clipped, genes), totals, design, [*_NESTED_SIZES, design.shape[1]]
        )

    list(map_in_threads(test_fold, range(fold_points.shape[1])))
    return pvalues


def compute_score_pvalues(X: CSR, totals: Array, design: Array, sizes: Sequence[int]) -> Array:
    """Test each gene's fraction against the first ``sizes`` columns of ``design``.

    The sum of squares of the projected Pearson residuals is compared with its expectation, the
    leverage-weighted sum of squared residuals, which holds under any overdispersion. The result
    combines the ``sizes``.
    """
    sqrt_totals = np.sqrt(totals)
    basis, column_indices = _orthonormalize_columns(
        np.column_stack([sqrt_totals, design * sqrt_totals[:, None]])
    )
    masks = np.array([(column_indices > 0) & (column_indices <= size) for size in sizes], float).T
    leverage, inverse_totals = basis**2 @ masks, safe_divide(1, totals)[:, None]
    fractions = safe_divide(compute_gene_means(X), totals.mean())[:, None]
    sums = sparse_transpose_matmul(X, np.hstack([basis * np.sqrt(inverse_totals), leverage]))
    scores, weighted_counts = np.hsplit(sums, [basis.shape[1]])
    expectation = (
        sparse_transpose_matmul(replace_data(X, X.data**2), leverage * inverse_totals)
        - 2 * fractions * weighted_counts
        + fractions**2 * (totals @ leverage)
    )
    degrees = np.maximum(masks.sum(axis=0), 1)
    # The lower bound on the expectation keeps rounding errors of constant genes from passing.
    expectation = np.maximum(expectation, 1e-3 * fractions * degrees)
    pvalues = chdtrc(degrees, safe_divide(degrees * (scores**2 @ masks), expectation))
    # Cauchy's combination holds under any dependence, and loses nothing where the tests agree.
    statistics = np.mean(1 / np.tan(np.pi * np.clip(pvalues, 1e-300, 0.99)), axis=1)
    return np.asarray(np.arctan2(1, statistics) / np.pi)


def _orthonormalize_columns(matrix: Array) -> tuple[Array, Array]:
    """Return a Gram-Schmidt basis, without dependent columns, and each vector's column index."""
    basis, indices = np.zeros(matrix.shape[::-1]), []
    for index, column in enumerate(matrix.T):
        residual = column - (basis @ column) @ basis
        if (norm := np.linalg.norm(residual)) > 1e-6 * np.linalg.norm(column):
            basis[index] = residual / norm
            indices.append(index)
    return basis[indices].T, np.array(indices)
