"""The embedding in which cells get their groups, clusters and neighbours."""

from typing import Any

import numpy as np
from scipy.spatial.distance import pdist, squareform

from skimpute.preprocessing import select_within_batches
from skimpute.utils import (
    CSR,
    MIN_POOLED_CELLS,
    Array,
    PearsonEmbedding,
    cluster_ward,
    compute_centroids,
    draw_seed,
    find_nearest_neighbors,
    merge_small_clusters,
    register_state,
    sample_indices,
    take_columns,
    to_dense,
)

N_COMPONENTS = 48
_N_WITHIN_BATCH_GENES, _MAX_EMBEDDED_CELLS = 2000, 6000
#: Cells on which Ward linkage runs; its distance matrix is then 8 MB.
_N_LANDMARKS = 1000
#: As in tsImpute's partitions.
_MAX_GROUPS = 20
#: A Ward cluster with fewer landmarks has no stable centroid.
_MIN_GROUP_LANDMARKS = 5
#: Squared norms below this fraction of the median are compressed by less than a third.
_COMPRESSION_FRACTION = 0.2
#: Lower bound of the compression radius, in standard deviations of noise, so that data with
#: little signal are not inflated to the unit sphere.
_NOISE_RADIUS = 5.0
#: Distances within a Gaussian group rarely exceed four times their median.
_OUTLIER_MEDIANS = 4
#: Half the radius of the unit ball: a smaller distance is ordinary spread.
_MIN_OUTLIER_DISTANCE = 0.5


@register_state("compressed_embedding", {"embedding": "", "n_signal": "", "radius": ""})
class CompressedEmbedding:
    """The signal components of a `PearsonEmbedding`, mapped into the unit ball.

    Attributes
    ----------
    training_points : ndarray of shape (n_cells, n_signal)
        Not stored in a model file.
    """

    def __init__(self, X: CSR, n_components: int, rng: np.random.Generator, **options: Any) -> None:
        self.embedding = PearsonEmbedding(X, n_components, draw_seed(rng), **options)
        self.n_signal = max(np.count_nonzero(self.embedding.projection.signal), 1)
        points = self.embedding.transform(X)
        median_square = float(np.median((points**2).sum(axis=1)))
        self.radius = max(_COMPRESSION_FRACTION * median_square, _NOISE_RADIUS**2)
        self.training_points = self._compress(points)

    def _compress(self, points: Array) -> Array:
        """Return ``points / sqrt(norm**2 + radius)``, which compares distant cells by angle."""
        points = points[:, : self.n_signal]
        return np.asarray(points / np.sqrt((points**2).sum(axis=1, keepdims=True) + self.radius))

    def transform(self, X: CSR) -> Array:
        """Return the coordinates of the counts ``X``."""
        return self._compress(self.embedding.transform(X))


@register_state(
    "coarse_groups",
    {"centroids": "_ _", "outlier_distance": "", "n_groups": ""},
    non_finite={"outlier_distance": np.inf},
)
class CoarseGroups:
    """Ward clusters of the embedding, and one more group for cells far from all of them.

    A population too rare to be a cluster would otherwise get the profile of a uniform group.
    """

    def __init__(self, points: Array, rng: np.random.Generator) -> None:
        landmarks = points[sample_indices(len(points), _N_LANDMARKS, rng)]
        labels = np.zeros(len(landmarks), int)
        if landmarks.any() and len(landmarks) > 2:
            labels, _ = cluster_ward(squareform(pdist(landmarks)), _MAX_GROUPS)
        sizes = np.bincount(labels)
        groups = np.flatnonzero(sizes >= min(_MIN_GROUP_LANDMARKS, sizes.max()))
        centroids = np.array([landmarks[labels == group].mean(axis=0) for group in groups])
        self.centroids = compute_centroids(points, merge_small_clusters(points, centroids))
        labels, distances = find_nearest_neighbors(points, self.centroids, 1)
        distances = distances[:, 0]
        threshold = max(_OUTLIER_MEDIANS * float(np.median(distances)), _MIN_OUTLIER_DISTANCE)
        is_outlier = distances > threshold
        inlier_sizes = np.bincount(labels[~is_outlier, 0], minlength=len(self.centroids))
        has_outliers = min(is_outlier.sum(), inlier_sizes.min()) >= MIN_POOLED_CELLS
        self.outlier_distance = threshold if has_outliers else np.inf
        self.n_groups = len(self.centroids) + int(has_outliers)

    def predict(self, points: Array) -> Array:
        """Return the group of each point."""
        indices, distances = find_nearest_neighbors(points, self.centroids, 1)
        is_outlier = distances[:, 0] > self.outlier_distance
        return np.where(is_outlier, len(self.centroids), indices[:, 0]).astype(np.int64)


@register_state("within_batch_embedding", {"genes": "_", "embedding": ""})
class WithinBatchEmbedding:
    """A `CompressedEmbedding` of genes that vary within batches, as the input of integration."""

    def __init__(self, X: CSR, batches: Array, rng: np.random.Generator) -> None:
        self.genes = select_within_batches(X, batches, _N_WITHIN_BATCH_GENES)
        rows = sample_indices(X.shape[0], _MAX_EMBEDDED_CELLS, rng)
        self.embedding = CompressedEmbedding(take_columns(X[rows], self.genes), N_COMPONENTS, rng)

    def transform(self, X: CSR) -> Array:
        """Return the coordinates of the counts ``X``."""
        return to_dense(self.embedding.transform(take_columns(X, self.genes)))
