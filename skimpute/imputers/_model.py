"""The immutable result of a fit, on which everything above this package depends."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self, cast

import numpy as np
import scipy.sparse as sp
from sklearn import config_context

from skimpute.imputers.batches._estimation import estimate_batch_factors
from skimpute.imputers.batches._factors import BatchFactors
from skimpute.imputers.batches._labels import BatchLabels
from skimpute.imputers.batches._sums import Predictor
from skimpute.preprocessing import log_normalize
from skimpute.utils import (
    CSR,
    Array,
    ChunkedMatrix,
    Matrix,
    Sample,
    State,
    compute_group_sums,
    compute_row_totals,
    from_state,
    hash_rows,
    register_state,
    safe_divide,
    select_top_indices,
    to_csr,
    to_dense,
    to_state,
    use_threads,
)

#: The key of the imputed counts among the layers of a result.
MAIN_LAYER = ""
#: The cell total of the ``log1p`` layer.
LOG_TARGET_SUM = 1e4
#: The keys of `ChunkResult.annotations` that hold the group labels and the coordinates.
GROUP, EMBEDDING = "group", "embedding"
#: Dense entries per chunk. The allocator reuses arrays below 32 MB, and maps larger ones anew.
_CHUNK_ENTRIES = 8 * 10**6
#: Molecules of the overall profile that are added to each cluster, about five cells' worth.
_PRIOR_MOLECULES = 10_000
#: Clusters are compared on their most abundant genes, whose fractions have the least noise.
_N_TREE_GENES = 1000


class Outputs(NamedTuple):
    """What callers need to know to store a result."""

    #: Whether only zeros change, so that the result is CSR. If not, it is dense float32.
    preserves_observed: bool
    #: The names that ``extra_layers`` accepts.
    extra_layers: tuple[str, ...]
    #: The input column of each output column, or ``None`` for all.
    columns: Array | None = None


class ChunkResult(NamedTuple):
    """The transformed rows of one chunk."""

    #: `MAIN_LAYER` and the requested extra layers.
    layers: dict[str, Matrix]
    #: Arrays with one row per cell: `GROUP`, which is -1 for an empty cell, and any others.
    annotations: dict[str, Array]


@dataclass(frozen=True, eq=False, kw_only=True)
class FittedModel(ABC):
    """Maps chunks of counts to results, each row on its own and in the calling thread."""

    n_features: int
    #: The indices of the genes whose values can change.
    genes: Array

    @property
    @abstractmethod
    def outputs(self) -> Outputs:
        """The description of the result."""

    @property
    def chunk_size(self) -> int:
        """The preferred number of rows for `transform_chunk`."""
        return int(np.clip(_CHUNK_ENTRIES // max(len(self.genes), 1), 32, 1024))

    @abstractmethod
    def _transform(
        self, chunk: CSR, batch_codes: Array | None, extra_layers: Sequence[str]
    ) -> ChunkResult:
        """Return the result of `transform_chunk`."""

    @abstractmethod
    def _annotate(self, chunk: CSR, batch_codes: Array | None) -> dict[str, Array]:
        """Return the result of `annotate_chunk`."""

    @contextmanager
    def check_chunk(self, chunk: CSR) -> Iterator[None]:
        """Reject another width, and make components return arrays and use one thread."""
        if chunk.shape[1] != self.n_features:
            raise ValueError(f"X has {chunk.shape[1]} genes, but the model has {self.n_features}.")
        with config_context(transform_output="default"), use_threads(1):
            yield

    def transform_chunk(
        self, chunk: CSR, batch_codes: Array | None = None, extra_layers: Sequence[str] = ()
    ) -> ChunkResult:
        """Transform validated CSR rows."""
        with self.check_chunk(chunk):
            return self._transform(chunk, batch_codes, extra_layers)

    def annotate_chunk(self, chunk: CSR, batch_codes: Array | None = None) -> dict[str, Array]:
        """Return only the annotations of `transform_chunk`, which takes less time."""
        with self.check_chunk(chunk):
            return self._annotate(to_csr(chunk), batch_codes)

    def predict_labels(self, chunk: CSR, batch_codes: Array | None = None) -> Array:
        """Return the group label of each row."""
        return self.annotate_chunk(chunk, batch_codes)[GROUP]

    def format_label(self, label: int) -> str:
        """Return the category of a group label in ``obs``."""
        return str(label)

    def annotate_genes(self) -> dict[str, Array]:
        """Return further columns of ``var``, by the suffix of their name."""
        return {}

    def describe_fit(self) -> dict[str, Any]:
        """Return the method-specific entries of ``uns``."""
        return {}

    def to_state(self, revealed: set[str] | None = None) -> State:
        """Return the plain state, and add to ``revealed`` what it holds of single cells."""
        return cast(State, to_state(self, revealed))

    @classmethod
    def from_state(cls, state: State) -> Self:
        """Return the model of a plain state of any earlier schema version."""
        if not isinstance(model := from_state(state), cls):
            raise ValueError(f"The state holds a {type(model).__name__}, not a {cls.__name__}.")
        return model


@register_state(
    "training_cells",
    {"indices": "cells", "hashes": "cells", "labels": "cells"},
    reveals="the row number, group and hash of each training cell",
)
class TrainingCells(NamedTuple):
    """The cells that a model was fitted to."""

    indices: Array
    hashes: Array
    labels: Array


#: The shapes of the fields that every `SampleModel` stores.
SAMPLE_MODEL_FIELDS = {
    "n_features": "=features",
    "genes": "genes < features",
    "cluster_sums": "_ features",
    "gene_names": "features",
}


@dataclass(frozen=True, eq=False, kw_only=True)
class SampleModel(FittedModel):
    """The model of one estimator's fit to a sample of cells."""

    n_cells: int
    #: Shape (n_clusters, n_features), from `describe_sample`.
    cluster_sums: Array
    training_cells: TrainingCells | None
    count_type: str = "auto"
    #: Each known naming of the input genes, such as symbols and Ensembl IDs.
    gene_names: tuple[Array, ...] = ()
    batch_factors: BatchFactors = field(default_factory=lambda: BatchFactors([], []))

    @abstractmethod
    def _predict_expected(self, chunk: CSR) -> tuple[CSR, Array, Array]:
        """Return the result of `predict_expected`."""

    def predict_expected(self, chunk: CSR) -> tuple[CSR, Array, Array]:
        """Return the modelled genes' counts, estimates without batch factors, and clusters."""
        with self.check_chunk(chunk):
            return self._predict_expected(to_csr(chunk))

    def get_cluster_coordinates(self) -> Array:
        """Return one point per cluster; its Ward tree defines cell-type-specific batch effects."""
        fractions = compute_cluster_fractions(self.cluster_sums)
        return np.asarray(
            np.sqrt(fractions[:, select_top_indices(fractions.mean(axis=0), _N_TREE_GENES)])
        )

    def fit_batch_factors(
        self,
        matrix: ChunkedMatrix,
        batch: BatchLabels | None,
        predict: Predictor | None = None,
        *,
        relative: bool = True,
    ) -> Self:
        """Return this model with factors for ``batch``, against ``predict`` if it is given."""
        factors = BatchFactors([] if batch is None else batch.levels, [])
        if batch is not None and len(self.genes) and (batch.codes.any() or not relative):
            factors = estimate_batch_factors(
                matrix,
                batch,
                predict or self.predict_expected,
                self.get_cluster_coordinates(),
                self.chunk_size,
                relative=relative,
            )
        return replace(self, batch_factors=factors)

    def remove_training_data(self) -> Self:
        """Return this model without `training_cells`, batch labels and batch factors."""
        levels = [np.zeros(0, str) for _ in self.batch_factors.levels]
        return replace(self, training_cells=None, batch_factors=BatchFactors(levels, []))

    def get_attributes(self) -> dict[str, Any]:
        """Return the fitted attributes of the model's estimator."""
        attributes = {
            "n_features_in_": self.n_features,
            "genes_": self.genes,
            "batch_levels_": self.batch_factors.levels,
        }
        if self.gene_names:
            attributes["feature_names_in_"] = np.asarray(self.gene_names[0], object)
        if (cells := self.training_cells) is not None:
            attributes |= {"sample_indices_": cells.indices, "labels_": cells.labels}
        return attributes


def describe_sample(sample: Sample, groups: Array, clusters: Array) -> dict[str, Any]:
    """Return the fields of a `SampleModel` that follow from its sample and the cells' labels.

    Each cluster's gene sums get pseudo-molecules of the overall profile.
    """
    clusters = np.maximum(clusters, 0)
    sums = compute_group_sums(sample.X, clusters, clusters.max() + 1)
    return {
        "n_features": sample.X.shape[1],
        "n_cells": sample.X.shape[0],
        "cluster_sums": to_dense(
            sums + sums.sum(axis=0) * min(_PRIOR_MOLECULES / sums.sum(), 1 / len(sums))
        ),
        "training_cells": TrainingCells(sample.indices, hash_rows(sample.X), groups),
    }


def compute_cluster_fractions(sums: Array) -> Array:
    """Return each gene's fraction of each cluster's ``sums``."""
    return to_dense(safe_divide(sums, sums.sum(axis=1, keepdims=True)))


def build_chunk_result(
    values: Matrix, annotations: dict[str, Array], extra_layers: Sequence[str]
) -> ChunkResult:
    """Return the result of a model whose only extra layer is ``log1p``."""
    logs = {name: log_normalize(values, LOG_TARGET_SUM) for name in extra_layers}
    return ChunkResult({MAIN_LAYER: values, **logs}, annotations)


def compute_default_layer(name: str, observed: CSR, gene_counts: CSR) -> CSR:
    """Return a layer's values for the entries that are not imputed."""
    if name == "log1p":
        return log_normalize(observed, LOG_TARGET_SUM, compute_row_totals(gene_counts))
    if name == "detected":
        return observed.astype(bool)
    return sp.csr_matrix(observed.shape, dtype=observed.dtype) if name == "std" else observed
