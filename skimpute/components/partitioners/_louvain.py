"""Graph clustering in the manner of Seurat, for tsImpute's ablation."""

from typing import Self

import numpy as np
import scipy.sparse as sp
from sklearn.base import BaseEstimator, ClusterMixin
from sklearn.utils.validation import validate_data

from skimpute.utils import (
    Matrix,
    PCAProjection,
    Seed,
    draw_seed,
    find_nearest_neighbors,
    make_rng,
    register_state,
    to_csr,
)


@register_state("louvain_clusterer", {"n_features_in_": "", "labels_": "_"})
class LouvainClusterer(ClusterMixin, BaseEstimator):
    """NetworkX's Louvain communities of a shared-neighbour graph in scaled principal components.

    Takes dense log-normalised values. The defaults are Seurat's, as the tsImpute paper set them.

    Parameters
    ----------
    resolution : float, default=0.8
    n_components : int, default=10
    n_neighbors : int, default=20
    random_state : int, RandomState or None, default=None

    Attributes
    ----------
    labels_ : ndarray of shape (n_cells,)

    Examples
    --------
    >>> X = np.repeat(np.eye(2), 25, axis=0) + np.random.default_rng(0).normal(0, 0.01, (50, 2))
    >>> np.bincount(LouvainClusterer(random_state=0).fit_predict(X))
    array([25, 25])
    """

    def __init__(
        self,
        resolution: float = 0.8,
        *,
        n_components: int = 10,
        n_neighbors: int = 20,
        random_state: Seed = None,
    ) -> None:
        self.resolution = resolution
        self.n_components = n_components
        self.n_neighbors = n_neighbors
        self.random_state = random_state

    def fit(self, X: Matrix, y: None = None) -> Self:
        """Cluster the rows of ``X``."""
        import networkx

        values, rng = to_csr(validate_data(self, X)), make_rng(self.random_state)
        projection = PCAProjection(values, self.n_components, draw_seed(rng), standardize=True)
        points = projection.transform(values)
        neighbors, _ = find_nearest_neighbors(points, points, self.n_neighbors)
        n, k = neighbors.shape
        adjacency = sp.csr_array(
            (np.ones(n * k), neighbors.ravel(), np.arange(n + 1) * k), shape=(n, n)
        )
        overlap = sp.triu(adjacency @ adjacency.T, 1, "csr")
        overlap.data /= 2 * k - overlap.data
        overlap.data[overlap.data < 1 / 15] = 0
        overlap.eliminate_zeros()
        communities = networkx.community.louvain_communities(
            networkx.from_scipy_sparse_array(overlap),
            resolution=self.resolution,
            seed=draw_seed(rng),
        )
        self.labels_ = np.empty(n, np.int64)
        for label, members in enumerate(communities):
            self.labels_[list(members)] = label
        return self
