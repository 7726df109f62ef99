"""The prior of the genes that depend on cell state, within one part of the data."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np

from skimpute.base import BaseCandidate
from skimpute.components.candidates import (
    GroupProfile,
    PooledProfile,
    SmootherCandidate,
)
from skimpute.imputers.stacking._calibration import (
    LocalCalibration,
    find_clusterings,
    fit_calibration,
)
from skimpute.imputers.stacking._embedding import CoarseGroups, CompressedEmbedding
from skimpute.imputers.stacking._mixing import Mixing, fit_mixing
from skimpute.imputers.stacking._mixture import Mixture, get_step_size, prepare_shares
from skimpute.preprocessing import thin_counts
from skimpute.utils import (
    CSR,
    Array,
    CellFeatures,
    Estimator,
    NeighborIndex,
    RowProduct,
    RowTerm,
    clone_with_seed,
    compute_in_threads,
    compute_row_totals,
    draw_seed,
    get_count_tags,
    hash_rows,
    predict_centroids,
    register_state,
    run_concurrently,
    sample_indices,
    share_results,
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

    def build_mixture(self, cells: CellFeatures, tier: int) -> Mixture:
        """Return the expected counts of cells of one ``tier``, before the gamma update."""
        shares = (
            (prepare_shares(candidate, cells), weight)
            for candidate, weight in zip(self.candidates.values(), self.weights[tier], strict=True)
            if weight.any()
        )
        return Mixture(shares, cells.totals, self.build_factors(cells.points, tier))

    def build_factors(self, points: Array, tier: int) -> list[RowTerm]:
        """Return the calibration of cells of one ``tier``, if they have one."""
        if self.calibration is None or tier < len(self.weights) - 1:
            return []
        return [self.calibration.build_term(points)]

    def sort_cells(self, cells: CellFeatures) -> tuple[Array, dict[int, Array]]:
        """Return each cell's cluster, and for each tier its cells' indices, sorted by cluster.

        Similar cells read the same rows of the candidates' tables.
        """
        clusters, tiers = predict_centroids(cells.points, self.centroids), self.tiers[cells.groups]
        order = np.argsort(clusters, kind="stable")
        return clusters, {int(tier): order[tiers[order] == tier] for tier in np.unique(tiers)}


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


def _learn_in_turn(cells: CellFeatures, weight: Array, candidates: list[BaseCandidate]) -> None:
    for candidate in candidates:
        candidate.learn(cells, weight, np.arange(cells.counts.shape[1]))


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
    groups, points = run_concurrently(
        lambda: CoarseGroups(embedding.training_points, rng), lambda: embedding.transform(X)
    )
    candidates: dict[str, BaseCandidate] = {
        "pooled": PooledProfile(),
        "group": GroupProfile(groups.n_groups),
    }
    candidates |= {
        name: c if isinstance(c, BaseCandidate) else SmootherCandidate(c)
        for name, c in clones.items()
    }
    n_neighbors = max(get_count_tags(c).n_cell_neighbors for c in candidates.values())
    # Candidates of one class can share a factorisation, so they learn in one task.
    by_class: dict[type, list[BaseCandidate]] = {}
    for candidate in candidates.values():
        by_class.setdefault(type(candidate), []).append(candidate)

    def fit_candidates(counts: CSR, points: Array) -> tuple[CellFeatures, NeighborIndex | None]:
        index = NeighborIndex(points, hash_rows(counts)) if n_neighbors else None
        cells = _build_features(counts, points, groups, index, n_neighbors)
        with share_results():
            compute_in_threads(partial(_learn_in_turn, cells, weight), by_class.values())
        return cells, index

    rows = sample_indices(X.shape[0], _MAX_VALIDATION_CELLS, rng)
    (cells, _), clusterings, held_out = run_concurrently(
        lambda: fit_candidates(kept, embedding.training_points),
        lambda: find_clusterings(points, groups.n_groups, rng),
        lambda: held_out[rows],
    )
    mixing = fit_mixing(
        list(candidates.values()), cells, rows, held_out, holdout / (1 - holdout), groups.n_groups
    )
    cells, index = fit_candidates(X, points)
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
    model, priors = _calibrate_model(model, clusterings, cells)
    return StateFit(model, mixing, float(held_out.sum()), cells, priors)


def _calibrate_model(
    model: StateModel, clusterings: list[Array], cells: CellFeatures
) -> tuple[StateModel, Array]:
    """Return ``model`` with a calibration to its training ``cells``, and their priors under it."""
    priors = np.empty(cells.counts.shape, np.float32)
    tasks = [
        (tier, rows)
        for tier, tier_rows in model.sort_cells(cells)[1].items()
        for rows in np.array_split(tier_rows, -(-len(tier_rows) // get_step_size(priors.shape[1])))
    ]

    def predict_rows(task: tuple[int, Array]) -> None:
        tier, rows = task
        priors[rows] = model.build_mixture(cells.take(rows), tier).predict()

    compute_in_threads(predict_rows, tasks)
    calibrated = replace(model, calibration=fit_calibration(clusterings, cells, priors))

    def calibrate_rows(task: tuple[int, Array]) -> None:
        tier, rows = task
        if factors := calibrated.build_factors(cells.points[rows], tier):
            priors[rows] = RowProduct(factors).evaluate(initial=priors[rows])

    compute_in_threads(calibrate_rows, tasks)
    return calibrated, priors
