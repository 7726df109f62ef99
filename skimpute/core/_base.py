"""Base class that fits a model on at most ``max_cells`` rows, and applies it in row chunks."""

import copy
import json
import sys
import warnings
from numbers import Integral
from typing import Any, ClassVar, Self

import numpy as np
from sklearn import config_context
from sklearn.base import BaseEstimator, TransformerMixin

from skimpute.batches import BatchLabels, check_batch_memory, encode_batches
from skimpute.core._estimator_model import EstimatorModel, fit_batch_factors
from skimpute.core._held_out_score import compute_held_out_silhouette
from skimpute.core._model import GROUP, Outputs
from skimpute.core._prediction import Prediction
from skimpute.core._training import TrainingData
from skimpute.preprocessing import is_transformed
from skimpute.utils import (
    Array,
    ChunkedMatrix,
    CountsInputMixin,
    Matrix,
    Seed,
    check_number,
    check_shape,
    draw_sample,
    make_rng,
    select_spaced_indices,
    use_threads,
)

_MAX_INSPECTED_ROWS = 200


class BaseCountTransformer(CountsInputMixin, TransformerMixin, BaseEstimator):
    """Holds parameters, and exposes the `FittedModel` in ``model_`` through scikit-learn's API."""

    max_cells: int
    random_state: Seed
    n_jobs: int | None
    verbose: bool
    model_: EstimatorModel

    #: The value of ``--method`` and of ``uns[key]["method"]``.
    _method_name: str
    #: Cells with less than this fraction of the median total are excluded from the fit.
    _min_depth = 0.0

    # With metadata routing enabled, ``batch`` is requested by default.
    __metadata_request__fit: ClassVar[dict[str, bool]] = {"batch": True}
    __metadata_request__transform: ClassVar[dict[str, bool]] = {"batch": True}
    __metadata_request__score: ClassVar[dict[str, bool]] = {"batch": True}

    def check_parameters(self) -> None:
        """Raise on invalid parameters."""
        check_number("max_cells", self.max_cells, 2)
        check_number("n_jobs", self.n_jobs, -1024, optional=True)
        if self.n_jobs == 0:
            raise ValueError("n_jobs=0 is not valid: give a number of threads, or -1 for all.")

    def resolve_genes(self, matrix: ChunkedMatrix, names: Array | None) -> Array | None:
        """Return the indices of the genes that the parameters name, if any."""
        return None

    def _fit_sample(self, data: TrainingData, rng: np.random.Generator) -> EstimatorModel:
        """Return the model of ``data``, without batch factors."""
        raise NotImplementedError

    def describe_outputs(self) -> Outputs:
        """Return what the result will be; any gene parameters must hold indices."""
        return Outputs(preserves_observed=False)

    def _get_fitted_attributes(self, model: Any) -> dict[str, Any]:
        """Return the public attributes that describe ``model``."""
        attributes = {
            "n_features_in_": model.n_features,
            "genes_": model.genes,
            "batch_levels_": model.batch_factors.levels,
        }
        if names := model.training.gene_names:
            attributes["feature_names_in_"] = np.asarray(names[0], object)
        if (cells := model.training.cells) is not None:
            attributes |= {"sample_indices_": cells.indices, "labels_": cells.labels}
        return attributes

    def describe_parameters(self) -> dict[str, Any]:
        """Return the entries of ``uns[key]`` that identify the estimator."""
        return {
            "method": self._method_name,
            "estimator": type(self).__name__,
            "params": json.dumps(self.get_params(), default=_to_json_value),
            "seed": int(self.random_state) if isinstance(self.random_state, Integral) else -1,
        }

    def fit(self, X: Matrix, y: Any = None, *, batch: Any = None) -> Self:
        """Learn from raw counts.

        Parameters
        ----------
        X : array, data frame or sparse matrix of shape (n_cells, n_genes)
            Raw counts; fractional values such as TPM are accepted.
        y : ignored
        batch : array-like of shape (n_cells,) or (n_cells, n_factors), optional
            The sample or condition of each cell; a column of floats with over 10 values is a
            numeric covariate. One model is fitted to all cells, with per-gene factors that keep
            the differences between batches that the raw counts support.

        Returns
        -------
        self
        """
        # The validation records the genes in a copy, since a fit that fails must change nothing.
        validation_copy = copy.copy(self)
        matrix = ChunkedMatrix(check_shape(validation_copy, X, reset=True))
        names = (
            (validation_copy.feature_names_in_.astype(str),)
            if hasattr(validation_copy, "feature_names_in_")
            else ()
        )
        labels = None if batch is None else encode_batches(batch, matrix.shape[0])
        return self.set_model(self.fit_model(matrix, labels, gene_names=names))

    def fit_transform(self, X: Matrix, y: Any = None, *, batch: Any = None) -> Matrix:
        """Return ``fit(X, batch=batch).transform(X, batch=batch)``."""
        return self.fit(X, batch=batch).transform(X, batch=batch)

    def fit_model(
        self,
        matrix: ChunkedMatrix,
        batch: BatchLabels | None = None,
        count_type: str = "auto",
        gene_names: tuple[Array, ...] = (),
    ) -> EstimatorModel:
        """Return the model of ``matrix``, without changing the estimator."""
        self.check_parameters()
        genes = self.resolve_genes(matrix, gene_names[0].astype(object) if gene_names else None)
        if batch is not None:
            check_batch_memory(batch, matrix.shape[1])
        rng = make_rng(self.random_state)
        with (
            use_threads(self.n_jobs),
            config_context(transform_output="default"),
        ):
            strata = None if batch is None else batch.find_strata()
            sample = draw_sample(matrix, self.max_cells, rng, self._min_depth, strata)
            if count_type == "auto" and is_transformed(
                sample.X[select_spaced_indices(len(sample.indices), _MAX_INSPECTED_ROWS)]
            ):
                warnings.warn(
                    f"X looks log-normalised or transformed: its values are fractions of at most "
                    f"{sample.X.data.max():.3g}. {type(self).__name__} needs raw counts.",
                    stacklevel=3,
                )
            if self.verbose:
                print(
                    f"Fitting on {len(sample.indices):,} of {matrix.shape[0]:,} cells",
                    file=sys.stderr,
                )
            data = TrainingData(sample, genes, count_type, gene_names, strata)
            model = self._fit_sample(data, rng)
            return model.replace_batch_factors(fit_batch_factors(model, matrix, batch))

    def set_model(self, model: EstimatorModel) -> Self:
        """Replace all fitted attributes at once by those of ``model``."""
        unfitted = {name: value for name, value in vars(self).items() if not name.endswith("_")}
        # FrozenEstimator finds the requests of its estimator only in this attribute.
        requests = {"_metadata_request": self.get_metadata_routing()}
        self.__dict__ = requests | unfitted | self._get_fitted_attributes(model) | {"model_": model}
        return self

    def score(self, X: Matrix, y: Any = None, *, batch: Any = None) -> float:
        """Return `skimpute.metrics.held_out_silhouette_scorer` on the raw counts ``X``.

        Higher is better, and ``y`` is ignored. A clone is fitted to ``X``, as for any setting.
        """
        check_shape(self, X, reset=False)
        return compute_held_out_silhouette(self, X, batch, 0)

    def predict_groups(self, X: Matrix) -> Array:
        """Return the group label of each cell of the raw counts ``X``."""
        return Prediction(self, X).get_annotation(GROUP)


def _to_json_value(value: Any) -> Any:
    return (
        value.tolist()
        if hasattr(value, "tolist")
        else list(value)
        if isinstance(value, range)
        else repr(value)
    )
