"""The test of each gene for dependence on cell state."""

from collections.abc import Sequence

import numpy as np
from scipy.special import chdtrc

from skimpute.denoiser._embedding import CompressedEmbedding
from skimpute.utils import (
    CSR,
    Array,
    compute_gene_means,
    compute_gene_moments,
    compute_row_totals,
    draw_seed,
    encode_one_hot,
    find_centroids,
    map_in_threads,
    predict_centroids,
    replace_data,
    safe_divide,
    sparse_transpose_matmul,
    take_columns,
)

#: Genes are tested on an embedding of the other fold. An embedding that has seen a gene follows
#: its noise, and most null genes would pass.
N_FOLDS = 2
_N_COMPONENTS = 24
_N_CLUSTERS = 16
#: Leading coordinates that are also tested alone, which has more power for broad gradients.
_NESTED_SIZES = (3, 10)
_MIN_DETECTED_CELLS = 3
#: Below these sizes an embedding is all noise.
_MIN_CELLS, _MIN_GENES = 10, 4


def compute_state_pvalues(X: CSR, clipped: CSR, generators: Sequence[np.random.Generator]) -> Array:
    """Return each gene's p-value for the hypothesis that its fraction is equal in all cells.

    The counts ``X`` are embedded, and ``clipped``, the same without spikes, are tested.
    Each fold has one of the ``generators``.
    """
    pvalues, totals = np.ones(X.shape[1]), compute_row_totals(X)
    detected, mean, variance = compute_gene_moments(X)
    # Alternating by overdispersion gives each fold half of any small set of markers.
    genes = np.argsort(-safe_divide(variance, mean), kind="stable")
    genes = genes[detected[genes] >= _MIN_DETECTED_CELLS]
    if X.shape[0] < _MIN_CELLS or len(genes) < _MIN_GENES:
        return pvalues
    folds = [np.sort(genes[fold::N_FOLDS]) for fold in range(N_FOLDS)]

    def test_fold(fold: int) -> Array:
        generator = generators[fold]
        points = CompressedEmbedding(
            take_columns(X, folds[fold - 1]), _N_COMPONENTS, generator, n_genes=1500, n_iter=3
        ).training_points
        n_clusters = min(_N_CLUSTERS, X.shape[0] // _MIN_CELLS)
        labels = predict_centroids(points, find_centroids(points, n_clusters, draw_seed(generator)))
        design = np.hstack([points, encode_one_hot(labels, labels.max() + 1)])
        sizes = {min(size, points.shape[1]) for size in _NESTED_SIZES} | {design.shape[1]}
        return compute_score_pvalues(
            take_columns(clipped, folds[fold]), totals, design, sorted(sizes)
        )

    for fold, result in zip(folds, map_in_threads(test_fold, range(N_FOLDS)), strict=True):
        pvalues[fold] = result
    return pvalues


def compute_score_pvalues(X: CSR, totals: Array, design: Array, sizes: Sequence[int]) -> Array:
    """Test each gene's fraction against the first ``sizes`` columns of ``design``.

    The sum of squares of the projected Pearson residuals is compared with its expectation, the
    leverage-weighted sum of squared residuals, which holds under any overdispersion. The result
    is the Bonferroni minimum over ``sizes``.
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
    return np.asarray(np.minimum(len(sizes) * pvalues.min(axis=1), 1))


def _orthonormalize_columns(matrix: Array) -> tuple[Array, Array]:
    """Return a Gram-Schmidt basis, without dependent columns, and each vector's column index."""
    basis, indices = np.zeros(matrix.shape[::-1]), []
    for index, column in enumerate(matrix.T):
        residual = column - (basis @ column) @ basis
        if (norm := np.linalg.norm(residual)) > 1e-6 * np.linalg.norm(column):
            basis[index] = residual / norm
            indices.append(index)
    return basis[indices].T, np.array(indices)
