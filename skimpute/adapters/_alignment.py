"""Wrappers that present a fitted model with the columns of a new sample."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import scipy.sparse as sp

from skimpute.adapters._comparison import OUTLIER, ReferenceGroups
from skimpute.core import (
    GROUP,
    MAIN_LAYER,
    ChunkResult,
    Diagnostics,
    EstimatorModel,
    FittedModel,
    Layer,
    Outputs,
    build_chunk_result,
)
from skimpute.utils import (
    CSR,
    Array,
    compute_row_totals,
    overwrite_entries,
    safe_divide,
    sparse_dense_matmul,
    take_columns,
    to_csr,
    to_dense,
    to_fractions,
)


class GeneAlignment:
    """Converts a sample's rows to a model's genes.

    ``columns`` holds the sample's column of each of the model's genes, or -1 if it lacks the gene.
    """

    def __init__(self, model: EstimatorModel, columns: Array) -> None:
        self.columns, profiles = columns, model.training.cluster_profiles
        self.matched, self._missing = np.flatnonzero(columns >= 0), np.flatnonzero(columns < 0)
        #: The matched genes that the model has counts of.
        self.expressed_gene_indices = self.matched[profiles[:, self.matched].any(axis=0)]
        sums = profiles[:, self.expressed_gene_indices]
        self._log_fractions = to_dense(np.log(to_fractions(sums).T + 1e-12))
        self._missing_ratios = to_dense(
            safe_divide(profiles[:, self._missing], sums.sum(axis=1, keepdims=True))
        )

    def map_genes(self, genes: Array) -> Array:
        """Return the sample's columns of those of the model's ``genes`` that it has."""
        return np.asarray(self.columns[genes][self.columns[genes] >= 0])

    def map_values(self, values: Array, default: Array) -> Array:
        """Return a copy of ``default``, with ``values`` of the model's genes at their columns."""
        out = default.astype(values.dtype)
        out[..., self.columns[self.matched]] = values.take(self.matched, axis=-1)
        return out

    def complete_rows(self, chunk: CSR) -> CSR:
        """Return the rows with the model's genes; a missing one gets its expected count.

        That is its count in the row's most likely cluster.
        """
        observed = take_columns(chunk, self.columns[self.matched])
        if len(self._missing) == 0:
            return observed
        counts = to_csr(take_columns(chunk, self.columns[self.expressed_gene_indices]))
        clusters = sparse_dense_matmul(counts, self._log_fractions).argmax(axis=1)
        expected = to_csr(
            self._missing_ratios[clusters] * to_dense(compute_row_totals(counts))[:, None]
        )
        order = np.argsort(np.concatenate([self.matched, self._missing]))
        return to_csr(
            take_columns(sp.hstack([observed, expected], format="csr"), order), chunk.dtype
        )


@dataclass(frozen=True, eq=False, kw_only=True)
class AlignedModel(FittedModel):
    """Genes that ``model`` lacks are returned as observed, and so are the cells of ``outliers``."""

    model: EstimatorModel
    alignment: GeneAlignment
    outliers: ReferenceGroups | None = None

    @property
    def outputs(self) -> Outputs:
        return self.model.outputs

    @property
    def chunk_size(self) -> int:
        return self.model.chunk_size

    def _transform(
        self, chunk: CSR, batch_codes: Array | None, layers: Sequence[Layer]
    ) -> ChunkResult:
        if batch_codes is None:
            batch_codes = np.zeros((chunk.shape[0], 1), np.int32)
        completed, matched = self.alignment.complete_rows(chunk), self.alignment.matched
        result = self.model.transform_chunk(completed, batch_codes, [MAIN_LAYER] * bool(layers))
        is_outlier = np.zeros(chunk.shape[0], bool)
        if self.outliers is not None:
            is_outlier = self.outliers.is_outlier[self.outliers.predict(to_csr(chunk))]
        annotations = {
            GROUP: np.where(is_outlier, -1, result.annotations[GROUP]),
            OUTLIER: is_outlier,
        }
        if not layers:
            return ChunkResult({}, annotations)
        values = result.layers[MAIN_LAYER][rows := np.flatnonzero(~is_outlier)]
        values = take_columns(values, matched) if sp.issparse(values) else values[:, matched]
        values = overwrite_entries(chunk, rows, self.alignment.columns[matched], values)
        return build_chunk_result(values, annotations, layers)

    @property
    def diagnostics(self) -> Diagnostics:
        return Diagnostics(n_matched_genes=len(self.alignment.matched))
