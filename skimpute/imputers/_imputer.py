"""Wiring shared by both published methods: gene selection, groups and dropout masks."""

import os
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import scipy.sparse as sp
from sklearn.base import OneToOneFeatureMixin
from sklearn.utils import Tags, gen_batches
from sklearn.utils.validation import check_memory

from skimpute.base import BaseComponent
from skimpute.core import (
    MAIN_LAYER,
    BaseCountTransformer,
    Outputs,
    Prediction,
    TrainingData,
    summarize_training,
)
from skimpute.imputers._cache import call_cached
from skimpute.imputers._groups import (
    fit_component,
    iter_training_rows,
)
from skimpute.imputers._guard import fit_neighbor_guard
from skimpute.imputers._model import Detection, ImputerModel, Stages
from skimpute.imputers._sub_estimators import PARTITIONER, SubEstimatorMixin
from skimpute.preprocessing import rank_by_vst
from skimpute.utils import (
    CSR,
    Array,
    ChunkedMatrix,
    Estimator,
    Matrix,
    Sample,
    check_labels,
    check_number,
    compute_gene_moments,
    compute_row_totals,
    convert_component_input,
    convert_to_container,
    draw_seed,
    find_fit_parameters,
    map_in_threads,
    resolve_gene_indices,
    stack_rows,
    take_columns,
)


class NothingFilledWarning(UserWarning):
    """An imputer found no zero that it could fill."""


class BaseImputer(SubEstimatorMixin, OneToOneFeatureMixin, BaseCountTransformer):
    """An estimator that fills some zeros of chosen genes, and changes nothing else."""

    n_top_genes: int | None
    extra_genes: Sequence[int | str] | None
    memory: Any
    min_neighbor_fraction: float
    model_: ImputerModel

    def _get_min_detected(self, n_cells: int) -> int:
        """Return the number of cells that must have a gene for it to be among the top genes."""
        raise NotImplementedError

    def _fit_stages(self, X: CSR, weight: Array, rng: np.random.Generator) -> tuple[Stages, Array]:
        """Fit the components to the imputed genes; return them and the cells' final groups."""
        raise NotImplementedError

    def check_parameters(self) -> None:
        """Raise on invalid parameters, of the components too."""
        super().check_parameters()
        check_number("n_top_genes", self.n_top_genes, 0, optional=True)
        check_number("min_neighbor_fraction", self.min_neighbor_fraction, 0, 1, integer=False)
        self._get_memory()
        for slot in self._slots:
            if isinstance(component := self._clone_component(slot, 0), BaseComponent):
                component.check_parameters()

    def resolve_genes(self, matrix: ChunkedMatrix, names: Array | None) -> Array | None:
        """Return the indices of ``extra_genes``, if any."""
        if self.extra_genes is None:
            return None
        return resolve_gene_indices("extra_genes", self.extra_genes, matrix.shape[1], names)

    def _get_memory(self) -> Any:
        location = os.fspath(self.memory) if isinstance(self.memory, os.PathLike) else self.memory
        return None if location is None else check_memory(location)

    def _fit_slot(self, slot: str, X: Matrix, seed: int, **options: Any) -> Estimator:
        """Fit a seeded clone of a slot's component, with those ``options`` that it takes."""
        component = self._clone_component(slot, seed)
        keywords = {
            keyword: value
            for name, value in options.items()
            if value is not None
            for keyword in find_fit_parameters(component, name)
        }
        if self._slots[slot][0] is not PARTITIONER:
            X = convert_component_input(component, X)
        fitted = call_cached(self._get_memory(), fit_component, component, X, keywords)
        if self._slots[slot][0] is PARTITIONER:
            check_labels(fitted, "labels_", getattr(fitted, "labels_", None), X.shape[0])
        return fitted

    def _fit_groups(
        self,
        fit_group: Callable[[Array, int], Any],
        labels: Array,
        weight: Array,
        rng: np.random.Generator,
    ) -> list[Any]:
        """Return ``fit_group(rows, seed)`` for each group, computed in threads."""
        tasks = [(rows, draw_seed(rng)) for rows in iter_training_rows(labels, weight, rng)]
        order = np.argsort([-len(rows) for rows, _ in tasks], kind="stable")
        results = list(map_in_threads(lambda group: fit_group(*tasks[group]), order))
        return [results[index] for index in np.argsort(order)]

    def select_genes(self, sample: Sample) -> Array:
        """Return the indices of the top genes of a sample, most variable first."""
        if self.n_top_genes is None:
            return np.flatnonzero(compute_gene_moments(sample.X).detected)
        if self.n_top_genes == 0:
            return np.arange(0)
        ranked = call_cached(
            self._get_memory(),
            rank_by_vst,
            sample.X,
            sample.weight,
            self._get_min_detected(sample.X.shape[0]),
        )
        return ranked[: self.n_top_genes]

    def _fit_sample(self, data: TrainingData, rng: np.random.Generator) -> ImputerModel:
        sample, genes = data.sample, data.named_genes
        top = self.select_genes(sample)
        genes = top if genes is None else np.concatenate([top, genes[~np.isin(genes, top)]])
        X = take_columns(sample.X, genes)
        is_nonempty, labels = compute_row_totals(X) > 0, np.full(X.shape[0], -1)
        stages = guard = None
        if is_nonempty.any():
            X = X if is_nonempty.all() else X[is_nonempty]
            stages, labels[is_nonempty] = self._fit_stages(X, sample.weight[is_nonempty], rng)
            if self.min_neighbor_fraction:
                guard = fit_neighbor_guard(X, self.min_neighbor_fraction, draw_seed(rng))
        if idle_reason := _diagnose_no_imputation(stages, X):
            warnings.warn(f"Nothing was filled: {idle_reason}.", NothingFilledWarning, stacklevel=4)
        return ImputerModel(
            n_features=sample.X.shape[1],
            training=summarize_training(data, labels),
            genes=genes if stages else genes[:0],
            stages=stages,
            guard=guard,
            idle_reason=idle_reason,
        )

    def describe_outputs(self) -> Outputs:
        """Return what the result will be."""
        return Outputs(preserves_observed=True)

    def _get_fitted_attributes(self, model: ImputerModel) -> dict[str, Any]:
        components = model.stages.get_attributes() if model.stages else {}
        return (
            super()._get_fitted_attributes(model) | components | {"idle_reason_": model.idle_reason}
        )

    def _fit_detection(
        self, X: CSR, weight: Array, rng: np.random.Generator
    ) -> tuple[Detection, Array]:
        """Partition the cells and fit a detector to each group; also return the groups."""
        partitioner = self._fit_slot("partitioner", X, draw_seed(rng))
        labels = np.asarray(partitioner.labels_, np.int64)
        detectors = self._fit_groups(
            lambda rows, seed: self._fit_slot("detector", X[rows], seed), labels, weight, rng
        )
        return Detection(partitioner, detectors, compute_gene_moments(X).detected > 0), labels

    def _stack_chunks(
        self,
        function: Callable[..., CSR],
        X: Matrix,
        batch: Any = False,
        dtype: Any = None,
        layers: Sequence[str] = (MAIN_LAYER,),
    ) -> Matrix:
        """Concatenate ``function(chunk, *layers)`` over the chunks; sparse if ``X`` is."""
        matrix = (prediction := Prediction(self, X, batch)).matrix
        chunks = prediction.map(
            lambda chunk, _, result: function(chunk, *result.layers.values()), layers
        )
        stacked = stack_rows(
            chunks, matrix.shape, dtype or matrix.get_exact_dtype(), sparse=sp.issparse(X)
        )
        return convert_to_container(stacked, X) if sp.issparse(X) else stacked

    def transform(self, X: Matrix, *, batch: Any = None) -> Matrix:
        """Fill the dropouts of each cell, from that cell, its batch and the fitted state alone.

        Parameters
        ----------
        X : array, data frame or sparse matrix of shape (n_cells, n_genes)
            Raw counts.
        batch : array-like of shape (n_cells,) or (n_cells, n_factors), optional
            As in `fit`.

        Returns
        -------
        array or CSR matrix of shape (n_cells, n_genes)
            Counts, sparse if ``X`` is. The dtype is float32, unless the observed values need
            float64.
        """
        return self._stack_chunks(lambda _, imputed: imputed, X, batch)

    def filled_mask(self, X: Matrix) -> Matrix:
        """Return a boolean matrix, sparse if ``X`` is, of the entries that `transform` fills."""
        return self._stack_chunks(lambda chunk, imputed: imputed != chunk, X, dtype=bool)

    def get_imputed_genes(self, input_features: Any = None) -> Array:
        """Return the names of the genes whose zeros may be filled; ``genes_`` has the indices."""
        return np.asarray(self.get_feature_names_out(input_features)[self.genes_])

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags


def _diagnose_no_imputation(stages: Stages | None, X: CSR) -> str | None:
    if stages is None:
        return "no gene is seen in enough cells; set n_top_genes=None or name extra_genes"
    if X.nnz == X.shape[0] * stages.detection.expressed.sum():
        return "the imputed genes have no zeros, other than genes that are zero everywhere"
    has_dropouts = False
    for rows in gen_batches(X.shape[0], 32):
        if (stages.estimate(X[rows]).get_fills() > 0)[X[rows].toarray() == 0].any():
            return None
        has_dropouts |= bool(stages.detection.detect(X[rows])[0].any())
    if has_dropouts:
        return "neither the detector nor the smoother gave the dropouts a value above zero"
    return "the detector classified every zero as a true zero"
