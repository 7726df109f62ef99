"""Wrappers that present a fitted model with the columns of a new sample."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import scipy.sparse as sp

from skimpute.imputers._model import (
    GROUP,
    MAIN_LAYER,
    ChunkResult,
    FittedModel,
    Outputs,
    SampleModel,
    build_chunk_result,
    compute_cluster_fractions,
)
from skimpute.imputers.reference._comparison import OUTLIER, ReferenceGroups
from skimpute.imputers.stacking._model import DenoiserModel
from skimpute.imputers.stacking._uncertainty import Posterior, PosteriorModel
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
)


class GeneAlignment:
    """Converts a sample's rows to a model's genes.

    ``columns`` holds the sample's column of each of the model's genes, or -1 if it lacks the gene.
    """

    def __init__(self, model: SampleModel, columns: Array) -> None:
        self.columns = columns
        self.matched, self._missing = np.flatnonzero(columns >= 0), np.flatnonzero(columns < 0)
        #: The matched genes that the model has counts of.
        self.known = self.matched[model.cluster_sums[:, self.matched].any(axis=0)]
        sums = model.cluster_sums[:, self.known]
        self._log_fractions = to_dense(np.log(compute_cluster_fractions(sums).T + 1e-12))
        self._missing_ratios = to_dense(
            safe_divide(model.cluster_sums[:, self._missing], sums.sum(axis=1, keepdims=True))
        )

    def map_genes(self, genes: Array) -> Array:
        """Return the sample's columns of those of the model's ``genes`` that it has."""
        return np.asarray(self.columns[genes][self.columns[genes] >= 0])

    def complete_rows(self, chunk: CSR) -> CSR:
        """Return the rows with the model's genes; a missing one gets its expected count.

        That is its count in the row's most likely cluster.
        """
        observed = take_columns(chunk, self.columns[self.matched])
        if len(self._missing) == 0:
            return observed
        counts = to_csr(take_columns(chunk, self.columns[self.known]))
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

    model: SampleModel
    alignment: GeneAlignment
    outliers: ReferenceGroups | None = None

    @property
    def outputs(self) -> Outputs:
        return self.model.outputs

    @property
    def chunk_size(self) -> int:
        return self.model.chunk_size

    def _flag_outliers(self, chunk: CSR, annotations: dict[str, Array]) -> dict[str, Array]:
        is_outlier = np.zeros(chunk.shape[0], bool)
        if self.outliers is not None:
            is_outlier = self.outliers.is_outlier[self.outliers.predict(to_csr(chunk))]
        return annotations | {
            GROUP: np.where(is_outlier, -1, annotations[GROUP]),
            OUTLIER: is_outlier,
        }

    def _annotate(self, chunk: CSR, batch_codes: Array | None) -> dict[str, Array]:
        return self._flag_outliers(
            chunk, self.model.annotate_chunk(self.alignment.complete_rows(chunk))
        )

    def _transform(
        self, chunk: CSR, batch_codes: Array | None, extra_layers: Sequence[str]
    ) -> ChunkResult:
        if batch_codes is None:
            batch_codes = np.zeros((chunk.shape[0], 1), np.int32)
        layers, annotations = self.model.transform_chunk(
            self.alignment.complete_rows(chunk), batch_codes
        )
        annotations, matched = self._flag_outliers(chunk, annotations), self.alignment.matched
        rows = np.flatnonzero(~annotations[OUTLIER])
        values = layers[MAIN_LAYER][rows]
        values = take_columns(values, matched) if sp.issparse(values) else values[:, matched]
        values = overwrite_entries(chunk, rows, self.alignment.columns[matched], values)
        return build_chunk_result(values, annotations, extra_layers)

    def describe_fit(self) -> dict[str, Any]:
        return {"n_matched_genes": len(self.alignment.matched)}


@dataclass(frozen=True, eq=False, kw_only=True)
class AlignedDenoiser(PosteriorModel):
    """The posterior of ``model``; a gene that it lacks has the posterior of its count alone."""

    model: DenoiserModel
    alignment: GeneAlignment

    def map_values(self, values: Array, default: Any) -> Array:
        """Return ``default``, with ``values`` of the model's genes at their columns."""
        out = np.array(
            np.broadcast_to(default, (*values.shape[:-1], self.n_features)), values.dtype
        )
        out[..., self.alignment.columns[self.alignment.matched]] = values.take(
            self.alignment.matched, axis=-1
        )
        return out

    def iter_posteriors(
        self, X: CSR, batch_codes: Array | None, with_uncertainty: bool
    ) -> Iterator[tuple[Array, Posterior, dict[str, Array]]]:
        call_levels = self.map_values(self.model.call_levels, np.inf)
        completed = self.alignment.complete_rows(X)
        if batch_codes is None:
            # Only the factors of all batches apply to the unknown label.
            batch_codes = np.full((X.shape[0], len(self.model.batch_factors.levels)), -1)
        for rows, posterior, annotations in self.model.iter_posteriors(
            completed, batch_codes, with_uncertainty
        ):
            dense, (mean, shapes) = to_dense(counts := X[rows]), posterior[2:4]
            if with_uncertainty:
                mean, shapes = (
                    self.map_values(mean, dense),
                    self.map_values(shapes, np.maximum(dense, 1)),
                )
            aligned = Posterior(
                counts, self.map_values(posterior.estimate, dense), mean, shapes, call_levels
            )
            yield rows, aligned, annotations | {OUTLIER: np.zeros(len(rows), bool)}

    def _annotate(self, chunk: CSR, batch_codes: Array | None) -> dict[str, Array]:
        return self.model.annotate_chunk(self.alignment.complete_rows(chunk)) | {
            OUTLIER: np.zeros(chunk.shape[0], bool)
        }

    def annotate_genes(self) -> dict[str, Array]:
        return {"qvalue": self.map_values(self.model.qvalues, np.nan)}

    def describe_fit(self) -> dict[str, Any]:
        verdict = "The model was applied unchanged; its gain on these cells was not measured."
        return {"n_matched_genes": len(self.alignment.matched), "verdict": verdict}
