"""Validation of the built-in smoothers' input, and the input features of the network."""

import numpy as np

from skimpute.base import BaseSmoother
from skimpute.utils import (
    CSR,
    Array,
    Matrix,
    PCAProjection,
    check_input,
    compute_gene_means,
    compute_gene_moments,
    compute_row_totals,
    register_state,
    replace_data,
    safe_divide,
    take_columns,
    take_entries,
    to_csr,
    to_dense,
)


@register_state("gene_input_encoder", {"genes": "genes", "means": "genes"})
class GeneInputEncoder:
    """The centred values of some genes, as in the paper."""

    def __init__(self, genes: Array, means: Array) -> None:
        self.genes, self.means = genes, means[genes].astype(np.float64)

    def encode(self, X: Matrix) -> Array:
        """Return the network's inputs, in float64."""
        return np.asarray(take_columns(X, self.genes).toarray() - self.means)


@register_state(
    "pca_input_encoder", {"genes": "genes", "nonzero_mean": "genes", "projection": "", "scales": ""}
)
class PCAInputEncoder:
    """Shrunk principal components of some genes, and the level of a cell's non-zero values.

    When a large gene drops out, the cell's total falls and all its other normalised values
    rise. The level shows that, where the components would see only the pattern of zeros.
    """

    def __init__(self, X: CSR, genes: Array, n_components: int, seed: int) -> None:
        self.genes, values = genes, take_columns(X, genes)
        self.projection = PCAProjection(
            values, n_components, seed, genes=np.arange(len(genes)), standardize=True
        )
        detected, mean, _ = compute_gene_moments(values)
        self.nonzero_mean = safe_divide(mean * X.shape[0], detected).astype(np.float32)
        scores, level = self._compute_features(values)
        self.scales = (
            safe_divide(1, np.sqrt(np.mean(scores**2))),
            safe_divide(level.std() > 1e-4, level.std()),
        )

    def _compute_features(self, values: CSR) -> tuple[Array, Array]:
        excess = compute_row_totals(
            replace_data(values, values.data - self.nonzero_mean.take(values.indices))
        )
        scores = self.projection.transform(values) * self.projection.signal
        return scores, safe_divide(excess, np.diff(values.indptr))

    def encode(self, X: Matrix) -> Array:
        """Return the network's inputs, in float64."""
        scores, level = self._compute_features(take_columns(X, self.genes))
        return np.column_stack([scores * self.scales[0], np.clip(level * self.scales[1], -5, 5)])


def check_weighted_input(
    smoother: BaseSmoother, X: Matrix, entry_weight: Matrix | None
) -> tuple[CSR, Array | None, Array]:
    """Validate ``smoother``'s fit arguments; return the values, weights and weighted means."""
    smoother.check_parameters()
    values = to_csr(check_input(smoother, X, reset=True))
    if entry_weight is None:
        return values, None, to_dense(compute_gene_means(values))
    weight = to_dense(entry_weight)
    if weight.shape != values.shape or not (weight.min() >= 0 and weight.max() <= 1):
        raise ValueError(
            f"entry_weight must have the shape of X, {values.shape}, and values from 0 to 1."
        )
    weighted = replace_data(values, values.data * take_entries(weight, values))
    means = safe_divide(compute_gene_means(weighted), weight.mean(axis=0, dtype=np.float64))
    return values, weight, to_dense(means)
