"""The prior of the structured genes within one part: a calibrated mixture of candidates."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from operator import call
from typing import NamedTuple

import numpy as np
from sklearn.utils import gen_batches

from skimpute.base import BaseCandidate
from skimpute.components.candidates import GroupProfile, PooledProfile, SmootherCandidate
from skimpute.denoiser._calibration import LocalCalibration, find_clusterings, fit_calibration
from skimpute.denoiser._embedding import N_COMPONENTS, CoarseGroups, CompressedEmbedding
from skimpute.denoiser._folds import FoldEmbedding
from skimpute.denoiser._mixing import Mixing, fit_mixing, get_step_size, mix_candidates
from skimpute.denoiser._score_test import Evidence
from skimpute.preprocessing import thin_counts
from skimpute.utils import (
    CSR,
    Array,
    CellFeatures,
    Estimator,
    NeighborIndex,
    Sample,
    add_fields,
    clone_with_seed,
    compute_row_totals,
    draw_seed,
    hash_rows,
    map_in_threads,
    register_state,
    sample_indices,
    take_columns,
)

#: Cells whose held-out molecules choose the weights; fewer lower the molecule gain.
_MAX_VALIDATION_CELLS = 2000


@register_state(
    "state_model",
    {"weights": "tiers _ _", "tiers": "_ < tiers", "centroids": "_ _"},
    migrations=[add_fields(folds=None)],
)
@dataclass(frozen=True, eq=False)
class Mixture:
    """A mixture of candidates, for counts whose columns all have evidence of structure."""

    embedding: CompressedEmbedding
    coarse_groups: CoarseGroups
    candidates: dict[str, BaseCandidate]
    #: The training cells, only if a candidate reads ``n_cell_neighbors`` of them.
    cell_index: NeighborIndex | None
    n_cell_neighbors: int
    #: The weights of `Mixing` for each tier, and each group's tier. A fit has one tier; files from
    #: before release 1.0 have three.
    weights: Array
    tiers: Array
    #: The clusters in which batch effects are estimated.
    centroids: Array
    #: For the cells of the last tier; ``None`` if the mixture has no gain.
    calibration: LocalCalibration | None
    #: Of all genes; ``None`` in a model from before release 1.0.
    folds: FoldEmbedding | None

    def build_cell_features(self, X: CSR, genes: Array) -> CellFeatures:
        """Return the features of the counts ``X``, whose structured columns are ``genes``."""
        points = self.embedding.transform(counts := take_columns(X, genes))
        cells = _build_features(
            counts, points, self.coarse_groups, self.cell_index, self.n_cell_neighbors
        )
        if self.folds is None:
            return cells
        return cells._replace(
            fold_points=self.folds.transform(X), gene_folds=self.folds.gene_folds[genes]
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
    sample: Sample,
    genes: Array,
    evidence: Evidence,
    unfitted_candidates: Mapping[str, Estimator],
    holdout: float,
    rng: np.random.Generator,
) -> MixtureFit:
    """Fit the weights to held-out molecules of ``genes``, and then the candidates to all."""
    X, weight = take_columns(sample.X, genes), sample.weight
    kept, held_out = thin_counts(X, holdout, rng)
    clones = {name: clone_with_seed(c, draw_seed(rng)) for name, c in unfitted_candidates.items()}
    embedding = CompressedEmbedding(kept, N_COMPONENTS, rng)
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
        cells = cells._replace(
            fold_points=evidence.fold_points, gene_folds=evidence.folds.gene_folds[genes]
        )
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
    mixing = fit_mixing(members, cells.take(rows), held_out[rows], holdout / (1 - holdout))
    cells, index = fit_candidates(X, points)
    priors, calibration = np.empty(X.shape, np.float32), None
    steps = list(gen_batches(len(priors), get_step_size(len(genes))))

    def predict_rows(rows: slice) -> None:
        priors[rows] = mix_candidates(members, mixing.weights, cells.take(rows))

    def calibrate_rows(factors: LocalCalibration, rows: slice) -> None:
        priors[rows] *= factors.predict(points[rows])

    list(map_in_threads(predict_rows, steps))
    if mixing.gains.any():
        calibration = fit_calibration(clusterings, cells, priors)
        list(map_in_threads(partial(calibrate_rows, calibration), steps))
    mixture = Mixture(
        embedding=embedding,
        coarse_groups=groups,
        candidates=candidates,
        cell_index=index,
        n_cell_neighbors=n_neighbors,
        weights=mixing.weights[None],
        tiers=np.zeros(groups.n_groups, int),
        centroids=clusterings[0],
        calibration=calibration,
        folds=evidence.folds,
    )
    return MixtureFit(mixture, mixing, cells, priors)
