"""Negative controls: differences that imputation must not create."""

from typing import Any

import numpy as np
import pandas as pd
import scipy.sparse as sp
from scipy.stats import false_discovery_control, ttest_ind

from skimpute.core import iter_kmeans_labels
from skimpute.preprocessing import compute_log_pca
from skimpute.utils import (
    CSR,
    Array,
    Matrix,
    Seed,
    check_counts,
    check_imputed,
    compute_group_sums,
    compute_row_totals,
    encode_sparse_one_hot,
    make_rng,
    safe_divide,
    take_columns,
    to_csr,
    to_dense,
    to_fractions,
)

#: The null genes are negative binomial with this size, typical of UMI counts within a cell type.
_NULL_SIZE = 5
_MAX_NULL_MEAN = 1.5
_MAX_CONTROL_GROUPS = 10
#: A gene is off target in a label where its mean fraction is below 1/20 of its best label's.
_OFF_TARGET_RATIO = 20
#: The fewest cells of a label that is judged; samples under 500 cells have a lower bound.
_MIN_LABEL_CELLS, _MIN_SMALL_LABEL_CELLS, _SMALL_SAMPLE_CELLS = 40, 16, 500
#: A pair leaks if it gains this fraction of the gene's level in its best label.
_MIN_LEAK = 0.1
#: The limits of a valid result: the null genes' false discovery rate, and the leaking pairs.
MAX_NULL_RATE, MAX_PAIR_LEAK = 0.05, 0.03
#: A marker is detected in at least this fraction of some label's cells.
_MIN_DETECTION_RATE = 0.3


def append_null_genes(
    X: Matrix,
    n_genes: int = 300,
    *,
    min_mean: float = 0.05,
    fold_change: Any = 1.0,
    random_state: Seed = None,
) -> CSR:
    """Return the counts ``X`` with ``n_genes`` further columns that depend only on depth.

    Their means are log-uniform from ``min_mean`` to 1.5, times the cell's total over the mean
    total, times ``fold_change``: one number, or one per cell for a positive control.

    Examples
    --------
    >>> append_null_genes([[5, 1], [2, 2]], 3, random_state=0).shape
    (2, 5)
    """
    counts, rng = check_counts(X), make_rng(random_state)
    totals = compute_row_totals(counts)
    means = np.outer(
        totals / totals.mean() * fold_change,
        np.exp(rng.uniform(np.log(min_mean), np.log(_MAX_NULL_MEAN), n_genes)),
    )
    return sp.hstack(
        [counts, to_csr(rng.poisson(rng.gamma(_NULL_SIZE, means / _NULL_SIZE)))], format="csr"
    )


def _compute_fractions(X: Matrix, genes: Array) -> Array:
    values = check_imputed(X)
    selected = to_dense(take_columns(values, genes)) if sp.issparse(values) else values[:, genes]
    return selected * safe_divide(1, compute_row_totals(values))[:, None]


def null_gene_rate(imputed: Matrix, labels: Array, n_genes: int = 300) -> float:
    """The fraction of null genes that differ significantly between the two largest ``labels``.

    The null genes are the last ``n_genes`` columns, from `append_null_genes`. Welch's t-test is
    applied to each one's fraction of the cell's total, at a false discovery rate of 0.05.

    Examples
    --------
    >>> from skimpute.datasets import make_counts
    >>> X, _, groups = make_counts(200, 300, 2, setting="umi", random_state=0)
    >>> null_gene_rate(append_null_genes(X, random_state=0), groups)
    0.0
    """
    names, codes, sizes = np.unique(np.asarray(labels), return_inverse=True, return_counts=True)
    if len(names) < 2:
        raise ValueError(f"labels has {len(names)} unique value(s); expected at least 2.")
    fractions = _compute_fractions(imputed, np.arange(np.shape(imputed)[1])[-n_genes:])
    first, second = (fractions[codes == code] for code in np.argsort(-sizes, kind="stable")[:2])
    pvalues = np.nan_to_num(ttest_ind(first, second, equal_var=False).pvalue, nan=1)
    return float(np.mean(false_discovery_control(pvalues) < 0.05))


def off_target_level(observed: Matrix, imputed: Matrix, labels: Array) -> tuple[float, float]:
    """How far markers spread into the cell types that do not express them.

    The even rows define the pairs of label and marker gene in which the gene is off. The odd rows
    are measured. Both results are NaN if there is no such pair.

    Returns
    -------
    level : float
        The imputed level in those pairs over the observed one; 1 means no spread.
    zeros_kept : float
        The fraction of their observed zeros that stay zero.

    Examples
    --------
    >>> X = np.repeat([[9, 0], [0, 9], [9, 0], [1, 9]], [40, 40, 40, 2], axis=0)
    >>> off_target_level(X, X, X[:, 1] > 0)
    (1.0, 1.0)
    """
    counts = check_counts(observed)
    codes = np.unique(np.asarray(labels), return_inverse=True)[1]
    genes, is_off, _ = _find_off_pairs(counts, codes, _MIN_LABEL_CELLS)
    if not (is_off := is_off[codes[1::2]]).any():
        return np.nan, np.nan
    before, after = (_compute_fractions(X, genes)[1::2][is_off] for X in (counts, imputed))
    ratio = after.sum() / before.sum() if before.any() else np.nan
    return float(ratio), float(np.mean(after[before == 0] == 0))


def _find_off_pairs(counts: CSR, codes: Array, min_cells: int) -> tuple[Array, Array, Array]:
    """Return the markers of the even rows, the labels in which each is off, and its best level."""
    sizes = np.bincount(codes)
    even: CSR = to_fractions(counts)[::2]
    even_sizes = np.bincount(codes[::2], minlength=len(sizes))[:, None]
    is_large = (sizes >= min_cells)[:, None]
    level, detection = (
        is_large * safe_divide(compute_group_sums(X, codes[::2], len(sizes)), even_sizes)
        for X in (even, even.sign())
    )
    genes, peak = np.flatnonzero(detection.max(axis=0) >= _MIN_DETECTION_RATE), level.max(axis=0)
    return genes, (is_large & (level * _OFF_TARGET_RATIO < peak))[:, genes], peak[genes]


def list_off_pairs(observed: Matrix, imputed: Matrix, labels: Array) -> pd.DataFrame:
    """Return the pairs of `pair_leak`, worst first: ``gene``, ``label``, ``leak``, ``is_leak``."""
    counts = check_counts(observed)
    names, codes = np.unique(np.asarray(labels), return_inverse=True)
    min_cells = _MIN_LABEL_CELLS if len(codes) >= _SMALL_SAMPLE_CELLS else _MIN_SMALL_LABEL_CELLS
    genes, is_off, peak = _find_off_pairs(counts, codes, min_cells)
    gained = (_compute_fractions(imputed, genes) - _compute_fractions(counts, genes))[1::2]
    members = encode_sparse_one_hot(codes[1::2], len(names)).T
    leaks = safe_divide(
        members @ gained, np.bincount(codes[1::2], minlength=len(names))[:, None] * peak
    )
    rows, columns = np.nonzero(is_off)
    table = pd.DataFrame(
        {
            "gene": genes[columns],
            "label": names[rows],
            "leak": leaks[is_off],
            "is_leak": leaks[is_off] > _MIN_LEAK,
        }
    )
    return table.sort_values("leak", ascending=False, kind="stable", ignore_index=True)


def pair_leak(observed: Matrix, imputed: Matrix, labels: Array) -> float:
    """The fraction of the pairs of `off_target_level` in which the marker has leaked.

    A pair leaks if imputation adds over a tenth of the gene's level in its best label. Unlike a
    sum over all pairs, this shows a few wrong markers. It is NaN if there is no pair.

    Examples
    --------
    >>> X = np.repeat([[9, 0], [0, 9]], 40, axis=0)
    >>> pair_leak(X, X, X[:, 1] > 0), pair_leak(X, X + 3, X[:, 1] > 0)
    (0.0, 1.0)
    """
    return float(list_off_pairs(observed, imputed, labels)["is_leak"].mean())


def format_leaks(pairs: pd.DataFrame, gene_names: Any, n_pairs: int = 3) -> str:
    """Return the worst leaking ``pairs`` of `list_off_pairs` as text."""
    worst = pairs[pairs["is_leak"]].head(n_pairs)
    return ", ".join(
        f"{gene_names[row.gene]} in {row.label} (+{row.leak:.0%})" for row in worst.itertuples()
    )


def find_control_groups(counts: CSR) -> Array:
    """Return k-means groups of the observed counts, for controls on cells without labels."""
    n_groups = int(np.clip(counts.shape[0] // (2 * _MIN_LABEL_CELLS), 2, _MAX_CONTROL_GROUPS))
    return next(iter_kmeans_labels(compute_log_pca(counts), [n_groups], 3))
