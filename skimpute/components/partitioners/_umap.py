"""tsImpute's second partition: Ward linkage in a UMAP layout."""

import numpy as np
from scipy.spatial.distance import pdist, squareform

from skimpute.components.partitioners._landmarks import (
    LANDMARK_FIELDS,
    LandmarkPartitioner,
    NeighborVote,
)
from skimpute.preprocessing import log_normalize
from skimpute.utils import (
    CSR,
    Array,
    Seed,
    check_number,
    cluster_ward,
    compute_gene_moments,
    compute_umap,
    draw_seed,
    register_state,
    sample_indices,
    select_top_indices,
    take_columns,
    to_dense,
)


@register_state(
    "umap_partitioner",
    LANDMARK_FIELDS
    | {"silhouettes_": "_", "embedding_": "landmarks _", "_vote": "", "_target_sum": ""},
)
class UMAPPartitioner(LandmarkPartitioner):
    """Group cells by Ward linkage in a UMAP of their log counts per million.

    Takes raw or partly filled counts. The cut with the best mean silhouette is kept.

    Parameters
    ----------
    n_components : int, default=10
        Dimensions of the layout.
    n_neighbors : int, default=5
        UMAP's neighbourhood, the cell itself included.
    min_dist : float, default=0.01
    max_clusters : int, default=20
        The maximum number of groups to try.
    n_landmarks : int, default=1000
        The maximum number of cells to embed. Others take the vote of their nearest landmarks,
        because UMAP's embedding of a new cell depends on the other cells in the call.
    random_state : int, RandomState or None, default=None

    Attributes
    ----------
    labels_ : ndarray of shape (n_cells,)
    n_clusters_ : int
    structure_ : float
        The leading eigenvalue over the noise edge; near 1 there is one group.
    embedding_ : ndarray of shape (n_landmarks, n_components)
        The layout, if there was structure.
    silhouettes_ : ndarray
        The mean silhouette for 1, 2, ... groups, if there was structure.

    Examples
    --------
    >>> from skimpute.datasets import make_counts
    >>> X = make_counts(200, 600, 3, setting="umi", depth=2000, random_state=0).counts
    >>> UMAPPartitioner(random_state=0).fit(X).n_clusters_
    3
    """

    _target_sum = 1e6

    def __init__(
        self,
        n_components: int = 10,
        *,
        n_neighbors: int = 5,
        min_dist: float = 0.01,
        max_clusters: int = 20,
        n_landmarks: int = 1000,
        random_state: Seed = None,
    ) -> None:
        self.n_components = n_components
        self.n_neighbors = n_neighbors
        self.min_dist = min_dist
        self.max_clusters = max_clusters
        self.n_landmarks = n_landmarks
        self.random_state = random_state

    def check_parameters(self) -> None:
        check_number("n_components", self.n_components, 1)
        check_number("n_neighbors", self.n_neighbors, 2)
        check_number("min_dist", self.min_dist, 0, 1, integer=False)
        check_number("max_clusters", self.max_clusters, 1)
        check_number("n_landmarks", self.n_landmarks, 10)

    def _cluster(self, X: CSR, rng: np.random.Generator) -> tuple[Array, Array]:
        landmarks = sample_indices(X.shape[0], self.n_landmarks, rng)
        logs = log_normalize(X[landmarks], self._target_sum)
        dense = to_dense(
            take_columns(logs, select_top_indices(compute_gene_moments(logs).variance, 2000))
        )
        self.embedding_ = self._compute_embedding(dense - dense.mean(axis=0), draw_seed(rng))
        distances = squareform(pdist(self.embedding_))
        labels, self.silhouettes_ = cluster_ward(distances, self.max_clusters)
        self._vote = NeighborVote(logs, labels, draw_seed(rng))
        return landmarks, labels

    def _compute_embedding(self, points: Array, seed: int) -> Array:
        products = points @ points.T
        squared_norms = products.diagonal()
        distances = np.sqrt(np.maximum(squared_norms[:, None] - 2 * products + squared_norms, 0))
        np.fill_diagonal(distances, -1)
        k = min(self.n_neighbors, len(points) - 1)
        neighbor_indices = np.argpartition(distances, np.arange(k), axis=1)[:, :k]
        neighbor_distances = np.maximum(np.take_along_axis(distances, neighbor_indices, axis=1), 0)
        return compute_umap(
            points, (neighbor_indices, neighbor_distances), self.n_components, self.min_dist, seed
        )

    def _assign(self, X: CSR) -> Array:
        return self._vote.predict(log_normalize(X, self._target_sum))
