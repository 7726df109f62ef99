"""Fitting and applying one clone of a component to each group of cells."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from sklearn import config_context

from skimpute.utils import Array, Estimator, Matrix, check_labels, sample_unbiased_mask


def iter_training_rows(labels: Array, weight: Array, rng: np.random.Generator) -> Iterator[Array]:
    """Yield the rows that each group's component learns from, free of sampling bias."""
    for group in range(labels.max() + 1):
        rows = np.flatnonzero(labels == group)
        yield rows[sample_unbiased_mask(weight[rows], rng)]


def apply_per_group(
    components: list[Estimator],
    call: Callable[[Estimator, Matrix], Array],
    X: Matrix,
    labels: Array,
) -> Array:
    """Return ``call(component, rows)`` for the rows of each group, in the order of ``X``."""
    if (labels == labels[0]).all():
        return call(components[labels[0]], X)
    results = [call(components[group], X[labels == group]) for group in np.unique(labels)]
    out = np.empty(X.shape, results[0].dtype)
    for group, result in zip(np.unique(labels), results, strict=True):
        out[labels == group] = result
    return out


def predict_labels(partitioner: Estimator, X: Matrix) -> Array:
    """Return a fitted partitioner's validated labels for the counts ``X``."""
    return check_labels(
        partitioner, "predict", partitioner.predict(X), X.shape[0], np.max(partitioner.labels_) + 1
    )


def fit_component(component: Estimator, X: Matrix, options: dict[str, Any]) -> Estimator:
    """Fit and return ``component``."""
    # With routing, a Pipeline would not take its steps' fit parameters by name.
    with config_context(enable_metadata_routing=False, transform_output="default"):
        component.fit(X, None, **options)
    return component
