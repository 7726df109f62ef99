"""An imputer whose groups are the user's labels."""

from collections.abc import Sequence
from typing import Any, Self

import numpy as np
import scipy.sparse as sp
from sklearn.base import clone

from skimpute.imputers._base import LOG_TARGET_SUM, BaseCountTransformer, ChunkResult
from skimpute.preprocessing import log_normalize
from skimpute.utils import CSR, Array, ChunkedMatrix, Estimator, draw_sample, make_rng


class PerGroupImputer(BaseCountTransformer):
    """Fits one clone of ``imputer``, whose partitioners are off, to each combination of labels.

    All clones impute the same genes, since a gene imputed in only one group would differ between
    groups for that reason alone.
    """

    def __init__(self, imputer: Estimator) -> None:
        self.imputer = imputer

    def _fit_matrix(
        self, matrix: ChunkedMatrix, batch: Any = None, count_type: str = "auto"
    ) -> Self:
        template = self.imputer
        sample = draw_sample(matrix, template.max_cells, make_rng(template.random_state))
        genes = [*template._select_genes(sample), *(template.extra_genes or [])]
        template = clone(template).set_params(n_top_genes=0, extra_genes=genes)
        self._combinations, groups = batch.combine()
        self.batch_levels_ = batch.levels
        self.imputers_ = [
            clone(template)._fit_matrix(
                matrix.subset(np.flatnonzero(groups == group)), None, count_type
            )
            for group in range(len(self._combinations))
        ]
        self.genes_ = np.unique(np.concatenate([imputer.genes_ for imputer in self.imputers_]))
        reasons = {imputer.idle_reason_ for imputer in self.imputers_}
        self.idle_reason_ = "; ".join(sorted(filter(None, reasons)))
        return self

    def _predict_chunk_labels(self, chunk: CSR, batch_codes: Any = None) -> Array:
        return np.asarray((batch_codes[:, None] == self._combinations).all(axis=2).argmax(axis=1))

    def _transform_chunk(
        self, chunk: CSR, batch_codes: Any = None, extra_layers: Sequence[str] = ()
    ) -> ChunkResult:
        groups = self._predict_chunk_labels(chunk, batch_codes)
        parts = [
            self.imputers_[group]._transform_chunk(chunk[groups == group]).values
            for group in np.unique(groups)
        ]
        values = sp.vstack(parts, format="csr")[np.argsort(np.argsort(groups, kind="stable"))]
        return ChunkResult(
            values, groups, {name: log_normalize(values, LOG_TARGET_SUM) for name in extra_layers}
        )

    def _format_label(self, label: int) -> str:
        codes = self._combinations[label]
        return ":".join(
            [*(levels[code] for levels, code in zip(self.batch_levels_, codes, strict=True)), "0"]
        )
