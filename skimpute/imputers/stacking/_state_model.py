"""The prior of the genes that depend on cell state, within one part of the data."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from skimpute.base import BaseCandidate
from skimpute.components.candidates import (
    GroupProfile,
    PooledProfile,
    SmootherCandidate,
    share_results,
)
from skimpute.imputers._groups import iter_group_chunks
from skimpute.imputers.stacking._calibration import (
    LocalCalibration,
    find_clusterings,
    fit_calibration,
)
from skimpute.imputers.stacking._embedding import CoarseGroups, CompressedEmbedding
from skimpute.imputers.stacking._mixing import Mixing, fit_mixing, get_step_size, predict_mixture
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
    get_count_tags,
    hash_rows,
    map_in_threads,
    register_state,
    sample_indices,
)

_N_COMPONENTS = 48
#: Cells whose held-out molecules choose the weights; fewer lower the molecule gain.
_MAX_VALIDATION_CELLS = 2000


@register_state("state_model", {"weights": "tiers _ _", "tiers": "_ < tiers", "centroids": "_ _"})
@dataclass(frozen=True, eq=False)
class StateModel:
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
    calibration: LocalCalibration | None = None

    def build_cell_features(self, X: CSR) -> CellFeatures:
        """Return the features of any cells."""
        points = self.embedding.transform(X)
        return _build_features(
            X, points, self.coarse_groups, self.cell_index, self.n_cell_neighbors
        )

    def predict_prior(self, cells: CellFeatures, tier: int) -> Array:
        """Return the expected counts of cells of one ``tier``, before the gamma update."""
        prior = predict_mixture(self.candidates.values(), self.weights[tier], cells)
        return self.calibrate(prior, cells, tier)

    def calibrate(self, prior: Array, cells: CellFeatures, tier: int) -> Array:
        """Apply the calibration to the mixture ``prior``, in place."""
        if self.calibration is not None and tier == len(self.weights) - 1:
            prior *= self.calibration.predict(cells.points)
        return prior


class StateFit(NamedTuple):
    """A `StateModel`, and what its fit found besides."""

    model: StateModel
    mixing: Mixing
    #: The molecules on which ``mixing.gene_gains`` was measured.
    n_held_out: float
    cells: CellFeatures
    #: The prior of each training cell.
    priors: Array


def _build_features(
    X: CSR, points: Array, groups: CoarseGroups, index: NeighborIndex | None, n_neighbors: int
) -> CellFeatures:
    neighbors = (
        np.empty((len(points), 0), np.int32)
        if index is None
        else index.search(points, X, n_neighbors)[0]
    )
    return CellFeatures(X, compute_row_totals(X), points, groups.predict(points), neighbors)


def fit_state_model(
    X: CSR,
    weight: Array,
    templates: Mapping[str, Estimator],
    holdout: float,
    rng: np.random.Generator,
) -> StateFit:
    """Fit the weights to held-out molecules of ``X``, and then the candidates to all of them."""
    kept, held_out = thin_counts(X, holdout, rng)
    clones = {name: clone_with_seed(c, draw_seed(rng)) for name, c in templates.items()}
    embedding = CompressedEmbedding(kept, _N_COMPONENTS, rng)
    groups = CoarseGroups(embedding.training_points, rng)
    candidates: dict[str, BaseCandidate] = {
        "pooled": PooledProfile(),
        "group": GroupProfile(groups.n_groups),
    }
    candidates |= {
        name: c if isinstance(c, BaseCandidate) else SmootherCandidate(c)
        for name, c in clones.items()
    }
    n_neighbors = max(get_count_tags(c).n_cell_neighbors for c in candidates.values())

    def fit_candidates(counts: CSR, points: Array) -> tuple[CellFeatures, NeighborIndex | None]:
        index = NeighborIndex(points, hash_rows(counts)) if n_neighbors else None
        cells = _build_features(counts, points, groups, index, n_neighbors)
        with share_results():
            for candidate in candidates.values():
                candidate.learn(cells, weight, np.arange(X.shape[1]))
        return cells, index

    cells, _ = fit_candidates(kept, embedding.training_points)
    rows = sample_indices(X.shape[0], _MAX_VALIDATION_CELLS, rng)
    held_out = held_out[rows]
    mixing = fit_mixing(
        list(candidates.values()),
        cells.take(rows),
        held_out,
        holdout / (1 - holdout),
        groups.n_groups,
    )
    cells, index = fit_candidates(X, embedding.transform(X))
    clusterings = find_clusterings(cells.points, groups.n_groups, rng)
    model = StateModel(
        embedding,
        groups,
        candidates,
        index,
        n_neighbors,
        mixing.weights,
        mixing.tiers,
        clusterings[0],
    )

    priors, tiers = np.empty(X.shape, np.float32), mixing.tiers[cells.groups]
    steps = [
        (rows, cells.take(rows), tiers[rows[0]])
        for rows in iter_group_chunks(tiers, get_step_size(X.shape[1]))
    ]

    def predict_step(step: tuple[Array, CellFeatures, int]) -> None:
        priors[step[0]] = model.predict_prior(*step[1:])

    def calibrate_step(step: tuple[Array, CellFeatures, int]) -> None:
        priors[step[0]] = model.calibrate(priors[step[0]], *step[1:])

    list(map_in_threads(predict_step, steps, None, len(steps)))
    model = replace(model, calibration=fit_calibration(clusterings, cells, priors))
    list(map_in_threads(calibrate_step, steps, None, len(steps)))
    return StateFit(model, mixing, float(held_out.sum()), cells, priors)
