"""Thread-count-invariant k-means, and Ward linkage cut by silhouette."""

import numpy as np
from scipy.cluster.hierarchy import fcluster, linkage
from scipy.spatial.distance import squareform
from sklearn.cluster import kmeans_plusplus

from skimpute.utils.conversion import to_dense
from skimpute.utils.extmath import encode_one_hot, encode_sparse_one_hot, safe_divide
from skimpute.utils.jit import compile_kernel
from skimpute.utils.neighbors import find_nearest_neighbors
from skimpute.utils.typing import Array

#: The fewest cells behind any profile or centroid that a denoiser stores.
MIN_POOLED_CELLS = 10


def compute_centroids(points: Array, labels: Array) -> Array:
    """Return the mean point of each of the consecutive ``labels``."""
    return np.asarray(encode_sparse_one_hot(labels).T @ points / np.bincount(labels)[:, None])


@compile_kernel(fastmath={"contract"})
def _seed_centroids(transposed: Array, draws: Array) -> Array:
    """Return the indices of k-means++; scikit-learn's is ten times slower for many centroids."""
    nearest, squares = np.full((2, transposed.shape[1]), 1e9, np.float32)
    indices = np.empty(len(draws), np.int64)
    for k in range(len(draws)):
        cumulative = np.cumsum(nearest.astype(np.float64))
        indices[k] = min(np.searchsorted(cumulative, draws[k] * cumulative[-1]), len(nearest) - 1)
        squares[:] = 0
        for d in range(len(transposed)):
            row, center = transposed[d], transposed[d, indices[k]]
            for i in range(len(row)):
                squares[i] += (row[i] - center) ** 2
        np.minimum(nearest, squares, nearest)
    return indices


def find_pools(points: Array, max_pools: int, seed: int) -> Array:
    """Return consecutive k-means labels, with clusters under `MIN_POOLED_CELLS` merged away."""
    draws = np.random.default_rng(seed).random(max(max_pools, 1))
    centroids = points[_seed_centroids(to_dense(points.T), draws)]
    return merge_small_clusters(points, _refine_centroids(points, centroids, 3))


def merge_small_clusters(points: Array, centroids: Array) -> Array:
    """Label points by their nearest centroid, among those that get `MIN_POOLED_CELLS` points."""
    labels, is_kept = predict_centroids(points, centroids), np.ones(len(centroids), bool)
    for limit in range(1, MIN_POOLED_CELLS):
        sizes = np.bincount(labels, minlength=len(centroids))
        is_small = is_kept & (sizes <= limit) & (np.arange(len(sizes)) != sizes.argmax())
        is_kept &= ~is_small
        if (rows := np.flatnonzero(is_small[labels])).size:
            labels[rows] = np.flatnonzero(is_kept)[
                predict_centroids(points[rows], centroids[is_kept])
            ]
    return np.unique(labels, return_inverse=True)[1]


def find_centroids(points: Array, max_centroids: int, seed: int, n_rounds: int = 5) -> Array:
    """Return at most ``max_centroids`` k-means centroids, independent of the thread count.

    scikit-learn's Lloyd iterations sum in an order that depends on the thread count.
    """
    centroids = kmeans_plusplus(points, min(max_centroids, len(points)), random_state=seed)[0]
    return _refine_centroids(points, centroids, n_rounds)


def _refine_centroids(points: Array, centroids: Array, n_rounds: int) -> Array:
    for _ in range(n_rounds):
        labels = np.unique(predict_centroids(points, centroids), return_inverse=True)[1]
        centroids = compute_centroids(points, labels)
    return centroids


def cluster_ward(distances: Array, max_clusters: int) -> tuple[Array, Array]:
    """Return the best labels, and the mean silhouette for 1 (taken as 0), 2, ... clusters.

    ``distances`` is square.
    """
    condensed = squareform(distances, checks=False)
    # Jaccard distances tie often. R merges the first of the tied pairs; this makes SciPy do so.
    tree = linkage(condensed + np.linspace(0, 1e-9, len(condensed)) * (condensed > 0), "ward")
    max_k = min(max_clusters, len(distances) - 1)
    cuts = [fcluster(tree, k, "maxclust") - 1 for k in range(1, max_k + 1)]
    scores = compute_nested_silhouettes(distances, cuts)
    return cuts[1 + int(np.argmax(scores[1:])) if max_k > 1 else 0].astype(np.int64), scores


def compute_nested_silhouettes(distances: Array, cuts: list[Array]) -> Array:
    """Return the mean silhouettes of nested cuts of a tree, from one matrix product."""
    cuts = [np.unique(labels, return_inverse=True)[1] for labels in cuts]
    leaves, representatives = np.unique(cuts[-1], return_index=True)
    leaf_distances = distances @ encode_one_hot(cuts[-1], len(leaves))
    cells = np.arange(len(distances))
    scores = np.zeros(len(cuts))
    for i, labels in enumerate(cuts):
        sizes = np.bincount(labels)
        if len(sizes) > 1:
            sums = leaf_distances @ encode_one_hot(labels[representatives], len(sizes))
            within = safe_divide(sums[cells, labels], sizes[labels] - 1)
            sums[cells, labels] = np.inf
            between = (sums / sizes).min(axis=1)
            silhouettes = safe_divide(between - within, np.maximum(between, within))
            scores[i] = np.mean(silhouettes * (sizes[labels] > 1))
    return scores


def predict_centroids(points: Array, centroids: Array) -> Array:
    """Return the index of each point's nearest centroid."""
    return np.asarray(find_nearest_neighbors(points, centroids, 1)[0][:, 0], np.int64)
