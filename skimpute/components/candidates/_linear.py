"""A shrunk linear low-rank fit."""

from typing import Self

import numpy as np

from skimpute.base import BaseCandidate
from skimpute.utils import (
    CSR,
    Array,
    CellFeatures,
    check_number,
    compute_gene_means,
    compute_pooled_profile,
    map_in_threads,
    matmul_by_row,
    register_state,
    replace_data,
    safe_divide,
    sparse_transpose_matmul,
    take_columns,
    to_dense,
)

#: The grid of a gene's relative variance along the embedding.
_VARIANCES = np.append(0, np.logspace(-3.5, 0.5, 9))
_N_EM_ROUNDS = 30
#: The lowest estimate, as a fraction of the pooled one.
_MIN_FRACTION = 0.1


@register_state(
    "linear_low_rank", {"coef_": "_ genes", "_floor": "genes", "_depths": "_", "_depth_scale": ""}
)
class LinearLowRank(BaseCandidate):
    """A candidate for `StackingDenoiser`: a regression of gene fractions on the other genes.

    Each gene is regressed on an embedding that leaves out its fold of the genes, and on depth. Its
    coefficients are shrunk by empirical Bayes, so it finds faint variation within a cell type.

    Parameters
    ----------
    alpha : float, default=0.0005
        A ridge penalty besides that shrinkage, relative to the variance of each coordinate.

    Attributes
    ----------
    coef_ : ndarray of shape (n_features, n_genes)

    Examples
    --------
    >>> from skimpute import StackingDenoiser
    >>> StackingDenoiser().set_params(linear__alpha=0.01).candidates["linear"]
    LinearLowRank(alpha=0.01)
    """

    _depth_scale = 0.3

    def __init__(self, alpha: float = 0.0005) -> None:
        self.alpha = alpha

    def _build_features(self, cells: CellFeatures) -> Array:
        low, middle, high = self._depths
        depth = np.clip(np.log1p(cells.totals), low, high) - middle
        points = cells.points if cells.fold_points is None else cells.fold_points
        return np.column_stack(
            [
                np.ones(len(depth)),
                points.reshape(len(depth), np.prod(points.shape[1:])),
                self._depth_scale * depth,
            ]
        )

    def learn(self, cells: CellFeatures, weight: Array, columns: Array) -> Self:
        """Regress the genes in ``columns``, weighting each cell by its molecules."""
        check_number("alpha", self.alpha, 1e-9, integer=False)
        # Rounded, so that the extremes are not the totals of single cells.
        self._depths = np.quantile(np.log1p(cells.totals), [0, 0.5, 1]).round(1)
        features, counts = self._build_features(cells), take_columns(cells.counts, columns)
        gram = (features.T * cells.totals) @ features
        folds, n_folds = np.zeros(len(columns), int), 1
        if cells.fold_points is not None and cells.gene_folds is not None:
            folds, n_folds = cells.gene_folds[columns], cells.fold_points.shape[1]
        coefficients = np.zeros((len(gram), len(columns)), np.float32)

        def fit_fold(fold: int) -> None:
            rows = np.r_[0, np.split(np.arange(1, len(gram) - 1), n_folds)[fold], len(gram) - 1]
            genes, fold_gram = np.flatnonzero(folds == fold), gram[np.ix_(rows, rows)]
            # The inverse of the Cholesky factor makes the features orthonormal, in their order.
            ridge = np.diag(np.r_[0, self.alpha * fold_gram.diagonal()[1:]] + 1e-9)
            basis = np.linalg.inv(np.linalg.cholesky(fold_gram + ridge)).T
            scores = _shrink_scores(
                take_columns(counts, genes), cells.totals, features[:, rows] @ basis
            )
            coefficients[np.ix_(rows, genes)] = basis @ scores

        list(map_in_threads(fit_fold, np.unique(folds)))
        self.coef_ = coefficients
        self._floor = to_dense(
            _MIN_FRACTION * compute_pooled_profile(cells.counts, weight)[columns]
        )
        return self

    def shares(self, cells: CellFeatures) -> Array:
        """Return the fitted fractions, kept above a tenth of the pooled ones."""
        fractions = matmul_by_row(self._build_features(cells), self.coef_)
        return np.maximum(fractions, self._floor, out=fractions)


def _shrink_scores(counts: CSR, totals: Array, features: Array) -> Array:
    """Return the posterior mean of each gene's coefficients on orthonormal ``features``.

    The first feature is constant, and is not shrunk. A gene's score on another has the variance
    ``noise + v * molecules * strength``, and the prior of ``v`` is fitted to all genes by EM.
    """
    scores = sparse_transpose_matmul(counts, features).T.astype(float)
    n_cells, molecules = len(totals), scores[0] * np.sqrt(totals.sum())
    fractions = safe_divide(molecules, totals.sum())
    squares = safe_divide(scores[1:] ** 2, fractions)
    # The mean squared Pearson residual, without what the features explain.
    pearson = compute_gene_means(replace_data(counts, counts.data**2), safe_divide(1, totals))
    residual = n_cells * safe_divide(pearson, fractions) - molecules - squares.sum(axis=0)
    noise = np.maximum(residual / max(n_cells - len(scores), 1), 1)
    weights = molecules / (molecules + n_cells) / noise
    strengths = np.maximum((squares - noise) @ weights, 0)
    strengths = safe_divide(strengths, strengths.sum())
    signal = to_dense(_VARIANCES[:, None, None] * strengths[:, None] * molecules)
    variances = signal + to_dense(noise)
    log_likelihood = -(np.log(variances) + to_dense(squares) / variances).sum(axis=1) / 2
    likelihood = np.exp(log_likelihood - log_likelihood.max(axis=0)) + 1e-30
    prior = np.ones((len(_VARIANCES), 1), np.float32)
    for _ in range(_N_EM_ROUNDS):
        posterior = prior * likelihood
        posterior /= posterior.sum(axis=0)
        prior = posterior.mean(axis=1, keepdims=True) + 1e-6
    scores[1:] *= np.einsum("vg,vkg->kg", posterior, signal / variances)
    return scores
