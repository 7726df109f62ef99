"""Any transformer of counts, behind the chunked interface of skimpute's estimators."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import cast

import numpy as np
from sklearn.utils import get_tags

from skimpute.core import (
    CLUSTER,
    EXPECTED,
    GROUP,
    MODEL_FIELDS,
    BaseCountTransformer,
    ChunkResult,
    EstimatorModel,
    Layer,
    Outputs,
    TrainingData,
    apply_steps,
    build_chunk_result,
    fit_steps,
    nest_training_fields,
    predict_expected,
    summarize_training,
)
from skimpute.utils import (
    CSR,
    Array,
    Estimator,
    Matrix,
    Seed,
    check_output_array,
    clone_with_seed,
    register_state,
    to_csr,
    to_dense,
)

_N_CHECKED_ROWS = 20


@register_state("transformer_model", MODEL_FIELDS, migrations=[nest_training_fields])
@dataclass(frozen=True, eq=False, kw_only=True)
class TransformerModel(EstimatorModel):
    """Applies fitted ``steps`` in turn. The output is dense."""

    steps: list[Estimator]
    sparse_input: bool

    @property
    def outputs(self) -> Outputs:
        return Outputs(preserves_observed=False)

    def _transform(
        self, chunk: CSR, batch_codes: Array | None, layers: Sequence[Layer]
    ) -> ChunkResult:
        groups = np.zeros(chunk.shape[0], np.int64)
        if not layers:
            return ChunkResult({}, {GROUP: groups})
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
        if EXPECTED in layers:
            return ChunkResult({EXPECTED: values}, {GROUP: groups, CLUSTER: groups})
        if self.batch_factors.terms:
            # An entry that was left as observed is not an estimate, and keeps its value.
            scaled = values.copy()
            self.batch_factors.apply(scaled, batch_codes, groups)
            values = np.where(values == to_dense(chunk), values, scaled)
        return build_chunk_result(values, {GROUP: groups}, layers)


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

    def _fit_sample(self, data: TrainingData, rng: np.random.Generator) -> TransformerModel:
        sample, seed = data.sample, cast(int, self.random_state)
        steps = [
            clone_with_seed(step, seed) if hasattr(step, "get_params") else step
            for step in self.steps
        ]
        steps, _ = fit_steps(steps, _convert_step_input(steps, sample.X, self.sparse_input))
        model = TransformerModel(
            n_features=sample.X.shape[1],
            training=summarize_training(data, np.zeros(sample.X.shape[0], np.int64)),
            genes=np.arange(sample.X.shape[1]),
            steps=steps,
            sparse_input=self.sparse_input,
        )
        head = sample.X[:_N_CHECKED_ROWS]
        if not np.allclose(
            predict_expected(model, head)[1][::2],
            predict_expected(model, head[::2])[1],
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
