"""Selection of highly variable genes."""

import numpy as np

from skimpute.utils import (
    CSR,
    Array,
    clip_columns,
    compute_gene_moments,
    compute_row_totals,
    safe_divide,
    scale_rows,
)


def fit_loess(x: Array, y: Array, span: float = 0.3) -> Array:
    """Return a local quadratic fit with tricube weights, interpolated between 100 knots."""
    order = np.argsort(x, kind="stable")
    xs, ys = x[order], y[order]
    width = min(max(int(span * len(x)), 10), len(x))
    knots = np.union1d(np.quantile(xs, np.linspace(0, 1, 60)), np.linspace(xs[0], xs[-1], 40))
    fitted = np.empty(len(knots))
    for i, knot in enumerate(knots):
        bandwidth = np.partition(np.abs(xs - knot), width - 1)[width - 1] * 1.0001 + 1e-9
        window = slice(*np.searchsorted(xs, [knot - bandwidth, knot + bandwidth]))
        offset = (xs[window] - knot) / bandwidth
        design = np.stack([np.ones_like(offset), offset, offset * offset])
        kernel_base = 1 - np.abs(design[1]) * design[2]
        weighted = design * (kernel_base * kernel_base * kernel_base)
        fitted[i] = np.linalg.lstsq(weighted @ design.T, weighted @ ys[window], rcond=1e-10)[0][0]
    return np.interp(x, knots, np.clip(fitted, ys.min() - 1, ys.max() + 1))


def rank_by_vst(X: CSR, weight: Array, min_cells: float) -> Array:
    """Return the genes seen in ``min_cells`` cells, most variable first by Seurat's ``vst``."""
    detected, mean, variance = compute_gene_moments(X, weight)
    is_detected = detected >= max(min_cells - 1e-6, 1e-9)
    varying = is_detected & (variance > 0)
    expected = np.zeros(X.shape[1])
    if varying.any():
        expected[varying] = 10 ** fit_loess(np.log10(mean[varying]), np.log10(variance[varying]))
    n = X.shape[0]
    clipped = compute_gene_moments(clip_columns(X, mean + np.sqrt(n * expected)), weight)
    # Seurat measures the clipped values' spread around the unclipped mean.
    clipped_variance = clipped.variance + (clipped.mean - mean) ** 2 * n / max(n - 1, 1)
    order = np.argsort(-safe_divide(clipped_variance, expected), kind="stable")
    return order[is_detected[order]]


def _score_dispersion(X: CSR, target_sum: float, min_cells: int) -> tuple[Array, Array, Array]:
    """Return the varying genes, their log means, and their dispersions' z-scores by level."""
    detected, mean, variance = compute_gene_moments(
        scale_rows(X, safe_divide(target_sum, compute_row_totals(X)))
    )
    genes = np.flatnonzero((detected >= min_cells) & (variance > 0))
    if len(genes) == 0:
        return genes, np.empty(0), np.empty(0)
    log_mean, dispersion = np.log1p(mean[genes]), np.log(variance[genes] / mean[genes])
    bins = np.digitize(log_mean, np.linspace(log_mean.min(), log_mean.max(), 21)[1:-1])
    sizes = np.bincount(bins)
    deviation = dispersion - safe_divide(np.bincount(bins, dispersion), sizes)[bins]
    spread = np.sqrt(safe_divide(np.bincount(bins, deviation**2), sizes - 1))
    return genes, log_mean, safe_divide(deviation, spread[bins])


def select_by_dispersion(X: CSR, target_sum: float) -> Array:
    """Return CPARI's variable genes: those whose dispersion is high for their level."""
    genes, log_mean, z = _score_dispersion(X, target_sum, 3)
    return np.asarray(genes[(z > 0.05) & (log_mean > 0.01) & (log_mean < 3.5)])


def select_within_batches(X: CSR, batches: Array, n_genes: int) -> Array:
    """Return the genes that are among the ``n_genes`` most dispersed in the most batches."""
    votes, scores = np.zeros((2, X.shape[1]))
    for batch in np.unique(batches):
        genes, _, z = _score_dispersion(X[batches == batch], 1e4, 1)
        votes[genes[np.argsort(-z, kind="stable")[:n_genes]]] += 1
        scores[genes] += z
    return np.sort(np.lexsort([-scores, -votes])[:n_genes])
