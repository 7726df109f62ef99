"""Embeddings that each leave out one fold of the genes.

An embedding that has seen a gene follows its noise. A gene is therefore tested and regressed on
the embedding of the other folds.
"""

import numpy as np

from skimpute.utils import (
    CSR,
    Array,
    PCAProjection,
    compute_gene_means,
    compute_gene_moments,
    compute_row_totals,
    draw_seed,
    map_in_threads,
    register_state,
    replace_data,
    safe_divide,
    scale_entries,
    select_top_indices,
    sparse_dense_matmul,
    take_columns,
    to_dense,
)

_N_FOLDS, _N_COMPONENTS, _N_POWER_ITERATIONS = 5, 20, 3
#: The genes that are embedded, and the fewest cells that must have a gene for it to be tested.
_MAX_GENES, _MIN_DETECTED_CELLS = 3000, 3
#: Pearson residuals are clipped here, so that no single count makes a component.
_MAX_RESIDUAL = 8


@register_state(
    "fold_embedding",
    {
        "gene_folds": "features",
        "genes": "genes < features",
        "root_fractions": "genes",
        "loadings": "genes components",
        "offsets": "components",
        "n_folds": "",
    },
)
class FoldEmbedding:
    """For each fold of the genes, principal components of the other genes' Pearson residuals.

    Attributes
    ----------
    gene_folds : ndarray of shape (n_genes,)
    """

    def __init__(self, X: CSR, rng: np.random.Generator) -> None:
        totals, (detected, mean, _) = compute_row_totals(X), compute_gene_moments(X)
        root_totals, root_fractions = np.sqrt(totals), np.sqrt(mean / totals.mean())
        values = _scale_counts(X, root_totals, root_fractions)
        _, value_mean, value_variance = compute_gene_moments(values)
        products = compute_gene_means(values, root_totals)
        variance = value_variance + value_mean**2 - 2 * root_fractions * products + mean
        noise = np.maximum(variance, 1)
        # A gene tells about a cell by its level, or by a variance beyond that of Poisson counts.
        excess = (
            np.maximum(variance - 1 - 2 * np.sqrt((2 + safe_divide(1, mean)) / len(totals)), 0)
            / noise
        )
        information = np.maximum(mean / (1 + mean), excess) * (detected >= _MIN_DETECTED_CELLS)
        # Alternating by that gives each fold its share of any small set of markers.
        self.n_folds = _N_FOLDS
        self.gene_folds = np.argsort(np.argsort(-information * noise, kind="stable")) % self.n_folds
        self.genes = select_top_indices(information, _MAX_GENES)
        self.root_fractions = to_dense(root_fractions[self.genes])
        weights = np.sqrt(information / noise)[self.genes]
        values = scale_entries(take_columns(values, self.genes), np.ones(len(totals)), weights)
        loadings = np.zeros((len(self.genes), self.n_folds, _N_COMPONENTS), np.float32)

        def fit_fold(task: tuple[int, int]) -> None:
            fold, seed = task
            if len(genes := np.flatnonzero(self.gene_folds[self.genes] != fold)):
                axes = PCAProjection(
                    values,
                    _N_COMPONENTS,
                    seed,
                    genes=genes,
                    covariates=root_totals[:, None],
                    n_iter=_N_POWER_ITERATIONS,
                ).loadings
                loadings[genes, fold, : axes.shape[1]] = axes * weights[genes, None]

        list(map_in_threads(fit_fold, [(fold, draw_seed(rng)) for fold in range(self.n_folds)]))
        self.loadings = loadings.reshape(len(self.genes), self.n_folds * _N_COMPONENTS)
        self.offsets = self.root_fractions @ self.loadings

    def transform(self, X: CSR) -> Array:
        """Return the cells x folds x components coordinates of the counts ``X``, free of depth."""
        root_totals = np.sqrt(compute_row_totals(X))
        values = _scale_counts(take_columns(X, self.genes), root_totals, self.root_fractions)
        points = (
            sparse_dense_matmul(values, self.loadings)
            * to_dense(safe_divide(1, root_totals))[:, None]
        )
        return np.asarray(points - self.offsets).reshape(len(points), self.n_folds, _N_COMPONENTS)


def _scale_counts(X: CSR, root_totals: Array, root_fractions: Array) -> CSR:
    """Return the clipped Pearson residuals plus the root of their expectation, which is sparse."""
    roots = scale_entries(replace_data(X, np.ones_like(X.data)), root_totals, root_fractions).data
    roots += np.float32(1e-12)
    return replace_data(X, np.minimum(X.data / roots, roots + np.float32(_MAX_RESIDUAL)))
