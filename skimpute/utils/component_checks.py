"""Calls of user-defined components, with validation of what they return."""

from typing import Any

import numpy as np
import scipy.sparse as sp
from sklearn.pipeline import Pipeline
from sklearn.utils.validation import has_fit_parameter

from skimpute.utils.conversion import to_dense
from skimpute.utils.typing import Array, Estimator, Matrix


def _name_method(component: Estimator, method: str) -> str:
    return f"{type(component).__name__}.{method}"


def check_output_array(
    component: Estimator, method: str, result: Any, shape: tuple[int, ...]
) -> Array:
    """Return ``result`` as an array, if it has the given ``shape`` and finite numbers."""
    name = _name_method(component, method)
    values = np.asarray(result.toarray() if sp.issparse(result) else result)
    if values.shape != shape:
        raise ValueError(
            f"{name} must keep the shape of its input, {shape}, but gave {values.shape}."
        )
    if values.dtype.kind not in "biuf":
        raise ValueError(f"{name} must return numbers, but gave the dtype {values.dtype}.")
    if (
        values.dtype.kind == "f"
        and not np.isfinite([values.min(initial=0), values.max(initial=0)]).all()
    ):
        raise ValueError(f"{name} gave NaN or infinite values. Guard its divisions and logarithms.")
    return values


def convert_component_input(component: Estimator, X: Matrix) -> Matrix:
    """Return ``X`` as the dense array that `skimpute.base` promises, unless CSR is accepted.

    ``accepts_csr`` is not inherited, since a user's subclass relies on that promise.
    """
    return X if vars(type(component)).get("accepts_csr") else to_dense(X)


def call_smoother(smoother: Estimator, X: Matrix) -> Array:
    """Return a smoother's validated reconstruction, in float32."""
    result = smoother.transform(convert_component_input(smoother, X))
    return np.asarray(check_output_array(smoother, "transform", result, X.shape), np.float32)


def call_detector(detector: Estimator, X: Matrix) -> Array:
    """Return a detector's validated mask."""
    result = detector.transform(convert_component_input(detector, X))
    mask = check_output_array(detector, "transform", result, X.shape)
    if mask.dtype != bool and (is_invalid := (mask != 0) & (mask != 1)).any():
        raise ValueError(
            f"{_name_method(detector, 'transform')} must return a boolean mask, but gave values "
            f"such as {mask[is_invalid][0]:.3g}. Threshold probabilities first, as in "
            "`probabilities > 0.5`."
        )
    return mask.astype(bool, copy=False)


def has_first_values(detector: Estimator) -> bool:
    """Return whether a detector, or the last step of a Pipeline, has ``first_values``."""
    return (
        has_first_values(detector[-1])
        if isinstance(detector, Pipeline)
        else hasattr(detector, "first_values")
    )


def call_first_values(detector: Estimator, X: Array) -> Array:
    """Return a detector's validated first values, in float32."""
    if isinstance(detector, Pipeline):
        if len(detector) > 1 and not np.array_equal(to_dense(detector[:-1].transform(X)), X):
            raise ValueError(
                f"{_name_method(detector[-1], 'first_values')} would not return counts, because "
                "the Pipeline's earlier steps change them. Use the detector alone, or write a "
                "BaseDetector."
            )
        return call_first_values(detector[-1], X)
    return np.asarray(
        check_output_array(detector, "first_values", detector.first_values(X), X.shape), np.float32
    )


def find_fit_parameters(estimator: Estimator, name: str) -> list[str]:
    """Return the keywords that pass the fit parameter ``name`` to an estimator or its steps."""
    if not isinstance(estimator, Pipeline):
        return [name] if hasattr(estimator, "fit") and has_fit_parameter(estimator, name) else []
    return [
        f"{key}__{inner}"
        for key, step in estimator.steps
        for inner in find_fit_parameters(step, name)
    ]


def check_labels(
    partitioner: Estimator, method: str, labels: Any, n_rows: int, n_groups: int | None = None
) -> Array:
    """Return validated labels: below ``n_groups``, or without it consecutive from 0."""
    values = np.asarray(labels)
    is_valid = values.shape == (n_rows,) and values.dtype.kind in "iub"
    if is_valid:
        values = values.astype(np.int64)
        is_valid = values.min() >= 0 and values.max() < (n_groups or len(np.unique(values)))
    if not is_valid:
        raise ValueError(
            f"{_name_method(partitioner, method)} must give one integer for each of the {n_rows} "
            f"rows, numbered consecutively from 0 in fit; got the shape {values.shape} and values "
            f"such as {values.ravel()[:5]}. Renumber them with np.unique(labels, "
            "return_inverse=True)."
        )
    return values


def call_candidate(candidate: Estimator, cells: Any, n_genes: int) -> Array:
    """Return a candidate's validated fractions, as a C-ordered float32 array."""
    fractions = check_output_array(
        candidate, "shares", candidate.shares(cells), (len(cells.totals), n_genes)
    )
    if fractions.min() < 0:
        raise ValueError(
            f"{_name_method(candidate, 'shares')} gave negative fractions. Clip them at 0."
        )
    return to_dense(fractions)
