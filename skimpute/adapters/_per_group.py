"""An imputer whose groups are the user's labels."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import cast

import numpy as np
import scipy.sparse as sp
from sklearn.base import clone

from skimpute.batches import BatchLabels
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
from skimpute.imputers import BaseImputer
from skimpute.utils import CSR, Array, ChunkedMatrix, draw_sample, make_rng


@dataclass(frozen=True, eq=False, kw_only=True)
class PerGroupModel(FittedModel):
    """One model for each combination of batch labels."""

    models: list[EstimatorModel]
    #: The batch codes of each model.
    combinations: Array
    levels: list[Array]

    @property
    def outputs(self) -> Outputs:
        return self.models[0].outputs

    @property
    def diagnostics(self) -> Diagnostics:
        labels = BatchLabels(self.combinations, self.levels).to_frame().astype(str)
        return Diagnostics(group_names=[":".join([*row, "0"]) for row in labels.to_numpy()])

    def _transform(
        self, chunk: CSR, batch_codes: Array | None, layers: Sequence[Layer]
    ) -> ChunkResult:
        groups = (cast(Array, batch_codes)[:, None] == self.combinations).all(axis=2).argmax(axis=1)
        if not layers:
            return ChunkResult({}, {GROUP: groups})
        parts = [
            self.models[group].transform_chunk(chunk[groups == group]).layers[MAIN_LAYER]
            for group in np.unique(groups)
        ]
        values = sp.vstack(parts, format="csr")[np.argsort(np.argsort(groups, kind="stable"))]
        return build_chunk_result(values, {GROUP: groups}, layers)


def fit_per_group(
    imputer: BaseImputer, matrix: ChunkedMatrix, batch: BatchLabels, count_type: str
) -> PerGroupModel:
    """Fit ``imputer``, whose partitioners are off, to each combination of labels.

    All models impute the same genes, since a gene imputed in only one group would differ between
    groups for that reason alone.
    """
    sample = draw_sample(matrix, imputer.max_cells, make_rng(imputer.random_state))
    genes = [*imputer.select_genes(sample), *(imputer.extra_genes or [])]
    imputer = clone(imputer).set_params(n_top_genes=0, extra_genes=genes)
    combinations, groups = np.unique(batch.codes, axis=0, return_inverse=True)
    models = [
        imputer.fit_model(matrix.subset(np.flatnonzero(groups == group)), None, count_type)
        for group in range(len(combinations))
    ]
    return PerGroupModel(
        n_features=matrix.shape[1],
        genes=np.unique(np.concatenate([model.genes for model in models])),
        models=models,
        combinations=combinations,
        levels=batch.levels,
    )
