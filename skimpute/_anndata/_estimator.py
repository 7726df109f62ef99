"""Resolution of the ``imputer`` argument."""

import logging
import warnings

import numpy as np
from sklearn.base import clone
from sklearn.frozen import FrozenEstimator

from skimpute._anndata._source import AnnDataSource
from skimpute.adapters import METHODS, TransformerAdapter
from skimpute.core import is_count_transformer, split_steps
from skimpute.utils import Estimator, ParameterTypeError, draw_seed, is_fitted, make_rng

#: The cells on which an unfitted search is run.
_MAX_SEARCH_CELLS = 3000


def resolve_estimator(imputer: Estimator | str | None, source: AnnDataSource) -> Estimator:
    """Return an unfitted estimator with an integer seed, for any valid ``imputer``."""
    if imputer is None:
        imputer = source.select_method()
    if isinstance(imputer, str):
        if imputer not in METHODS:
            raise ValueError(f"imputer={imputer!r} is not known; choose from {list(METHODS)}.")
        imputer = METHODS[imputer]()
    if isinstance(imputer, type) or not hasattr(imputer, "fit"):
        raise ParameterTypeError(
            f"imputer={imputer!r} is not valid: give an estimator instance, a Pipeline, a search, "
            f"one of {list(METHODS)}, or None."
        )
    is_search = hasattr(imputer, "cv") and hasattr(imputer, "estimator")
    steps, later_steps = split_steps(_get_best_estimator(imputer, source) if is_search else imputer)
    if later_steps or is_search:
        logging.getLogger("skimpute").warning(
            f"Applying the steps that return counts: {steps or 'none'}."
        )
    if any(isinstance(step, FrozenEstimator) for step in steps):
        raise ValueError(
            "A FrozenEstimator must be the only step that returns counts, and hold one of "
            "skimpute's estimators."
        )
    if not all(hasattr(step, "transform") for step in steps):
        raise ParameterTypeError(
            f"imputer={imputer!r} is not valid: it has no transform method that returns counts."
        )
    if len(steps) != 1 or not is_count_transformer(steps[0]):
        return TransformerAdapter(steps, source.matrix.is_sparse, random_state=0)
    if is_fitted(steps[0]) and not is_search:
        warnings.warn(
            "imputer is fitted, but a clone is fitted again. To apply it as it is, use model=.",
            stacklevel=3,
        )
    seed = steps[0].random_state
    if not isinstance(seed, int | np.integer):
        seed = 0 if seed is None else draw_seed(make_rng(seed))
    return clone(steps[0]).set_params(random_state=seed)


def _get_best_estimator(search: Estimator, source: AnnDataSource) -> Estimator:
    if not hasattr(search, "cv_results_"):
        search = clone(search).fit(source.draw_sample(_MAX_SEARCH_CELLS, make_rng(0)).X)
    if not hasattr(search, "best_params_"):
        raise ValueError(
            "The search has several scorers and no best setting; set its refit= to one of them."
        )
    return clone(search.estimator).set_params(**clone(search.best_params_, safe=False))


def find_frozen_model(imputer: Estimator) -> Estimator | None:
    """Return the skimpute estimator that ``imputer`` holds frozen, or ``None``."""
    is_frozen = isinstance(imputer, FrozenEstimator)
    steps = split_steps(imputer.estimator if is_frozen else imputer)[0]
    if len(steps) != 1 or not is_count_transformer(steps[0]):
        return None
    return (
        steps[0].estimator
        if isinstance(steps[0], FrozenEstimator)
        else steps[0]
        if is_frozen
        else None
    )
