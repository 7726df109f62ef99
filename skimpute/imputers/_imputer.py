"""Wiring shared by both published methods: gene selection, groups and dropout masks."""

import math
import os
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse as sp
from sklearn.base import OneToOneFeatureMixin
from sklearn.utils import gen_batches
from sklearn.utils.validation import check_memory

from skimpute.base import BaseComponent
from skimpute.imputers._base import (
    LOG_TARGET_SUM,
    BaseCountTransformer,
    ChunkResult,
    CountTransformerTags,
)
from skimpute.imputers._cluster_profiles import compute_cluster_fractions
from skimpute.imputers._groups import (
    apply_per_group,
    fit_component,
    is_picklable,
    iter_training_rows,
    predict_labels,
)
from skimpute.imputers._merge import merge_fills
from skimpute.imputers._sub_estimators import PARTITIONER, SubEstimatorMixin
from skimpute.preprocessing import log_normalize, rank_by_vst
from skimpute.utils import (
    CSR,
    Array,
    Estimator,
    Matrix,
    Sample,
    call_detector,
    call_first_values,
    check_labels,
    check_number,
    compute_gene_moments,
    compute_row_totals,
    convert_component_input,
    convert_to_container,
    draw_seed,
    find_fit_parameters,
    get_thread_count,
    has_first_values,
    map_in_threads,
    mask_zeros,
    set_default_n_jobs,
    stack_rows,
    take_columns,
    to_csr,
    to_dense,
)


class NothingFilledWarning(UserWarning):
    """An imputer found no zero that it could fill."""


class Estimate(NamedTuple):
    """Estimated counts of the imputed genes, the mask of entries to fill, and the groups."""

    values: Array
    mask: Array
    groups: Array

    def get_fills(self) -> Array:
        """Return ``values``, set to 0 outside ``mask`` in place."""
        return np.asarray(np.multiply(self.values, self.mask, out=self.values))


class BaseImputer(SubEstimatorMixin, OneToOneFeatureMixin, BaseCountTransformer):
    """An estimator that fills some zeros of chosen genes, and changes nothing else."""

    n_top_genes: int | None
    extra_genes: Sequence[int | str] | None
    memory: Any

    def _get_min_detected(self, n_cells: int) -> int:
        """Return the number of cells that must have a gene for it to be among the top genes."""
        raise NotImplementedError

    def _fit_genes(self, X: CSR, weight: Array, rng: np.random.Generator) -> Array:
        """Fit the components to the imputed genes, and return the cells' final groups."""
        raise NotImplementedError

    def _estimate(self, X: CSR) -> Estimate:
        raise NotImplementedError

    def _check_parameters(self) -> None:
        super()._check_parameters()
        check_number("n_top_genes", self.n_top_genes, 0, optional=True)
        check_memory(self._get_memory_location())
        for slot in self._slots:
            if isinstance(component := self._clone_component(slot, 0), BaseComponent):
                component._check_parameters()
        if self.extra_genes is not None:
            self._resolve_genes("extra_genes")

    def _get_memory_location(self) -> Any:
        return os.fspath(self.memory) if isinstance(self.memory, os.PathLike) else self.memory

    def _cache(self, function: Callable[..., Any]) -> Any:
        return (
            function
            if self.memory is None
            else check_memory(self._get_memory_location()).cache(function)
        )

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
        is_cached = self.memory is not None and is_picklable(component)
        fitted = (self._cache(fit_component) if is_cached else fit_component)(
            component, X, keywords
        )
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
        threads_per_row = get_thread_count(self.n_jobs) / sum(len(rows) for rows, _ in tasks)

        def fit_task(group: int) -> Any:
            # A group with most of the cells would otherwise leave the other threads idle.
            with set_default_n_jobs(max(math.ceil(threads_per_row * len(tasks[group][0])), 1)):
                return fit_group(*tasks[group])

        results = list(map_in_threads(fit_task, order, self.n_jobs, len(tasks)))
        return [results[index] for index in np.argsort(order)]

    def _select_genes(self, sample: Sample) -> Array:
        """Return the indices of the top genes of a sample, most variable first."""
        if self.n_top_genes is None:
            return np.flatnonzero(compute_gene_moments(sample.X).detected)
        if self.n_top_genes == 0:
            return np.arange(0)
        ranked = self._cache(rank_by_vst)(
            sample.X, sample.weight, self._get_min_detected(sample.X.shape[0])
        )
        return ranked[: self.n_top_genes]

    def _fit_sample(self, sample: Sample, rng: np.random.Generator) -> Array:
        genes = self._select_genes(sample)
        if self.extra_genes is not None:
            extra = self._resolve_genes("extra_genes")
            genes = np.concatenate([genes, extra[~np.isin(extra, genes)]])
        X = take_columns(sample.X, genes)
        is_nonempty = compute_row_totals(X) > 0
        self.genes_ = genes if is_nonempty.any() else genes[:0]
        self.labels_ = np.full(X.shape[0], -1)
        if is_nonempty.any():
            X = X if is_nonempty.all() else X[is_nonempty]
            self._expressed = compute_gene_moments(X).detected > 0
            self.labels_[is_nonempty] = self._fit_genes(X, sample.weight[is_nonempty], rng)
        self.idle_reason_ = self._diagnose_no_imputation(X)
        if self.idle_reason_:
            message = f"Nothing was filled: {self.idle_reason_}."
            warnings.warn(message, NothingFilledWarning, stacklevel=4)
        return self.labels_

    def _diagnose_no_imputation(self, X: CSR) -> str | None:
        if len(self.genes_) == 0:
            return "no gene is seen in enough cells; set n_top_genes=None or name extra_genes"
        if X.nnz == X.shape[0] * self._expressed.sum():
            return "the imputed genes have no zeros, other than genes that are zero everywhere"
        has_dropouts = False
        for row_slice in gen_batches(X.shape[0], 32):
            if (self._estimate(X[row_slice]).get_fills() > 0)[X[row_slice].toarray() == 0].any():
                return None
            has_dropouts |= bool(
                self._detect(X[row_slice], predict_labels(self.partitioner_, X[row_slice]))[0].any()
            )
        if has_dropouts:
            return "neither the detector nor the smoother gave the dropouts a value above zero"
        return "the detector classified every zero as a true zero"

    def _fit_detectors(self, X: CSR, weight: Array, rng: np.random.Generator) -> Array:
        """Partition the cells and fit a detector to each group; return the groups."""
        self.partitioner_ = self._fit_slot("partitioner", X, draw_seed(rng))
        labels = np.asarray(self.partitioner_.labels_, np.int64)
        self.detectors_ = self._fit_groups(
            lambda rows, seed: self._fit_slot("detector", X[rows], seed),
            labels,
            weight,
            rng,
        )
        return np.asarray(labels)

    def _detect(self, X: CSR, labels: Array) -> tuple[Array, Matrix]:
        """Return the dropout mask, and ``X``: dense and with the first values, if there are any."""
        mask = mask_zeros(X, self._expressed)
        mask &= apply_per_group(self.detectors_, call_detector, X, labels)
        if not has_first_values(self.detectors_[0]):
            return mask, X
        counts = to_dense(X)
        first = apply_per_group(self.detectors_, call_first_values, counts, labels)
        counts += np.maximum(first, 0) * mask
        return mask, counts

    def _predict_expected(self, chunk: CSR) -> tuple[CSR, Array, Array]:
        X = self._take_imputed_genes(chunk)
        values, _, groups = self._estimate(X)
        return X, values, groups

    def _predict_unbiased(self, chunk: CSR) -> tuple[CSR, Array, Array]:
        # A smoother of log values underestimates counts, so the groups' profiles are used.
        X = self._take_imputed_genes(chunk)
        groups = np.maximum(self._predict_chunk_labels(chunk), 0)
        expected = compute_cluster_fractions(self._profiles.sums[:, self.genes_])[groups]
        return X, expected * to_dense(compute_row_totals(X))[:, None], groups

    def _impute_chunk(
        self, chunk: CSR, batch_codes: Array | None, extra_layers: Sequence[str]
    ) -> ChunkResult:
        values, groups = chunk.copy(), np.full(chunk.shape[0], -1)
        if len(self.genes_):
            X = self._take_imputed_genes(chunk)
            estimate, is_empty = self._estimate(X), np.diff(X.indptr) == 0
            fills = estimate.get_fills()
            fills[is_empty] = 0
            if batch_codes is not None:
                self._batch_factors.apply(fills, batch_codes, estimate.groups)
            values = merge_fills(chunk, self.genes_, fills)
            groups = np.where(is_empty, -1, estimate.groups)
        return ChunkResult(
            values, groups, {name: log_normalize(values, LOG_TARGET_SUM) for name in extra_layers}
        )

    def _stack_chunks(
        self, function: Callable[[CSR, slice], CSR], X: Matrix, dtype: Any = None
    ) -> Matrix:
        """Concatenate the CSR results of ``function``: sparse if ``X`` is, else an array."""
        matrix = self._check_transform_input(X)
        chunks = self._map_chunks(function, matrix)
        stacked = stack_rows(
            chunks, matrix.shape, dtype or matrix.get_exact_dtype(), sparse=sp.issparse(X)
        )
        return convert_to_container(stacked, X) if sp.issparse(X) else stacked

    def _label_chunk(self, chunk: CSR) -> Array:
        if len(self.genes_) == 0:
            return np.full(chunk.shape[0], -1)
        X = self._take_imputed_genes(chunk)
        return np.where(np.diff(X.indptr) == 0, -1, self._predict_final_groups(X))

    def _predict_final_groups(self, X: CSR) -> Array:
        return np.asarray(predict_labels(self.partitioner_, X))

    def _take_imputed_genes(self, chunk: CSR) -> CSR:
        return to_csr(take_columns(chunk, self.genes_))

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
        get_codes = self._encode_transform_batch(batch, X)
        return self._stack_chunks(
            lambda chunk, rows: self._transform_chunk(chunk, get_codes(rows)).values, X
        )

    def filled_mask(self, X: Matrix) -> Matrix:
        """Return a boolean matrix, sparse if ``X`` is, of the entries that `transform` fills."""
        return self._stack_chunks(
            lambda chunk, _: self._transform_chunk(chunk).values != chunk, X, bool
        )

    def get_imputed_genes(self, input_features: Any = None) -> Array:
        """Return the names of the genes whose zeros may be filled; ``genes_`` has the indices."""
        return np.asarray(self.get_feature_names_out(input_features)[self.genes_])

    def __sklearn_tags__(self) -> CountTransformerTags:
        tags = super().__sklearn_tags__()
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags
