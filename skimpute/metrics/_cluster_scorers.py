"""Scorers of the groups that are found after imputation."""

from typing import Any

import numpy as np
from sklearn.metrics import silhouette_score

from skimpute.core import (
    PipelineAdapter,
    compute_held_out_silhouette,
    iter_kmeans_labels,
    sample_scored_cells,
)
from skimpute.metrics._routing import request_batch
from skimpute.preprocessing import compute_log_pca
from skimpute.utils import Array, Estimator, Matrix, Seed, check_imputed, make_rng, sample_indices

_MAX_SILHOUETTE_CELLS = 1500
_CLUSTER_COUNTS = (1, 2, 3, 4, 5, 7, 10, 14)


@request_batch
def silhouette_scorer(
    estimator: Estimator, X: Matrix, y: Any = None, *, random_state: Seed = 0, batch: Any = None
) -> float:
    """Return the mean silhouette of the imputed cells, in a PCA of their log-normalised counts.

    This can be fooled: it rewards tight groups whether or not they are real, so an imputer
    that collapses cells onto arbitrary group means scores near 1, and more smoothing nearly
    always wins. Choose between imputers with `held_out_silhouette_scorer`.

    Parameters
    ----------
    estimator : imputer or Pipeline
    X : matrix of shape (n_cells, n_genes)
        Raw counts. At most 4,000 cells are imputed, and 1,500 of those scored.
    y : array of shape (n_cells,), optional
        The groups. Without it they are those of the Pipeline's clusterer, or else the best of
        k-means at several k. A single group scores 0.
    random_state : int, RandomState or None, default=0

    Examples
    --------
    >>> from skimpute.datasets import make_counts
    >>> X, _, y = make_counts(200, 600, 3, setting="umi", depth=2000, random_state=0)
    >>> silhouette_scorer("passthrough", X, y) > 0.1
    True
    """
    rng = make_rng(random_state)
    X, y, batch = sample_scored_cells(X, rng, y, batch)
    adapter = PipelineAdapter(estimator, X, batch)
    imputed = adapter.impute(X)
    points = compute_log_pca(check_imputed(imputed))
    labels = adapter.cluster(imputed) if y is None else np.asarray(y)
    rows = sample_indices(len(points), _MAX_SILHOUETTE_CELLS, rng)
    options = iter_kmeans_labels(points, _CLUSTER_COUNTS, 2) if labels is None else [labels]
    return max(_compute_silhouette(points[rows], option[rows]) for option in options)


def _compute_silhouette(points: Array, labels: Array) -> float:
    defined = 1 < len(np.unique(labels)) < len(labels)
    return float(silhouette_score(points, labels)) if defined else 0.0


@request_batch
def held_out_silhouette_scorer(
    estimator: Estimator, X: Matrix, y: Any = None, *, random_state: Seed = 0, batch: Any = None
) -> float:
    """Judge the groups found after imputation on genes that the imputer did not see.

    A quarter of the genes are shuffled across the cells, each on its own. The cells are imputed
    and clustered. On the true values of that quarter, with depth and the number of detected genes
    regressed out, the score is
    the silhouette ``(b - a) / b``: ``a`` is the mean squared distance of a cell from the shrunk
    centroid of the other cells in its group, and ``b`` its distance from the centroid of all.
    For 500 cells or fewer, the score is averaged over up to four such quarters.

    Invented groups score about 0, as does a single group. Real ones score from 0.001 to 0.2,
    since most of a gene's variance is noise; compare scores on the same data only. Measuring
    ``b`` to the nearest other group, as usual, would rank faint real groups below invented ones.

    Parameters
    ----------
    estimator : imputer or Pipeline
        The groups are those of its final clusterer, or else the score is the mean over k-means at
        several k. A clone is fitted on the shuffled data.
    X : matrix of shape (n_cells, n_genes)
        Raw counts. At most 4,000 cells are scored.
    y : ignored
    random_state : int, RandomState or None, default=0
        Fixed, so that all candidates of a search meet the same test.
    batch : array-like, optional
        Passed to the imputer. With metadata routing, a search supplies it.

    Examples
    --------
    >>> from skimpute.datasets import make_counts
    >>> real = make_counts(200, 600, 3, setting="umi", depth=2000, random_state=0).counts
    >>> noise = make_counts(200, 600, setting="unstructured", random_state=0).counts
    >>> [held_out_silhouette_scorer("passthrough", X) > 0.01 for X in (real, noise)]
    [True, False]
    """
    return compute_held_out_silhouette(estimator, X, batch, random_state)
