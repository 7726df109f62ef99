"""The prior of the genes that depend on cell state, within one part of the data."""

from collections.abc import Mapping

import numpy as np

from skimpute.base import BaseCandidate, CellFeatures
from skimpute.components.candidates import GroupProfile, PooledProfile, SmootherCandidate
from skimpute.imputers.stacking._mixing import fit_mixing, predict_mixture
from skimpute.imputers.stacking._reference import CoarseGroups, CompressedEmbedding
from skimpute.preprocessing import thin_counts
from skimpute.utils import (
    CSR,
    Array,
    Estimator,
    clone_with_seed,
    compute_gene_moments,
    compute_row_totals,
    draw_seed,
    find_centroids,
    find_nearest_neighbors,
    hash_rows,
    predict_centroids,
    sample_indices,
)

_N_COMPONENTS = 48
#: Cells whose held-out molecules choose the weights; fewer lower the molecule gain.
_MAX_VALIDATION_CELLS = 2000
#: The mean size of the clusters that define a gene's peak level and cell-type batch effects.
_CELLS_PER_CLUSTER = 80


class StateModel:
    """A mixture of candidates for the counts ``X``, whose columns all have evidence of structure.

    Attributes
    ----------
    candidates : dict of str to BaseCandidate
    mixing : Mixing
    groups, clusters : ndarray of shape (n_cells,)
        The coarse and fine labels of the training cells.
    held_out_molecules : ndarray of shape (n_genes,)
        The molecules on which ``mixing.gene_gains`` was measured.
    """

    def __init__(
        self,
        X: CSR,
        weight: Array,
        templates: Mapping[str, Estimator],
        holdout: float,
        rng: np.random.Generator,
        n_jobs: int | None,
    ) -> None:
        kept, held_out = thin_counts(X, holdout, rng)
        clones = {name: clone_with_seed(c, draw_seed(rng)) for name, c in templates.items()}
        self.embedding = CompressedEmbedding(kept, _N_COMPONENTS, rng)
        self.coarse_groups = CoarseGroups(self.embedding.training_points, rng)
        n_groups = self.coarse_groups.n_groups
        self.candidates: dict[str, BaseCandidate] = {
            "pooled": PooledProfile(),
            "group": GroupProfile(n_groups),
            **{
                name: c if isinstance(c, BaseCandidate) else SmootherCandidate(c)
                for name, c in clones.items()
            },
        }
        self.n_neighbors = max(
            1, *(candidate.n_neighbors for candidate in self.candidates.values())
        )
        self.hashes = hash_rows(X)

        self.points = self.embedding.training_points
        cells = self._fit_candidates(kept, weight, n_jobs)
        rows = sample_indices(X.shape[0], _MAX_VALIDATION_CELLS, rng)
        odds, held_out = holdout / (1 - holdout), held_out[rows]
        self.mixing = fit_mixing(
            list(self.candidates.values()), cells.take(rows), held_out, odds, n_groups, n_jobs
        )
        self.held_out_molecules = compute_gene_moments(held_out).mean * len(rows)

        self.points = self.embedding.transform(X)
        self.groups = self._fit_candidates(X, weight, n_jobs).groups
        self.centroids = find_centroids(
            self.points, max(len(self.points) // _CELLS_PER_CLUSTER, n_groups), draw_seed(rng)
        )
        self.clusters = predict_centroids(self.points, self.centroids)

    def _fit_candidates(self, X: CSR, weight: Array, n_jobs: int | None) -> CellFeatures:
        cells = self._build_features(X, self.points, self.hashes, n_jobs)
        candidates = list(self.candidates.values())
        for index, candidate in enumerate(candidates):
            candidate._learn_after(candidates[:index], cells, weight, np.arange(X.shape[1]))
        return cells

    def _build_features(
        self, X: CSR, points: Array, hashes: Array, n_jobs: int | None = 1
    ) -> CellFeatures:
        neighbors, _ = find_nearest_neighbors(
            points, self.points, self.n_neighbors, (hashes, self.hashes), n_jobs
        )
        return CellFeatures(
            X, compute_row_totals(X), points, self.coarse_groups.predict(points), neighbors
        )

    def build_cell_features(self, X: CSR) -> CellFeatures:
        """Return the features of any cells."""
        return self._build_features(X, self.embedding.transform(X), hash_rows(X))

    def predict_prior(self, cells: CellFeatures, tier: int) -> Array:
        """Return the expected counts of cells of one ``tier``, before the gamma update."""
        return predict_mixture(self.candidates.values(), self.mixing.weights[tier], cells)
