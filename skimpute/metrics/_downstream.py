"""What imputation does to the analyses that follow it."""

import numpy as np
from scipy.stats import false_discovery_control, kendalltau, mannwhitneyu
from sklearn.cluster import KMeans
from sklearn.metrics import adjusted_rand_score, f1_score
from sklearn.utils import gen_batches

from skimpute.metrics._validation import check_same_shape, standardize_rows
from skimpute.preprocessing import compute_log_pca, log_normalize
from skimpute.utils import (
    Array,
    Matrix,
    build_depth_polynomial,
    check_imputed,
    compute_row_totals,
    regress_out,
)


def differential_expression_f1(
    truth: Matrix, imputed: Matrix, groups: Array, *, fdr: float = 0.05
) -> float:
    """F1 of the marker genes found in ``imputed`` against those found in ``truth``.

    Each group is compared with the rest by a rank-sum test of log-normalised counts, at the
    false discovery rate ``fdr``.

    Examples
    --------
    >>> from skimpute.datasets import make_counts
    >>> counts, truth, groups = make_counts(200, 100, 2, de_strength=1, random_state=0)
    >>> 0 < differential_expression_f1(truth, counts, groups) < 1
    True
    """
    groups = np.asarray(groups)
    if len(np.unique(groups)) < 2:
        raise ValueError("groups must hold at least two groups to compare.")
    labels_found = []
    for counts in check_same_shape(truth, imputed):
        logs = log_normalize(counts, 1e4)
        tests = [mannwhitneyu(logs[groups == g], logs[groups != g]) for g in np.unique(groups)]
        p = np.nan_to_num([test.pvalue for test in tests], nan=1)
        labels_found.append((false_discovery_control(p, axis=1) <= fdr).ravel())
    return float(f1_score(*labels_found, zero_division=1))


def pseudotime_ordering_score(time: Array, pseudotime: Array) -> float:
    """POS: among cell pairs of different times, the fraction in order minus that out of order.

    Examples
    --------
    >>> round(pseudotime_ordering_score([1, 1, 2, 2], [0.1, 0.6, 0.5, 0.9]), 6)
    0.5
    """
    time, pseudotime = np.asarray(time, float), np.asarray(pseudotime, float)
    if time.shape != pseudotime.shape or len(np.unique(time)) < 2:
        raise ValueError("time and pseudotime need one value per cell, and two distinct times.")
    if len(np.unique(pseudotime)) < 2:
        return 0.0
    # POS is Somers' D. scipy.stats.somersd is quadratic in the cells, so D is derived from tau-b,
    # which has the same numerator.
    untied = [len(x) ** 2 - (np.unique_counts(x).counts ** 2).sum() for x in (pseudotime, time)]
    return float(kendalltau(time, pseudotime).statistic * np.sqrt(untied[0] / untied[1]))


def false_pairs(observed: Matrix, imputed: Matrix, *, threshold: float = 0.2) -> float:
    """The fraction of gene pairs that correlate after imputation, on data whose genes do not.

    ``imputed`` is log-normalised and a cubic in log observed depth is regressed out; a pair
    counts if ``|r|`` exceeds ``threshold``. Constant genes are left out.

    Examples
    --------
    >>> from skimpute.datasets import make_counts
    >>> X = make_counts(1000, 100, setting="unstructured", random_state=0).counts
    >>> false_pairs(X, X) < 0.01
    True
    """
    observed, imputed = check_same_shape(observed, imputed)
    logs = log_normalize(imputed, 1e4)
    regress_out(logs, build_depth_polynomial(compute_row_totals(observed)))
    genes = standardize_rows(logs.T[logs.std(axis=0) > 1e-5])
    n_correlated = sum(
        (np.abs(genes[s] @ genes.T) > threshold).sum() for s in gen_batches(len(genes), 1000)
    )
    return float((n_correlated - len(genes)) / max(len(genes) * (len(genes) - 1), 1))


def kmeans_ari(counts: Matrix, labels: Array, *, n_seeds: int = 3) -> float:
    """The ARI of k-means, at the true number of groups, against known ``labels``.

    Counts are log-normalised to 10,000, and the 2,000 genes of highest variance reduced to 30
    components. The result is the mean over ``n_seeds`` runs of 10 starts each.

    Examples
    --------
    >>> from skimpute.datasets import make_counts
    >>> X, _, groups = make_counts(200, 600, 3, setting="umi", depth=2000, random_state=0)
    >>> kmeans_ari(X, groups)
    1.0
    """
    points, k = compute_log_pca(check_imputed(counts)), len(np.unique(labels))
    runs = [KMeans(k, n_init=10, random_state=seed).fit_predict(points) for seed in range(n_seeds)]
    return float(np.mean([adjusted_rand_score(labels, labels_found) for labels_found in runs]))
