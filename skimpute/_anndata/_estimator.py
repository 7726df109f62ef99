"""Resolution of the ``imputer`` argument, and fitting it to a source."""

import logging
import warnings
from typing import Any, cast

import numpy as np
from sklearn.base import clone
from sklearn.frozen import FrozenEstimator
from sklearn.utils.validation import check_is_fitted

from skimpute._anndata._chunk_functions import get_transformed_rows
from skimpute._anndata._gene_matching import match_genes
from skimpute._anndata._source import AnnDataSource
from skimpute.imputers import (
    METHODS,
    AlignedModel,
    BaseCountTransformer,
    PerGroupImputer,
    TransformerAdapter,
    is_count_transformer,
    is_fitted,
    split_steps,
)
from skimpute.utils import Array, Estimator, ParameterTypeError, draw_seed, make_rng

#: The cells on which an unfitted search is run.
_MAX_SEARCH_CELLS = 3000


def resolve_estimator(imputer: Estimator, source: AnnDataSource) -> Estimator:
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


def find_frozen_model(imputer: Estimator) -> Estimator:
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


def align_model(model: Estimator, source: AnnDataSource, **overrides: Any) -> AlignedModel:
    """Return the fitted ``model`` for ``source``; ``overrides`` set ``n_jobs`` or ``verbose``."""
    model = find_frozen_model(model) or model
    if not isinstance(model, BaseCountTransformer):
        raise ParameterTypeError(
            f"model={model!r} is not valid: give the result of skimpute.fit or skimpute.load_model."
        )
    check_is_fitted(model)
    if model._count_type not in ("auto", source.count_type):
        warnings.warn(
            f"The model was fitted to count_type={model._count_type!r}, but the sample has "
            f"{source.count_type!r}.",
            stacklevel=3,
        )
    options: dict[str, Any] = {"n_jobs": model.n_jobs, "verbose": model.verbose} | overrides
    return AlignedModel(model, match_genes(model, source), source.gene_indices, **options)


def get_output_columns(template: Estimator, source: AnnDataSource) -> Array | None:
    """Return the indices in ``var`` of the result's columns, or ``None`` for all features."""
    genes = template._get_output_genes()
    return None if genes is None else source.gene_indices[source.resolve_genes("genes", genes)]


def get_output_shape(template: Estimator, source: AnnDataSource) -> tuple[int, int]:
    """Return the shape of the result."""
    columns = get_output_columns(template, source)
    return source.matrix.shape if columns is None else (source.matrix.shape[0], len(columns))


def fit_estimator(
    template: Estimator, source: AnnDataSource, *, allow_groups: bool = True
) -> BaseCountTransformer:
    """Return a clone of ``template`` that is fitted to the cells of ``source``.

    With ``allow_groups``, named batches are the groups of an imputer without partitioners.
    """
    estimator = template._bind_genes(source.resolve_genes)

    if allow_groups and source.has_named_batches and estimator._is_unpartitioned():
        estimator = PerGroupImputer(estimator)
    rows = np.flatnonzero(source.get_cell_mask())
    estimator._fit_matrix(
        source.gene_matrix.subset(rows), source.batch and source.batch.take(rows), source.count_type
    )
    if n_outliers := np.count_nonzero(~get_transformed_rows(estimator, source)[rows]):
        logging.getLogger("skimpute").warning(
            f"{n_outliers:,} of {len(rows):,} cells are unlike any in the reference, and are left "
            "as observed."
        )
    return cast(BaseCountTransformer, estimator)
