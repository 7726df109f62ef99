"""Any transformer of counts, behind the chunked interface of skimpute's estimators."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import cast

import numpy as np
from sklearn.utils import get_tags

from skimpute.imputers._base import BaseCountTransformer
from skimpute.imputers._model import (
    GROUP,
    SAMPLE_MODEL_FIELDS,
    ChunkResult,
    Outputs,
    SampleModel,
    build_chunk_result,
    describe_sample,
)
from skimpute.imputers._pipeline_adapter import apply_steps, fit_steps
from skimpute.utils import (
    CSR,
    Array,
    Estimator,
    Matrix,
    Sample,
    Seed,
    check_output_array,
    clone_with_seed,
    register_state,
    to_csr,
    to_dense,
)

_N_CHECKED_ROWS = 20


@register_state("transformer_model", SAMPLE_MODEL_FIELDS)
@dataclass(frozen=True, eq=False, kw_only=True)
class TransformerModel(SampleModel):
    """Applies fitted ``steps`` in turn. The output is dense."""

    steps: list[Estimator]
    sparse_input: bool

    @property
    def outputs(self) -> Outputs:
        return Outputs(False, ("log1p",))

    def _predict_expected(self, chunk: CSR) -> tuple[CSR, Array, Array]:
        values = apply_steps(self.steps, _convert_step_input(self.steps, chunk, self.sparse_input))
        values = to_dense(
            check_output_array(
                self.steps[-1] if self.steps else self, "transform", values, chunk.shape
            )
        )
        if values.min() < 0:
            raise ValueError(
                f"{self.steps} must return counts, but gave {values.min():.3g}. Clip its output "
                f"at 0."
            )
        return chunk, values, self.predict_labels(chunk)

    def _transform(
        self, chunk: CSR, batch_codes: Array | None, extra_layers: Sequence[str]
    ) -> ChunkResult:
        _, values, groups = self._predict_expected(chunk)
        if self.batch_factors.terms:
            # An entry that the transformer left as observed is not an estimate, and keeps its
            # value.
            scaled = values.copy()
            self.batch_factors.apply(scaled, batch_codes, groups)
            values = np.where(values == to_dense(chunk), values, scaled)
        return build_chunk_result(values, {GROUP: groups}, extra_layers)

    def _annotate(self, chunk: CSR, batch_codes: Array | None) -> dict[str, Array]:
        return {GROUP: np.zeros(chunk.shape[0], np.int64)}


@register_state("transformer_adapter")
class TransformerAdapter(BaseCountTransformer):
    """Fits ``steps`` in turn to a bounded sample."""

    _method_name = "custom"
    max_cells, n_jobs, verbose = 6000, 1, False

    def __init__(
        self, steps: list[Estimator], sparse_input: bool, random_state: Seed = None
    ) -> None:
        self.steps = steps
        self.sparse_input = sparse_input
        self.random_state = random_state

    def _fit_sample(
        self, sample: Sample, genes: Array | None, count_type: str, rng: np.random.Generator
    ) -> TransformerModel:
        seed = cast(int, self.random_state)
        steps = [
            clone_with_seed(step, seed) if hasattr(step, "get_params") else step
            for step in self.steps
        ]
        steps, _ = fit_steps(steps, _convert_step_input(steps, sample.X, self.sparse_input))
        labels = np.zeros(sample.X.shape[0], np.int64)
        model = TransformerModel(
            **describe_sample(sample, labels, labels),
            genes=np.arange(sample.X.shape[1]),
            steps=steps,
            sparse_input=self.sparse_input,
        )
        head = sample.X[:_N_CHECKED_ROWS]
        if not np.allclose(
            model.predict_expected(head)[1][::2],
            model.predict_expected(head[::2])[1],
            rtol=1e-3,
            atol=1e-4,
        ):
            raise ValueError(
                f"The result of {self.steps} for a cell depends on the other cells in the call, "
                "so it cannot be applied in chunks. Call its fit_transform yourself."
            )
        return model


def _convert_step_input(steps: list[Estimator], X: CSR, sparse_input: bool) -> Matrix:
    """Return a copy of ``X``, since a step may work in place: CSR only if all ``steps`` take it."""
    accepts_sparse = all(
        hasattr(step, "__sklearn_tags__") and get_tags(step).input_tags.sparse for step in steps
    )
    return to_csr(X).copy() if sparse_input and accepts_sparse else to_dense(X)
