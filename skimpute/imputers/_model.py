"""The fitted model of both published methods, which writes estimates into the zeros of a chunk."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self, cast

import numpy as np
import scipy.sparse as sp

from skimpute.batches import BatchFactors, FactorTerm
from skimpute.core import (
    CLUSTER,
    EXPECTED,
    GROUP,
    MODEL_FIELDS,
    ChunkResult,
    Diagnostics,
    EstimatorModel,
    Layer,
    Outputs,
    build_chunk_result,
    nest_training_fields,
)
from skimpute.imputers._groups import apply_per_group, predict_labels
from skimpute.imputers._guard import NeighborGuard
from skimpute.utils import (
    CSR,
    Array,
    Estimator,
    Matrix,
    call_detector,
    call_first_values,
    check_sizes,
    compile_kernel,
    has_first_values,
    mask_zeros,
    register_state,
    take_columns,
    to_csr,
    to_dense,
)

#: What an imputer's model holds of single cells.
DONOR_RECORDS = "each training cell's coordinates, and its log values or its non-zero genes"
#: The layer that marks the detector's dropouts.
DROPOUTS = "dropouts"


class Estimate(NamedTuple):
    """Estimated counts of the imputed genes, the mask of entries to fill, and the groups."""

    values: Array
    mask: Array
    groups: Array

    def get_fills(self) -> Array:
        """Return ``values``, set to 0 outside ``mask`` in place."""
        return np.asarray(np.multiply(self.values, self.mask, out=self.values))


@register_state("detection", {"expressed": "_"})
class Detection(NamedTuple):
    """A fitted partitioner, and the detector of each of its groups."""

    partitioner: Estimator
    detectors: list[Estimator]
    #: The genes that some training cell has.
    expressed: Array

    def detect(self, X: CSR, labels: Array | None = None) -> tuple[Array, Matrix]:
        """Return the dropout mask, and ``X``: dense and with the first values, if there are any."""
        labels = predict_labels(self.partitioner, X) if labels is None else labels
        mask = mask_zeros(X, self.expressed)
        mask &= apply_per_group(self.detectors, call_detector, X, labels)
        if not has_first_values(self.detectors[0]):
            return mask, X
        counts = to_dense(X)
        first = apply_per_group(self.detectors, call_first_values, counts, labels)
        counts += np.maximum(first, 0) * mask
        return mask, counts


@dataclass(frozen=True, eq=False, kw_only=True)
class Stages(ABC):
    """The fitted components of a method. They see only the imputed genes."""

    detection: Detection
    smoothers: list[Estimator]

    @abstractmethod
    def estimate(self, X: CSR) -> Estimate:
        """Return the estimates for the counts ``X``."""

    def predict_groups(self, X: CSR) -> Array:
        """Return the groups of `estimate`."""
        return predict_labels(self.detection.partitioner, X)

    def adjust_term(self, term: FactorTerm) -> FactorTerm:
        """Return the factors for the fills, given those for the expected counts."""
        return term

    def get_attributes(self) -> dict[str, Any]:
        """Return the components, as fitted attributes."""
        return {
            "partitioner_": self.detection.partitioner,
            "detectors_": self.detection.detectors,
            "smoothers_": self.smoothers,
        }


@register_state(
    "imputer_model",
    MODEL_FIELDS,
    describe_training_data=lambda _: DONOR_RECORDS,
    migrations=[nest_training_fields],
)
@dataclass(frozen=True, eq=False, kw_only=True)
class ImputerModel(EstimatorModel):
    """Fills some zeros of ``genes``, and changes nothing else."""

    #: ``None`` if there is no gene to impute.
    stages: Stages | None
    guard: NeighborGuard | None
    idle_reason: str | None

    @property
    def outputs(self) -> Outputs:
        return Outputs(preserves_observed=True)

    @property
    def diagnostics(self) -> Diagnostics:
        return Diagnostics(idle_reason=self.idle_reason)

    def replace_batch_factors(self, factors: BatchFactors) -> Self:
        terms = [cast(Stages, self.stages).adjust_term(term) for term in factors.terms]
        return replace(self, batch_factors=BatchFactors(factors.levels, terms))

    def _transform(
        self, chunk: CSR, batch_codes: Array | None, layers: Sequence[Layer]
    ) -> ChunkResult:
        if self.stages is None:
            return build_chunk_result(chunk.copy(), {GROUP: np.full(chunk.shape[0], -1)}, layers)
        X = to_csr(take_columns(chunk, self.genes))
        is_empty = np.diff(X.indptr) == 0
        if not layers:
            return ChunkResult({}, {GROUP: np.where(is_empty, -1, self.stages.predict_groups(X))})
        estimate = self.stages.estimate(X)
        annotations = {GROUP: np.where(is_empty, -1, estimate.groups)}
        if EXPECTED in layers:
            return ChunkResult(
                {EXPECTED: estimate.values}, annotations | {CLUSTER: estimate.groups}
            )
        fills = estimate.get_fills()
        fills[is_empty] = 0
        if self.guard is not None:
            fills *= self.guard.find_supported(X)
        self.batch_factors.apply(fills, batch_codes, estimate.groups)
        result = build_chunk_result(merge_fills(chunk, self.genes, fills), annotations, layers)
        if DROPOUTS in layers:
            mask = to_dense(self.stages.detection.detect(X)[0])
            result.layers[DROPOUTS] = merge_fills(chunk, self.genes, mask) != chunk
        return result


@compile_kernel()
def _merge_rows(
    observed: tuple[Array, Array, Array],
    fills: Array,
    genes: Array,
    gene_ranges: Array,
    merged: tuple[Array, Array, Array],
) -> None:
    (values, columns, starts), (data, indices, indptr) = observed, merged
    nnz = 0
    for i in range(len(fills)):
        row, first = fills[i], 0
        for entry in range(starts[i], starts[i + 1] + 1):
            last = entry == starts[i + 1]
            stop = len(genes) if last else gene_ranges[columns[entry], 0]
            for j in range(first, stop):
                # Always writing, and moving on only past a fill, avoids a branch.
                data[nnz], indices[nnz] = row[j], genes[j]
                nnz += row[j] > 0
            if not last:
                data[nnz], indices[nnz] = values[entry], columns[entry]
                nnz += 1
                first = gene_ranges[columns[entry], 1]
        indptr[i + 1] = nnz


def merge_fills(chunk: CSR, genes: Array, fills: Array) -> CSR:
    """Return ``chunk`` with its zeros replaced by the positive ``fills``, cells x ``genes``.

    Observed values are copied, never computed, so they come back exactly.
    """
    check_sizes(len(genes), fills.shape[1])
    check_sizes(chunk.shape[0], len(fills))
    if (np.diff(genes) < 0).any():
        order = np.argsort(genes)
        genes, fills = genes[order], fills.take(order, axis=1)
    # For each column of the chunk, how many of the genes lie before it, and up to it.
    is_imputed = np.zeros(chunk.shape[1], np.int32)
    is_imputed[genes] = 1
    cumulative = np.cumsum(is_imputed, dtype=np.int32)
    size = chunk.nnz + np.count_nonzero(fills > 0) + 1
    data, indices = np.empty(size, chunk.dtype), np.empty(size, np.int32)
    indptr = np.zeros(chunk.shape[0] + 1, np.int64)
    gene_ranges = np.stack([cumulative - is_imputed, cumulative], axis=1)
    observed = (chunk.data, chunk.indices, chunk.indptr)
    _merge_rows(observed, fills, genes.astype(np.int32), gene_ranges, (data, indices, indptr))
    return sp.csr_matrix((data[: indptr[-1]], indices[: indptr[-1]], indptr), shape=chunk.shape)
