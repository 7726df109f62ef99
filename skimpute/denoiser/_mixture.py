"""The prior of the structured genes within one part: a calibrated mixture of candidates."""

from collections.abc import Mapping
from dataclasses import dataclass
from operator import call
from typing import NamedTuple

import numpy as np

from skimpute.base import BaseCandidate
from skimpute.components.candidates import GroupProfile, PooledProfile, SmootherCandidate
from skimpute.denoiser._calibration import LocalCalibration, find_clusterings, fit_calibration
from skimpute.denoiser._embedding import CoarseGroups, CompressedEmbedding
from skimpute.denoiser._mixing import Mixing, fit_mixing, get_step_size, mix_candidates
from skimpute.preprocessing import thin_counts
from skimpute.utils import (
    CSR,
    Array,
    CellFeatures,
    Estimator,
    NeighborIndex,
    clone_with_seed,
    compute_row_totals,
    draw_seed,
    hash_rows,
    iter_group_chunks,
    map_in_threads,
    register_state,
    sample_indices,
)

_N_COMPONENTS = 48
#: Cells whose held-out molecules choose the weights; fewer lower the molecule gain.
_MAX_VALIDATION_CELLS = 2000


@register_state("state_model", {"weights": "tiers _ _", "tiers": "_ < tiers", "centroids": "_ _"})
@dataclass(frozen=True, eq=False)
class Mixture:
    """A mixture of candidates, for counts whose columns all have evidence of structure."""

    embedding: CompressedEmbedding
    coarse_groups: CoarseGroups
    candidates: dict[str, BaseCandidate]
    #: The training cells, only if a candidate reads ``n_cell_neighbors`` of them.
    cell_index: NeighborIndex | None
    n_cell_neighbors: int
    #: As in `Mixing`.
    weights: Array
    tiers: Array
    #: The clusters in which batch effects are estimated.
    centroids: Array
    #: For the cells of the highest tier; a uniform group has nothing to calibrate.
    calibration: LocalCalibration | None

    def build_cell_features(self, X: CSR) -> CellFeatures:
        """Return the features of any cells."""
        points = self.embedding.transform(X)
        return _build_features(
            X, points, self.coarse_groups, self.cell_index, self.n_cell_neighbors
        )

    def predict(self, cells: CellFeatures, tier: int) -> Array:
        """Return the expected counts of cells of one ``tier``, before the gamma update."""
        expected = mix_candidates(self.candidates.values(), self.weights[tier], cells)
        if self.calibration is not None and tier == len(self.weights) - 1:
            expected *= self.calibration.predict(cells.points)
        return expected


class MixtureFit(NamedTuple):
    """A `Mixture`, and what its fit found besides."""

    mixture: Mixture
    mixing: Mixing
    #: The molecules on which ``mixing.gene_gains`` was measured.
    n_held_out: float
    cells: CellFeatures
    #: The prior of each training cell.
    priors: Array


def _build_features(
    X: CSR, points: Array, groups: CoarseGroups, index: NeighborIndex | None, n_neighbors: int
) -> CellFeatures:
    neighbors = np.empty((len(points), 0), np.int32)
    if index is not None:
        neighbors = index.search(points, X, n_neighbors)[0]
    return CellFeatures(X, compute_row_totals(X), points, groups.predict(points), neighbors)


def fit_mixture(
    X: CSR,
    weight: Array,
    unfitted_candidates: Mapping[str, Estimator],
    holdout: float,
    rng: np.random.Generator,
) -> MixtureFit:
    """Fit the weights to held-out molecules of ``X``, and then the candidates to all of them."""
    kept, held_out = thin_counts(X, holdout, rng)
    clones = {name: clone_with_seed(c, draw_seed(rng)) for name, c in unfitted_candidates.items()}
    embedding = CompressedEmbedding(kept, _N_COMPONENTS, rng)
    groups, points = map_in_threads(
        call, [lambda: CoarseGroups(embedding.training_points, rng), lambda: embedding.transform(X)]
    )
    candidates: dict[str, BaseCandidate] = {
        "pooled": PooledProfile(),
        "group": GroupProfile(groups.n_groups),
    }
    for name, candidate in clones.items():
        candidates[name] = (
            candidate if isinstance(candidate, BaseCandidate) else SmootherCandidate(candidate)
        )
    members = list(candidates.values())
    n_neighbors = max(candidate.count_cell_neighbors() for candidate in members)

    def fit_candidates(counts: CSR, points: Array) -> tuple[CellFeatures, NeighborIndex | None]:
        index = NeighborIndex(points, hash_rows(counts)) if n_neighbors else None
        cells = _build_features(counts, points, groups, index, n_neighbors)
        list(map_in_threads(lambda c: c.learn(cells, weight, np.arange(X.shape[1])), members))
        return cells, index

    rows = sample_indices(X.shape[0], _MAX_VALIDATION_CELLS, rng)
    (cells, _), clusterings = map_in_threads(
        call,
        [
            lambda: fit_candidates(kept, embedding.training_points),
            lambda: find_clusterings(points, groups.n_groups, rng),
        ],
    )
    held_out, odds = held_out[rows], holdout / (1 - holdout)
    mixing = fit_mixing(members, cells.take(rows), held_out, odds, groups.n_groups)
    cells, index = fit_candidates(X, points)
    priors, tiers = np.empty(X.shape, np.float32), mixing.tiers[cells.groups]
    steps = list(iter_group_chunks(tiers, get_step_size(X.shape[1])))

    def predict_rows(rows: Array) -> None:
        priors[rows] = mix_candidates(members, mixing.weights[tiers[rows[0]]], cells.take(rows))

    def calibrate_rows(rows: Array) -> None:
        if tiers[rows[0]] == len(mixing.weights) - 1:
            priors[rows] *= calibration.predict(points[rows])

    list(map_in_threads(predict_rows, steps))
    calibration = fit_calibration(clusterings, cells, priors)
    list(map_in_threads(calibrate_rows, steps))
    mixture = Mixture(
        embedding=embedding,
        coarse_groups=groups,
        candidates=candidates,
        cell_index=index,
        n_cell_neighbors=n_neighbors,
        weights=mixing.weights,
        tiers=mixing.tiers,
        centroids=clusterings[0],
        calibration=calibration,
    )
    return MixtureFit(mixture, mixing, float(held_out.sum()), cells, priors)
