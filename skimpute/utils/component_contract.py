"""`check_component`: a component's contract, run on small synthetic counts."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from sklearn.base import clone

from skimpute.utils.component_checks import (
    call_candidate,
    call_detector,
    call_first_values,
    call_smoother,
    check_labels,
    check_output_array,
    find_fit_parameters,
    has_first_values,
)
from skimpute.utils.conversion import to_csr
from skimpute.utils.extmath import encode_one_hot
from skimpute.utils.neighbors import find_nearest_neighbors, hash_rows
from skimpute.utils.random import clone_with_seed
from skimpute.utils.sparsefuncs import compute_row_totals
from skimpute.utils.typing import Array, CellFeatures, Estimator, Matrix

_N_CELLS, _N_GENES, _N_GROUPS = 90, 240, 3
_CONTRACTS = {
    "partitioner": "A partitioner gives each cell a group label.",
    "detector": "A detector is fitted to a group of one or more cells, and returns their mask.",
    "smoother": (
        "A smoother is fitted to a group of one or more cells, and returns a reconstruction of the "
        "same shape. For a decomposition, subclass BaseSmoother and apply inverse_transform."
    ),
    "candidate": "A candidate returns each cell's expected fraction of each gene.",
}


def _make_counts() -> tuple[Array, Array]:
    """Return counts of clear groups, with dropouts and an all-zero gene, and the groups."""
    rng, groups = np.random.default_rng(0), np.arange(_N_CELLS) % _N_GROUPS
    means = rng.lognormal(0, 1, _N_GENES) * rng.choice([1, 10], (_N_GROUPS, _N_GENES), p=[0.8, 0.2])
    counts = (
        rng.poisson(means[groups])
        * (rng.random((_N_CELLS, _N_GENES)) > 0.2)
        * (np.arange(_N_GENES) > 0)
    )
    return counts.astype(np.float32), groups


def _fit_clone(component: Estimator, X: Matrix, **options: Any) -> Estimator:
    fitted = clone_with_seed(component, 0)
    if fitted.fit(X, None, **options) is not fitted:
        raise ValueError(f"{type(component).__name__}.fit must end with `return self`.")
    return fitted


def _check_rows(
    component: Estimator, fit: Callable[[], Estimator], apply: Callable[[Estimator, Array], Array]
) -> None:
    """Check that ``apply(fitted, rows)`` is reproducible and treats each row on its own."""
    name, fitted, rows = type(component).__name__, fit(), np.arange(_N_CELLS)
    expected = apply(fitted, rows)
    if not np.allclose(apply(fit(), rows), expected, rtol=1e-4, atol=1e-6):
        raise ValueError(
            f"{name} gives other results when it is fitted again. Draw random numbers from a "
            "random_state parameter."
        )
    for subset in (rows[:1], rows[::-3], rows[5:40]):
        if not np.allclose(apply(fitted, subset), expected[subset], rtol=1e-3, atol=1e-5):
            raise ValueError(
                f"{name}'s result for a row depends on the other rows in the call. Compute "
                "statistics over cells in fit, and store them as attributes."
            )


def _check_partitioner(component: Estimator, counts: Array, logs: Array) -> None:
    if not getattr(component, "takes_counts", False):
        # An imputer renumbers these labels, and predicts by neighbours if there is no predict.
        if not (hasattr(component, "fit_predict") or hasattr(component, "predict")):
            raise TypeError(
                f"{type(component).__name__} needs predict or fit_predict. Subclass "
                "skimpute.base.BasePartitioner."
            )
        if not hasattr(component, "predict"):
            check_output_array(
                component, "fit_predict", clone(component).fit_predict(logs), (_N_CELLS,)
            )
            return
        _check_rows(
            component,
            lambda: _fit_clone(component, logs),
            lambda c, rows: check_output_array(c, "predict", c.predict(logs[rows]), (len(rows),)),
        )
        return

    def predict(X: Matrix, fitted: Estimator, rows: Array) -> Array:
        n_groups = (
            check_labels(fitted, "labels_", getattr(fitted, "labels_", None), _N_CELLS).max() + 1
        )
        return check_labels(fitted, "predict", fitted.predict(X[rows]), len(rows), n_groups)

    for X in (to_csr(counts), counts):
        _check_rows(component, partial(_fit_clone, component, X), partial(predict, X))


def _check_transformer(
    component: Estimator, X: Array, calls: list[Callable[[Estimator, Array], Array]]
) -> None:
    if not hasattr(component, "transform"):
        raise TypeError(f"{type(component).__name__} needs a transform method.")

    def apply(call: Callable[[Estimator, Array], Array], fitted: Estimator, rows: Array) -> Array:
        # A slice of all rows passes X itself, so that a modification is detected.
        return call(fitted, X if len(rows) == len(X) else X[rows])

    for call in calls:
        _check_rows(component, partial(_fit_clone, component, X), partial(apply, call))

        # A group can have a single cell.
        call(_fit_clone(component, X[:1]), X)
    for keyword in find_fit_parameters(component, "entry_weight"):
        call_smoother(
            _fit_clone(component, X, **{keyword: np.where(X > 0, 1, 0.5).astype(np.float32)}), X
        )


def _check_candidate(component: Estimator, counts: Array, groups: Array) -> None:
    if not (hasattr(component, "learn") and hasattr(component, "shares")):
        raise TypeError(
            f"{type(component).__name__} needs learn and shares. Subclass "
            "skimpute.base.BaseCandidate."
        )
    points = encode_one_hot(groups, _N_GROUPS) / 2 + np.random.default_rng(0).normal(
        0, 0.05, (_N_CELLS, _N_GROUPS)
    )
    hashes, columns = hash_rows(counts), np.arange(_N_GENES)
    neighbors = find_nearest_neighbors(
        points, points, max(component.n_neighbors, 1), (hashes, hashes)
    )[0]
    cells = CellFeatures(to_csr(counts), compute_row_totals(counts), points, groups, neighbors)

    def fit() -> Estimator:
        fitted = clone_with_seed(component, 0)
        for _ in range(2):
            fitted.learn(cells, np.ones(_N_CELLS), columns)
        return fitted

    _check_rows(
        component,
        fit,
        lambda c, rows: call_candidate(c, cells.take(rows), _N_GENES),
    )


def check_component(component: Estimator, role: str) -> None:
    """Raise an error that says what to change unless ``component`` meets the contract of ``role``.

    Parameters
    ----------
    component : estimator
        An instance. Only clones are fitted.
    role : {"partitioner", "detector", "smoother", "candidate"}
        The contracts are in `skimpute.base`.

    Examples
    --------
    >>> from skimpute import IDWSmoother
    >>> check_component(IDWSmoother(), "smoother")
    """
    counts, groups = _make_counts()
    logs = np.log1p(1e4 * counts / counts.sum(axis=1, keepdims=True))
    originals = counts.copy(), logs.copy()
    if isinstance(component, type) or not hasattr(component, "get_params"):
        raise TypeError(
            f"component={component!r} must be an instance of a scikit-learn estimator; see "
            "skimpute.base."
        )
    checks: dict[str, Callable[[], None]] = {
        "partitioner": lambda: _check_partitioner(component, counts, logs),
        "detector": lambda: _check_transformer(
            component, counts, [call_detector, *[call_first_values] * has_first_values(component)]
        ),
        "smoother": lambda: _check_transformer(component, logs, [call_smoother]),
        "candidate": lambda: _check_candidate(component, counts, groups),
    }
    if role not in checks:
        raise ValueError(f"role={role!r} is not valid: choose from {list(checks)}.")
    try:
        checks[role]()
    except ValueError as error:
        raise ValueError(
            f"{type(component).__name__} is not a valid {role}: {error} {_CONTRACTS[role]}"
        ) from error
    finally:
        if not all(map(np.array_equal, (counts, logs), originals)):
            raise ValueError(
                f"{type(component).__name__} modifies its input. Work on a copy, X.copy()."
            )
