"""The split of a large sample into parts, such as tissues, that are modelled separately."""

from functools import cache
from itertools import combinations

import numpy as np
from scipy.spatial.distance import squareform

from skimpute.denoiser._embedding import N_COMPONENTS, CompressedEmbedding
from skimpute.utils import (
    CSR,
    Array,
    compute_centroids,
    compute_group_sums,
    draw_seed,
    encode_one_hot,
    find_nearest_neighbors,
    find_pools,
    predict_centroids,
    register_state,
    safe_divide,
    sample_indices,
)

#: Samples up to this size fit one model's capacity. Also the size of the pilot sample.
_MAX_UNSPLIT_CELLS = 4500
#: A smaller part would lose more by its few cells than it gains by its own components. So would
#: one below the second size, unless it differs from the others by twice `_MIN_DIVERGENCE`.
_MIN_PART_CELLS, _SMALL_PART_CELLS = 150, 500
#: Parts must differ by this Jensen-Shannon divergence of their profiles, in nats. The lineages of
#: blood differ by about 0.09, and tissues by 0.13 or more.
_MIN_DIVERGENCE = 0.1
#: The largest fraction of the smaller side whose neighbours may be on the other side. A split
#: through a continuum would turn the two models' errors into a border between cells.
_MAX_CUT_FRACTION = 0.02
_N_CUT_NEIGHBORS = 10
_N_CENTROIDS = 96


@register_state(
    "tissue_router",
    {
        "n_parts": "=parts",
        "embedding": "",
        "centroids": "centroids _",
        "centroid_parts": "centroids < parts",
    },
)
class PartRouter:
    """Assigns each cell to a part, by its nearest centroid in an embedding of a pilot sample."""

    def __init__(self, X: CSR, rng: np.random.Generator) -> None:
        self.n_parts = 1
        self.embedding: CompressedEmbedding | None = None
        self.centroids, self.centroid_parts = np.empty((0, 0)), np.zeros(0, int)
        if X.shape[0] <= _MAX_UNSPLIT_CELLS:
            return
        pilot = X[sample_indices(X.shape[0], _MAX_UNSPLIT_CELLS // 2, rng)]
        embedding = CompressedEmbedding(pilot, N_COMPONENTS, rng, n_genes=2000, n_iter=2)
        points = embedding.training_points
        centroids = compute_centroids(points, find_pools(points, _N_CENTROIDS, draw_seed(rng)))
        if len(centroids) > 1:
            parts = _split_clusters(pilot, points, centroids, X.shape[0] / len(points))
            if parts.any():
                self.embedding, self.centroids, self.centroid_parts = embedding, centroids, parts
                self.n_parts = int(parts.max()) + 1

    def predict(self, X: CSR) -> tuple[Array, Array]:
        """Return the part of each row of the counts ``X``, and its coordinates among the parts."""
        if self.embedding is None:
            return np.zeros(X.shape[0], int), np.empty((X.shape[0], 0))
        points = self.embedding.transform(X)
        return self.centroid_parts[predict_centroids(points, self.centroids)], points


def _split_clusters(X: CSR, points: Array, centroids: Array, cells_per_row: float) -> Array:
    """Return the part of each centroid.

    Clusters are merged by average linkage on the neighbour graph until no two are connected by
    more than `_MAX_CUT_FRACTION`. Then parts that are too small or too similar are merged.
    """
    labels, n_clusters = predict_centroids(points, centroids), len(centroids)
    neighbors = labels[find_nearest_neighbors(points, points, _N_CUT_NEIGHBORS + 1)[0][:, 1:]]
    edges = np.zeros((n_clusters, n_clusters))
    np.add.at(edges, (labels[:, None], neighbors), 0.5 / _N_CUT_NEIGHBORS)
    edges, sums = edges + edges.T, compute_group_sums(X, labels, n_clusters)
    sizes, parts = np.bincount(labels, minlength=n_clusters), np.arange(n_clusters)

    # A merge changes one part, so most pairs recur.
    @cache
    def compute_mixture_entropy(*mixed_parts: tuple[int, ...]) -> float:
        profiles = [sums[list(part)].sum(axis=0) + 1e-9 for part in mixed_parts]
        mixture = sum(profile / profile.sum() for profile in profiles) / len(profiles)
        return float(-mixture @ np.log(mixture))

    def compute_divergence(*pair: tuple[int, ...]) -> float:
        return compute_mixture_entropy(*pair) - sum(map(compute_mixture_entropy, pair)) / 2

    while parts.any():
        members = encode_one_hot(parts, parts.max() + 1).T
        part_sizes = members @ sizes
        cut = safe_divide(members @ edges @ members.T, np.minimum.outer(part_sizes, part_sizes))
        np.fill_diagonal(cut, 0)
        first, second = np.unravel_index(cut.argmax(), cut.shape)
        if cut[first, second] <= _MAX_CUT_FRACTION:
            pairs = combinations((tuple(np.flatnonzero(row).tolist()) for row in members), 2)
            divergences = squareform([compute_divergence(*pair) for pair in pairs])
            np.fill_diagonal(divergences, np.inf)
            n_cells = part_sizes * cells_per_row
            divergences[np.minimum.outer(n_cells, n_cells) < _SMALL_PART_CELLS] /= 2
            is_small = n_cells.min() < _MIN_PART_CELLS
            first = part_sizes.argmin() if is_small else divergences.min(axis=1).argmin()
            second = divergences[first].argmin()
            if not is_small and divergences[first, second] >= _MIN_DIVERGENCE:
                break
        parts = np.unique(np.where(parts == second, first, parts), return_inverse=True)[1]
    return parts
