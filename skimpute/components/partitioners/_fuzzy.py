"""CPARI's partition: a consensus of fuzzy C-means at several resolutions."""

from collections.abc import Sequence

import numpy as np
from sklearn.cluster import kmeans_plusplus

from skimpute.components.partitioners._consensus import Consensus
from skimpute.components.partitioners._landmarks import LANDMARK_FIELDS, LandmarkPartitioner
from skimpute.preprocessing import log_normalize, select_by_dispersion
from skimpute.utils import (
    CSR,
    Array,
    PCAProjection,
    Seed,
    build_depth_polynomial,
    check_number,
    compute_gene_moments,
    compute_row_totals,
    draw_seed,
    find_nearest_neighbors,
    map_in_threads,
    register_state,
    safe_divide,
    take_columns,
)

_MIN_VARIABLE_GENES = 100


def fit_fuzzy_c_means(
    points: Array, n_clusters: int, fuzzifier: float, seed: int
) -> tuple[Array, Array]:
    """Return the centroids and the cells x clusters memberships of fuzzy C-means."""
    centroids = kmeans_plusplus(points, n_clusters, random_state=seed, n_local_trials=8)[0]
    squared_norms = (points**2).sum(axis=1)
    for _ in range(100):
        squares = squared_norms - 2 * centroids @ points.T + (centroids**2).sum(axis=1)[:, None]
        squares = np.maximum(squares, 1e-12)
        memberships = (squares.min(axis=0) / squares) ** (1 / (fuzzifier - 1))
        memberships /= memberships.sum(axis=0)
        membership_weights = memberships**fuzzifier
        previous = centroids
        centroids = safe_divide(
            membership_weights @ points, membership_weights.sum(axis=1, keepdims=True)
        )
        if ((centroids - previous) ** 2).sum() <= 1e-4 * squared_norms.mean():
            break
    return centroids, memberships.T


@register_state(
    "fuzzy_consensus_partitioner",
    LANDMARK_FIELDS
    | {
        "genes_": "_ < genes",
        "_depths": "cells",
        "memberships_": "cells _",
        "_centroids": "_ components",
    }
    | dict.fromkeys(
        ["_projection", "_consensus", "singular_values_", "cophenetic_correlation_", "_target_sum"],
        "",
    ),
)
class FuzzyConsensusPartitioner(LandmarkPartitioner):
    """Split cells into coarse blocks on which several fuzzy clusterings agree.

    Takes raw counts. Fuzzy C-means runs on principal components of the variable genes at each
    resolution. The singular values of the consensus give the number of blocks, and average
    linkage on it gives the blocks.

    Parameters
    ----------
    resolutions : sequence of int, default=(2, 4, 6, 8, 10)
        The number of clusters in each run.
    n_components : int, default=30
    fuzzifier : float, default=1.2
        Above 1. At the textbook value of 2, faint groups blur into equal memberships.
    threshold : float, default=0.14
        Each of the 30 largest singular values that holds this fraction of their sum is a block.
    random_state : int, RandomState or None, default=None

    Attributes
    ----------
    labels_ : ndarray of shape (n_cells,)
    n_clusters_ : int
    structure_ : float
        The leading eigenvalue over the noise edge; near 1 there is one group, and the
        attributes below are not set.
    genes_ : ndarray
        Indices of the variable genes.
    memberships_ : list of ndarray of shape (n_sampled_cells, n_clusters)
        One per resolution.
    singular_values_ : ndarray
        The largest of the consensus matrix.
    cophenetic_correlation_ : float
        How well the tree keeps the consensus distances, over all pairs of cells.

    Notes
    -----
    Genes are scaled, depth is regressed out, and components are shrunk by their fraction of
    signal. Where the threshold gives fewer than two blocks, the largest gap between singular
    values decides. A cut of the tree whose silhouette is clearly better overrules both.

    Examples
    --------
    >>> from skimpute.datasets import make_counts
    >>> X = make_counts(200, 600, 3, setting="umi", depth=2000, random_state=0).counts
    >>> FuzzyConsensusPartitioner(random_state=0).fit(X).n_clusters_
    3
    """

    _target_sum = 1e3

    def __init__(
        self,
        resolutions: Sequence[int] = (2, 4, 6, 8, 10),
        *,
        n_components: int = 30,
        fuzzifier: float = 1.2,
        threshold: float = 0.14,
        random_state: Seed = None,
    ) -> None:
        self.resolutions = resolutions
        self.n_components = n_components
        self.fuzzifier = fuzzifier
        self.threshold = threshold
        self.random_state = random_state

    def check_parameters(self) -> None:
        if np.ndim(self.resolutions) != 1 or len(self.resolutions) == 0:
            raise ValueError(f"resolutions={self.resolutions!r} must list numbers of clusters.")
        for resolution in self.resolutions:
            check_number("resolutions", resolution, 1)
        check_number("n_components", self.n_components, 1)
        check_number("fuzzifier", self.fuzzifier, 1.01, integer=False)
        check_number("threshold", self.threshold, 0, 1, integer=False)

    def _cluster(self, X: CSR, rng: np.random.Generator) -> tuple[Array, Array]:
        self.genes_, logs = map_in_threads(
            lambda function: function(X, self._target_sum), [select_by_dispersion, log_normalize]
        )
        if len(self.genes_) < _MIN_VARIABLE_GENES:
            self.genes_ = np.flatnonzero(compute_gene_moments(X).detected >= 3)
        self._depths = compute_row_totals(X)
        self._projection = PCAProjection(
            logs,
            self.n_components,
            draw_seed(rng),
            genes=self.genes_,
            standardize=True,
            covariates=build_depth_polynomial(self._depths),
        )
        points = self._embed(X)
        tasks = [(min(k, len(points)), self.fuzzifier, draw_seed(rng)) for k in self.resolutions]
        runs = list(map_in_threads(lambda task: fit_fuzzy_c_means(points, *task), tasks))
        self._centroids = [centroids for centroids, _ in runs]
        self.memberships_ = [memberships for _, memberships in runs]
        votes = self._predict_resolutions(points)
        self._consensus = Consensus(votes, self.threshold, points)
        self.singular_values_ = self._consensus.singular_values
        self.cophenetic_correlation_ = self._consensus.cophenetic_correlation
        return np.arange(len(points)), self._consensus.predict(votes)

    def _embed(self, X: CSR) -> Array:
        totals = compute_row_totals(X)
        logs = log_normalize(take_columns(X, self._projection.genes), self._target_sum, totals)
        scores = self._projection.project(logs, build_depth_polynomial(totals, self._depths))
        # The floor keeps the leading direction when none clears the noise edge in these genes.
        floor = 1e-3 * (np.arange(scores.shape[1]) == 0)
        return np.asarray(scores * np.maximum(self._projection.signal, floor))

    def _predict_resolutions(self, points: Array) -> Array:
        return np.hstack(
            [find_nearest_neighbors(points, centroids, 1)[0] for centroids in self._centroids]
        )

    def _assign(self, X: CSR) -> Array:
        return self._consensus.predict(self._predict_resolutions(self._embed(X)))
