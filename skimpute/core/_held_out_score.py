"""The held-out silhouette, which is each estimator's ``score`` and the recommended scorer."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from sklearn.cluster import KMeans
from sklearn.utils import _safe_indexing

from skimpute.core._pipeline import PipelineAdapter
from skimpute.preprocessing import compute_log_pca, log_normalize, shuffle_genes
from skimpute.utils import (
    CSR,
    Array,
    Estimator,
    Matrix,
    Seed,
    build_depth_polynomial,
    check_counts,
    check_imputed,
    compute_gene_moments,
    compute_row_totals,
    convert_to_container,
    encode_one_hot,
    make_rng,
    regress_out,
    sample_indices,
    scale_to_unit_variance,
    select_top_indices,
    take_columns,
    to_dense,
)

MAX_SCORED_CELLS = 4000
_N_GENE_FOLDS = 4
#: Small samples are noisy and cheap, so gene folds are rotated until this many cells are scored.
_TARGET_SCORED_CELLS = 1000
#: Without a clusterer, scores are averaged over these k. Their maximum is noisier, and favours
#: the largest k.
_CLUSTER_COUNTS = (4, 5, 7, 10)
#: Pseudo-cells that shrink a group's centroid, so that tiny groups add little noise.
_CENTROID_PRIOR_CELLS = 10
_MIN_DETECTION_RATE = 0.03


def sample_scored_cells(X: Matrix, rng: np.random.Generator, *labels: Any) -> list[Any]:
    """Return a bounded sample of the rows of ``X``, and the same rows of each of ``labels``."""
    X = X.tocsr() if hasattr(X, "tocsr") else X
    rows = sample_indices(np.shape(X)[0], MAX_SCORED_CELLS, rng)
    is_complete = len(rows) == np.shape(X)[0]
    return [
        item if is_complete or item is None else _safe_indexing(item, rows) for item in (X, *labels)
    ]


def iter_kmeans_labels(
    points: Array, cluster_counts: Sequence[int], n_init: int
) -> Iterator[Array]:
    """Yield k-means labels for each of ``cluster_counts``, capped at what the points allow."""
    limit = max(min(len(np.unique(points.round(4), axis=0)), len(points) // 3), 1)
    for k in sorted({min(count, limit) for count in cluster_counts}):
        yield KMeans(k, n_init=n_init, random_state=0).fit_predict(points)


def compute_held_out_silhouette(
    estimator: Estimator, X: Matrix, batch: Any, random_state: Seed
) -> float:
    """Return the score of `skimpute.metrics.held_out_silhouette_scorer`."""
    rng = make_rng(random_state)
    X, batch = sample_scored_cells(X, rng, batch)
    counts = check_counts(X)
    adapter = PipelineAdapter(estimator, counts, batch)
    detected = rng.permutation(np.flatnonzero(compute_gene_moments(counts).detected))
    n_folds = int(np.clip(_TARGET_SCORED_CELLS // counts.shape[0], 1, _N_GENE_FOLDS))
    scores = []
    for fold in range(n_folds):
        genes = np.sort(detected[fold::_N_GENE_FOLDS])
        imputed = adapter.impute(convert_to_container(shuffle_genes(counts, genes, rng), X))
        labels, values = adapter.cluster(imputed), standardize_held_out_genes(counts, genes)
        options = (
            iter_kmeans_labels(compute_log_pca(check_imputed(imputed)), _CLUSTER_COUNTS, 1)
            if labels is None
            else [labels]
        )
        scores += [compute_centroid_silhouette(values, option) for option in options]
    return float(np.mean(scores))


def standardize_held_out_genes(counts: CSR, genes: Array) -> Array:
    """Return standardised logs of the well-detected ``genes``, free of depth and detection."""
    totals = compute_row_totals(counts)
    logs = take_columns(log_normalize(counts, float(np.median(totals)), totals), genes)
    detected, _, variance = compute_gene_moments(logs)
    values = to_dense(
        take_columns(
            logs,
            select_top_indices(variance * (detected >= _MIN_DETECTION_RATE * len(totals)), 2000),
        )
    )
    # Groups that differ only in how many genes they detect are groups of quality, not of type.
    detection = build_depth_polynomial(np.diff(counts.indptr).astype(float))[:, 1:3]
    regress_out(values, np.hstack([build_depth_polynomial(totals), detection]))
    scale_to_unit_variance(values)
    return values


def compute_centroid_silhouette(values: Array, labels: Array) -> float:
    """Return the fraction of the variance of ``values`` that leave-one-out centroids explain."""
    _, labels, sizes = np.unique(labels, return_inverse=True, return_counts=True)
    if len(sizes) < 2 or not values.any():
        return 0.0
    sums = to_dense(encode_one_hot(labels, len(sizes)).T) @ values
    squared_norms = np.einsum("ij,ij->i", values, values).astype(np.float64)
    products = (values @ sums.T)[np.arange(len(labels)), labels]
    n_others = sizes[labels] - 1
    weights = 1 / (n_others + _CENTROID_PRIOR_CELLS)
    # Centring gives any two cells a slightly negative product; uncorrected, chance would score
    # below 0.
    chance = -squared_norms * n_others / (len(labels) - 1)
    covariance = (weights * (products - squared_norms - chance)).sum()
    centroid_squares = (
        weights**2 * ((sums**2).sum(axis=1)[labels] - 2 * products + squared_norms)
    ).sum()
    return float(covariance * abs(covariance) / max(centroid_squares * squared_norms.sum(), 1e-12))
