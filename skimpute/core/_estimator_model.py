"""The model of one estimator's fit, and the estimation of its batch factors."""

from dataclasses import dataclass, field, replace
from functools import partial
from typing import Self

import numpy as np

from skimpute.batches import BatchFactors, BatchLabels, Predictor, estimate_batch_factors
from skimpute.core._model import CLUSTER, EXPECTED, FittedModel
from skimpute.core._training import TrainingSummary
from skimpute.utils import (
    CSR,
    Array,
    ChunkedMatrix,
    check_sizes,
    select_top_indices,
    take_columns,
    to_csr,
    to_fractions,
)

#: Clusters are compared on their most abundant genes, whose fractions have the least noise.
_N_TREE_GENES = 1000
#: The shapes of the fields that every `EstimatorModel` stores.
MODEL_FIELDS = {"n_features": "=features", "genes": "genes < features"}


@dataclass(frozen=True, eq=False, kw_only=True)
class EstimatorModel(FittedModel):
    """The model of one estimator's fit to a sample of cells. It has the layer `EXPECTED`."""

    training: TrainingSummary
    batch_factors: BatchFactors = field(default_factory=lambda: BatchFactors([], []))

    def __post_init__(self) -> None:
        super().__post_init__()
        check_sizes(self.n_features, self.training.cluster_profiles.shape[1])

    def get_cluster_coordinates(self) -> Array:
        """Return one point per cluster; its Ward tree defines cell-type-specific batch effects."""
        fractions = to_fractions(self.training.cluster_profiles)
        genes = select_top_indices(fractions.mean(axis=0), _N_TREE_GENES)
        return np.asarray(np.sqrt(fractions[:, genes]))

    def replace_batch_factors(self, factors: BatchFactors) -> Self:
        """Return this model with ``factors`` of its expected counts."""
        return replace(self, batch_factors=factors)

    def remove_training_data(self) -> Self:
        """Return this model without its training cells, batch labels and batch factors."""
        factors = BatchFactors([np.zeros(0, str) for _ in self.batch_factors.levels], [])
        return replace(self, training=self.training._replace(cells=None), batch_factors=factors)


def predict_expected(model: EstimatorModel, chunk: CSR) -> tuple[CSR, Array, Array]:
    """Return the modelled genes' counts, their estimates without batch factors, and clusters."""
    layers, annotations = model.transform_chunk(chunk := to_csr(chunk), None, [EXPECTED])
    counts = to_csr(take_columns(chunk, model.genes)) if model.outputs.preserves_observed else chunk
    return counts, layers[EXPECTED], annotations[CLUSTER]


def fit_batch_factors(
    model: EstimatorModel,
    matrix: ChunkedMatrix,
    batch: BatchLabels | None,
    predict: Predictor | None = None,
    *,
    relative: bool = True,
) -> BatchFactors:
    """Return the factors of ``batch``, against ``predict`` or else the model's estimates."""
    if batch is None or len(model.genes) == 0 or (relative and not batch.codes.any()):
        return BatchFactors([] if batch is None else batch.levels, [])
    genes = model.genes if model.outputs.preserves_observed else slice(None)
    gene_indices = {
        name.upper(): index
        for names in model.training.gene_names
        for index, name in enumerate(names[genes].tolist())
        if not name.isdigit()
    }
    return estimate_batch_factors(
        matrix,
        batch,
        predict or partial(predict_expected, model),
        model.get_cluster_coordinates(),
        gene_indices,
        model.chunk_size,
        relative=relative,
    )
