"""UMAP on precomputed neighbours."""

import warnings

import numpy as np

from skimpute.utils.typing import Array


def compute_umap(
    points: Array, neighbors: tuple[Array, Array], n_components: int, min_dist: float, seed: int
) -> Array:
    """Embed points, given the indices and distances of their neighbours (self first)."""
    indices, distances = neighbors
    with warnings.catch_warnings():
        # umap reports at import which optional packages it lacks, and at each fit that given
        # neighbours rule out its own transform.
        warnings.filterwarnings("ignore", category=ImportWarning)
        warnings.filterwarnings("ignore", "precomputed_knn")
        from umap import UMAP

        layout = UMAP(
            n_neighbors=indices.shape[1],
            n_components=min(n_components, len(points) - 2),
            min_dist=min_dist,
            n_epochs=200,
            precomputed_knn=(indices.astype(np.int32), distances.astype(np.float32)),
            compatibility_layout=True,
            random_state=seed,
            n_jobs=1,
        )
        return np.nan_to_num(layout.fit_transform(points))
