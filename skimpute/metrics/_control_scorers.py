"""Scorers of the negative controls. As in scikit-learn, a loss is negated, so 0 is best."""

import warnings
from typing import Any

import numpy as np
from sklearn.exceptions import UndefinedMetricWarning

from skimpute.core import PipelineAdapter, sample_scored_cells
from skimpute.metrics._leaks import (
    TOO_FEW_PAIRS,
    compute_leak_rate,
    find_control_groups,
    list_off_pairs,
)
from skimpute.metrics._negative_controls import append_null_genes, null_gene_rate
from skimpute.metrics._routing import request_batch
from skimpute.utils import Estimator, Matrix, Seed, check_counts, make_rng


@request_batch
def null_gene_scorer(
    estimator: Estimator, X: Matrix, y: Any = None, *, random_state: Seed = 0, batch: Any = None
) -> float:
    """Append genes of pure noise, fit a clone, and return minus the `null_gene_rate`.

    ``y`` holds the cell types; without it they are k-means groups of the raw counts. The other
    parameters are those of `molecule_scorer`.

    Examples
    --------
    >>> from skimpute.datasets import make_counts
    >>> X = make_counts(200, 300, 2, setting="umi", random_state=0).counts
    >>> null_gene_scorer("passthrough", X)
    0.0
    """
    X, y, batch = sample_scored_cells(X, make_rng(random_state), y, batch)
    counts = check_counts(X)
    labels = find_control_groups(counts) if y is None else np.asarray(y)
    imputed = PipelineAdapter(estimator, X, batch).impute(
        append_null_genes(counts, random_state=random_state)
    )
    return 0.0 - null_gene_rate(imputed, labels) if len(np.unique(labels)) > 1 else 0.0


@request_batch
def pair_leak_scorer(
    estimator: Estimator, X: Matrix, y: Any = None, *, random_state: Seed = 0, batch: Any = None
) -> float:
    """Return minus the `pair_leak` of a clone that is fitted to ``X``.

    With too few pairs to tell, it warns and returns NaN. The parameters are those of
    `null_gene_scorer`.

    Examples
    --------
    >>> from skimpute.model_selection import ConstantFiller
    >>> pair_leak_scorer(ConstantFiller(3), np.repeat([[9, 0], [0, 9]], 40, axis=0))
    -1.0
    """
    X, y, batch = sample_scored_cells(X, make_rng(random_state), y, batch)
    if not (adapter := PipelineAdapter(estimator, X, batch)).imputing:
        return 0.0
    labels = find_control_groups(check_counts(X)) if y is None else y
    rate = compute_leak_rate(list_off_pairs(X, adapter.impute(X), labels))
    if np.isnan(rate):
        warnings.warn(f"{TOO_FEW_PAIRS}. The score is NaN.", UndefinedMetricWarning, stacklevel=2)
    return 0.0 - rate
