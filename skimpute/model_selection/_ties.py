"""Paired comparisons, which tell a difference between settings from a tie."""

import re
import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from scipy.stats import t

from skimpute.utils import Array


def get_fold_scores(cv_results: Mapping[str, Any], metric: str | None = None) -> Array:
    """Return a search's settings x folds scores of ``metric``, by default of its first scorer."""
    metrics = [key.removeprefix("mean_test_") for key in cv_results if key.startswith("mean_test_")]
    metric = next(iter(metrics), "score") if metric is None else metric
    keys = [key for key in cv_results if re.fullmatch(rf"split\d+_test_{re.escape(metric)}", key)]
    if not keys:
        raise ValueError(f"metric={metric!r} is not in the search; choose from {metrics}.")
    return np.column_stack([cv_results[key] for key in keys]).astype(float)


def compute_standard_error(differences: Array) -> Array:
    """Return the standard error of the mean over the last axis; NaN for a single value."""
    n_values = differences.shape[-1]
    if n_values < 2:
        return np.full(differences.shape[:-1], np.nan)
    return np.asarray(differences.std(axis=-1, ddof=1) / np.sqrt(n_values))


def compute_interval(differences: Array, confidence: float = 0.95) -> tuple[Array, Array]:
    """Return the bounds of Student's interval for the mean over the last axis."""
    width = t.ppf((1 + confidence) / 2, differences.shape[-1] - 1) * compute_standard_error(
        differences
    )
    return differences.mean(axis=-1) - width, differences.mean(axis=-1) + width


def select_within_standard_error(
    cv_results: Mapping[str, Any],
    *,
    metric: str | None = None,
    min_scores: Mapping[str, float] | None = None,
) -> int:
    """Return the index of the earliest setting that is within a standard error of the best.

    Give it to a search as ``refit=``, and list the settings from the simplest, such as no
    imputation. The standard error is that of the fold-by-fold differences from the best setting.
    `GridSearchCV` and `RandomizedSearchCV` call it; `HalvingGridSearchCV` and Optuna ignore it.

    Parameters
    ----------
    cv_results : dict
        A search's ``cv_results_``. A setting that failed in any fold is never selected.
    metric : str, optional
        The scorer to compare, of several; by default the first. Set it with `functools.partial`.
    min_scores : dict of str to float, optional
        The lowest mean score that a setting may have under other scorers, as in
        ``{"neg_pair_leak": -0.03}``. A warning names the best setting if this removes it. Folds
        in which such a scorer gave NaN, as it could not tell, are left out.

    Examples
    --------
    >>> select_within_standard_error(
    ...     {"split0_test_score": [1.0, 5.0, 5.4], "split1_test_score": [2.0, 6.0, 5.8]}
    ... )
    1
    """
    scores = get_fold_scores(cv_results, metric)
    is_scored = np.asarray(np.isfinite(scores).all(axis=1))
    is_valid, best = is_scored.copy(), np.where(is_scored, scores.mean(axis=1), -np.inf).argmax()
    controls = {
        name: pd.DataFrame(get_fold_scores(cv_results, name)).mean(axis=1).to_numpy()
        for name in min_scores or {}
    }
    failures = []
    for name, bound in (min_scores or {}).items():
        is_valid &= ~(controls[name] < bound)
        if controls[name][best] < bound:
            failures.append(f"{name}={controls[name][best]:.3g} is below {bound}")
    if not is_valid.any():
        raise ValueError(f"No setting has a score in every fold and meets min_scores={min_scores}.")
    pick = int(np.argmax(find_ties(scores, is_valid)))
    settings = cv_results.get("params", range(len(scores)))
    if failures:
        warnings.warn(
            f"The setting {settings[best]} has the best score, but {' and '.join(failures)}. "
            f"The pick is the setting {settings[pick]}.",
            stacklevel=2,
        )
    if unknown := [name for name, values in controls.items() if np.isnan(values[pick])]:
        warnings.warn(
            f"The picked setting {settings[pick]} has not passed {unknown}: all folds gave NaN.",
            stacklevel=2,
        )
    return pick


def find_ties(scores: Array, is_valid: Array) -> Array:
    """Return which valid rows of settings x folds are within a standard error of the best."""
    differences = scores[is_valid][scores[is_valid].mean(axis=1).argmax()] - scores
    errors = np.nan_to_num(compute_standard_error(differences))
    return np.asarray(is_valid & (differences.mean(axis=1) <= errors))
