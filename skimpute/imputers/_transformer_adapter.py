"""Any transformer of counts, behind the chunked interface of skimpute's estimators."""

from collections.abc import Sequence
from typing import cast

import numpy as np
from sklearn.utils import get_tags

from skimpute.imputers._base import (
    LOG_TARGET_SUM,
    BaseCountTransformer,
    ChunkResult,
    CountTransformerTags,
)
from skimpute.imputers._pipeline_adapter import apply_steps, fit_steps
from skimpute.preprocessing import log_normalize
from skimpute.utils import (
    CSR,
    Array,
    Estimator,
    Matrix,
    Sample,
    Seed,
    check_output_array,
    clone_with_seed,
    to_csr,
    to_dense,
)

_N_CHECKED_ROWS = 20


class TransformerAdapter(BaseCountTransformer):
    """Fits ``steps`` in turn to a bounded sample, and applies them in chunks. The output is dense.

    The steps receive CSR if ``sparse_input`` and their tags allow it, and otherwise arrays.
    """

    _method_name = "custom"

    def __init__(
        self, steps: list[Estimator], sparse_input: bool, random_state: Seed = None
    ) -> None:
        self.steps = steps
        self.sparse_input = sparse_input
        self.random_state = random_state

    max_cells, n_jobs, verbose = 6000, 1, False

    def __sklearn_tags__(self) -> CountTransformerTags:
        tags = super().__sklearn_tags__()
        tags.preserves_observed = False
        return tags

    def _convert_input(self, X: CSR) -> Matrix:
        accepts_sparse = all(
            hasattr(step, "__sklearn_tags__") and get_tags(step).input_tags.sparse
            for step in self.steps
        )
        # A copy, because a transformer may work in place.
        return to_csr(X).copy() if self.sparse_input and accepts_sparse else to_dense(X)

    def _fit_sample(self, sample: Sample, rng: np.random.Generator) -> Array:
        steps = [
            clone_with_seed(step, cast(int, self.random_state))
            if hasattr(step, "get_params")
            else step
            for step in self.steps
        ]
        self.steps_, _ = fit_steps(steps, self._convert_input(sample.X))
        self.genes_ = np.arange(self.n_features_in_)
        self.labels_ = np.zeros(sample.X.shape[0], np.int64)
        head = sample.X[:_N_CHECKED_ROWS]
        if not np.allclose(self._apply(head)[::2], self._apply(head[::2]), rtol=1e-3, atol=1e-4):
            raise ValueError(
                f"The result of {self.steps} for a cell depends on the other cells in the call, "
                "so it cannot be applied in chunks. Call its fit_transform yourself."
            )
        return self.labels_

    def _apply(self, chunk: CSR) -> Array:
        values = apply_steps(self.steps_, self._convert_input(chunk))
        values = to_dense(
            check_output_array(
                self.steps_[-1] if self.steps_ else self, "transform", values, chunk.shape
            )
        )
        if values.min() < 0:
            raise ValueError(
                f"{self.steps} must return counts, but gave {values.min():.3g}. Clip its output "
                "at 0."
            )
        return values

    def _predict_expected(self, chunk: CSR) -> tuple[CSR, Array, Array]:
        return chunk, self._apply(chunk), self._label_chunk(chunk)

    def _impute_chunk(
        self, chunk: CSR, batch_codes: Array | None, extra_layers: Sequence[str]
    ) -> ChunkResult:
        values = self._apply(chunk)
        if batch_codes is not None and self._batch_factors.terms:
            # An entry that the transformer left as observed is not an estimate, and keeps its
            # value.
            scaled = values.copy()
            self._batch_factors.apply(scaled, batch_codes, self._label_chunk(chunk))
            values = np.where(values == to_dense(chunk), values, scaled)
        return ChunkResult(
            values,
            self._label_chunk(chunk),
            {name: log_normalize(values, LOG_TARGET_SUM) for name in extra_layers},
        )

    def _label_chunk(self, chunk: CSR) -> Array:
        return np.zeros(chunk.shape[0], np.int64)
