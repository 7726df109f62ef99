"""What an imputation will write, which is checked before its model is fitted."""

import logging
import warnings
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, cast

import numpy as np
import scipy.sparse as sp
from sklearn.base import clone
from sklearn.utils.validation import check_is_fitted

from skimpute._anndata._audit import warn_of_leaks
from skimpute._anndata._estimator import find_frozen_model
from skimpute._anndata._gene_matching import list_gene_names, match_genes
from skimpute._anndata._source import AnnDataSource
from skimpute.adapters import adapt_reference, fit_per_group
from skimpute.core import BaseCountTransformer, FittedModel, Outputs
from skimpute.denoiser import StackingDenoiser
from skimpute.imputers import BaseImputer
from skimpute.utils import Array, Estimator, Matrix, ParameterTypeError, to_csr


class LayerFormat(NamedTuple):
    """How one layer of a result is stored."""

    dtype: np.dtype
    is_sparse: bool

    def convert(self, values: Any) -> Matrix:
        """Return CSR or dense ``values`` in this format."""
        if self.is_sparse:
            return to_csr(values, self.dtype)
        return (values.toarray() if sp.issparse(values) else values).astype(self.dtype, copy=False)


class ImputationPlan(NamedTuple):
    """An estimator's description, and the function that fits its model to a source."""

    #: Gives the parameters in ``uns``, the threads and the verbosity.
    estimator: BaseCountTransformer
    outputs: Outputs
    fit: Callable[[], FittedModel]

    @property
    def slot(self) -> str:
        """The slot of the AnnData that gets the result."""
        return "layers" if self.outputs.columns is None else "obsm"

    def get_columns(self, source: AnnDataSource) -> Array | None:
        """Return the indices in ``var`` of the result's columns, or ``None`` for all features."""
        return None if self.outputs.columns is None else source.gene_indices[self.outputs.columns]

    def get_shape(self, source: AnnDataSource) -> tuple[int, int]:
        """Return the shape of the result."""
        columns = self.outputs.columns
        return source.matrix.shape if columns is None else (source.matrix.shape[0], len(columns))

    def get_formats(
        self, source: AnnDataSource, layer_names: Mapping[str, str], *, sparse: bool = True
    ) -> dict[str, LayerFormat]:
        """Return the format of each stored layer; an imputer's result is CSR only if ``sparse``."""
        is_exact = self.outputs.preserves_observed
        main = LayerFormat(
            source.matrix.get_exact_dtype() if is_exact else np.dtype(np.float32),
            is_exact and sparse,
        )
        # A result with selected genes is a data frame.
        # AnnData.to_df fails for sparse booleans in anndata 0.14.
        is_layer = self.outputs.columns is None
        calls = LayerFormat(np.dtype(np.uint8 if is_layer else bool), is_layer)
        return {
            stored: calls if name == "detected" else main for name, stored in layer_names.items()
        }


def bind_genes(estimator: Estimator, source: AnnDataSource) -> BaseCountTransformer:
    """Return a clone whose gene parameters hold column indices of ``source.gene_matrix``."""
    named = {name: getattr(estimator, name, None) for name in ("genes", "extra_genes")}
    indices = {
        name: source.resolve_genes(name, genes)
        for name, genes in named.items()
        if genes is not None
    }
    bound = cast(BaseCountTransformer, clone(estimator).set_params(**indices))
    if isinstance(bound, StackingDenoiser) and bound.n_top_genes is not None:
        bound.check_parameters()
        bound.set_params(genes=bound.resolve_genes(source.get_cells()[0], None), n_top_genes=None)
    return bound


def plan_fit(unfitted_estimator: Estimator, source: AnnDataSource) -> ImputationPlan:
    """Plan a fit to ``source``. Named batches are the groups of an imputer without partitioners."""
    estimator = bind_genes(unfitted_estimator, source)

    def fit_model() -> FittedModel:
        matrix, batch = source.get_cells()
        if (
            batch
            and source.has_named_batches
            and isinstance(estimator, BaseImputer)
            and estimator.is_unpartitioned()
        ):
            model: FittedModel = fit_per_group(estimator, matrix, batch, source.count_type)
        else:
            names = tuple(list_gene_names(source))
            model = estimator.fit_model(matrix, batch, source.count_type, names)
        warn_of_leaks(estimator, model, source)
        return model

    return ImputationPlan(unfitted_estimator, estimator.describe_outputs(), fit_model)


def plan_reference(
    estimator: Estimator, source: AnnDataSource, *, is_frozen: bool = False
) -> ImputationPlan:
    """Plan the use of a fitted ``estimator`` for ``source``."""
    if (frozen := find_frozen_model(estimator)) is not None:
        estimator, is_frozen = frozen, True
    if not isinstance(estimator, BaseCountTransformer):
        raise ParameterTypeError(
            f"model={estimator!r} is not valid: give the result of skimpute.fit or "
            f"skimpute.load_model."
        )
    check_is_fitted(estimator)
    model = estimator.model_
    if model.training.count_type not in ("auto", source.count_type):
        warnings.warn(
            f"The model was fitted to count_type={model.training.count_type!r}, but the sample has "
            f"{source.count_type!r}.",
            stacklevel=3,
        )
    columns, outputs = match_genes(model, source), model.outputs
    if outputs.columns is not None:
        outputs = outputs._replace(columns=columns[outputs.columns][columns[outputs.columns] >= 0])
        if not (columns[model.genes] >= 0).any():
            raise ValueError(
                f"The sample has none of the model's output genes, genes={estimator.genes!r}."
            )

    def fit_model() -> FittedModel:
        adapted = adapt_reference(
            estimator, columns, *source.get_cells(), source.count_type, is_frozen=is_frozen
        )
        if verdict := adapted.diagnostics.verdict:
            logging.getLogger("skimpute").warning(verdict)
        return adapted

    return ImputationPlan(estimator, outputs, fit_model)
