"""A cell embedding in which distance reflects cell state and not depth."""

import numpy as np

from skimpute.utils.conversion import take_columns
from skimpute.utils.decomposition import PCAProjection
from skimpute.utils.extmath import safe_divide, select_top_indices
from skimpute.utils.sparsefuncs import (
    compute_gene_means,
    compute_gene_moments,
    compute_row_totals,
    scale_entries,
)
from skimpute.utils.state import register_state
from skimpute.utils.typing import CSR, Array

_MIN_GENES = 200


@register_state("pearson_embedding", {"gene_scale": "_", "median_total": "", "projection": ""})
class PearsonEmbedding:
    """Principal components of clipped Pearson residuals, shrunk by their fraction of signal.

    A Poisson residual is ``x / sqrt(total * fraction) - sqrt(total * fraction)``: a sparse matrix
    minus one of rank 1. So `transform` never densifies the counts.
    """

    def __init__(
        self, X: CSR, n_components: int, seed: int, n_genes: int = 3000, n_iter: int = 4
    ) -> None:
        totals = compute_row_totals(X)
        fractions = safe_divide(compute_gene_means(X), totals.mean())
        self.gene_scale = safe_divide(1, np.sqrt(fractions)).astype(np.float32)
        self.median_total = max(float(np.median(totals)), 1e-9)
        sqrt_totals = np.sqrt(totals)
        values = scale_entries(X, safe_divide(1, sqrt_totals), self.gene_scale)
        detected, mean, variance = compute_gene_moments(values)
        residual_variance = (
            variance
            + mean**2
            - safe_divide(mean * sqrt_totals.mean(), np.sqrt(np.mean(sqrt_totals**2))) ** 2
        )
        # Genes that vary no more than Poisson counts only raise the noise edge, which would hide
        # a rare population. The bound is one standard error of a Poisson residual's variance.
        standard_error = np.sqrt((2 + safe_divide(1, fractions * totals.mean())) / X.shape[0])
        genes = select_top_indices(
            residual_variance * (detected >= 3) * (residual_variance > 1 + standard_error), n_genes
        )
        if len(genes) < _MIN_GENES:
            genes = select_top_indices(residual_variance * (detected >= 3), _MIN_GENES)
        self.projection = PCAProjection(
            values,
            n_components,
            seed,
            genes=genes,
            standardize=True,
            covariates=sqrt_totals[:, None],
            n_iter=n_iter,
        )

    def transform(self, X: CSR) -> Array:
        """Return the cells' coordinates."""
        totals, genes = compute_row_totals(X), self.projection.genes
        sqrt_totals = np.sqrt(totals)
        values = scale_entries(
            take_columns(X, genes), safe_divide(1, sqrt_totals), self.gene_scale[genes]
        )
        scores = self.projection.project(values, sqrt_totals[:, None]) * self.projection.signal
        return scores * np.sqrt(safe_divide(self.median_total, totals))[:, None]
