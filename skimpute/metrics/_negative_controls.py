"""Null genes: differences that imputation must not create."""

from typing import Any

import numpy as np
import scipy.sparse as sp
from scipy.stats import false_discovery_control, ttest_ind

from skimpute.utils import (
    CSR,
    Array,
    Matrix,
    Seed,
    check_counts,
    check_imputed,
    compute_row_totals,
    make_rng,
    safe_divide,
    take_columns,
    to_csr,
    to_dense,
)

#: The null genes are negative binomial with this size, typical of UMI counts within a cell type.
_NULL_SIZE = 5
_MAX_NULL_MEAN = 1.5
#: The highest fraction of null genes that a valid result makes significant.
MAX_NULL_RATE = 0.05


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


def compute_gene_fractions(X: Matrix, genes: Array) -> Array:
    """Return the dense fractions of ``genes`` in each cell's total over all genes."""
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
    fractions = compute_gene_fractions(imputed, np.arange(np.shape(imputed)[1])[-n_genes:])
    first, second = (fractions[codes == code] for code in np.argsort(-sizes, kind="stable")[:2])
    pvalues = np.nan_to_num(ttest_ind(first, second, equal_var=False).pvalue, nan=1)
    return float(np.mean(false_discovery_control(pvalues) < 0.05))
