"""Base class of the built-in partitioners: structure test, landmarks and assignment."""

from typing import Self

import numpy as np

from skimpute.base import BasePartitioner
from skimpute.preprocessing import compute_structure_ratio
from skimpute.utils import (
    CSR,
    Array,
    ChunkedMatrix,
    Matrix,
    PCAProjection,
    Seed,
    check_input,
    compute_majority_vote,
    draw_sample,
    find_nearest_neighbors,
    hash_rows,
    lookup_row_hashes,
    make_rng,
    register_state,
    to_csr,
)

#: Above what an imputer passes by default, so that its sample is not sampled again.
_MAX_CELLS = 10_000
_LABEL_CHUNK_ROWS = 1000
#: The stored fields of every such partitioner.
LANDMARK_FIELDS = {
    "n_features_in_": "=genes",
    "n_clusters_": "=groups",
    "structure_": "",
    "labels_": "_ < groups",
    "_landmark_hashes": "landmarks",
    "_landmark_labels": "landmarks < clusters",
    "_label_map": "clusters < groups",
}


class LandmarkPartitioner(BasePartitioner):
    """Clusters a bounded set of landmark cells, and assigns every other cell on its own.

    A landmark keeps the group that the clustering gave it.
    """

    random_state: Seed

    def _test_structure(self, X: CSR, result: tuple[float, float] | None) -> bool:
        self.structure_, threshold = self.structure_test_ = result or compute_structure_ratio(X)
        return self.structure_ > threshold

    def _cluster(self, X: CSR, rng: np.random.Generator) -> tuple[Array, Array]:
        """Fit what `_assign` needs; return the landmarks' rows and their labels from 0."""
        raise NotImplementedError

    def _assign(self, X: CSR) -> Array:
        """Return the label of each cell, from that cell and fitted state alone."""
        raise NotImplementedError

    def fit(
        self,
        X: Matrix,
        y: None = None,
        evidence: Matrix | None = None,
        structure_test: tuple[float, float] | None = None,
    ) -> Self:
        """Find groups of cells in the counts ``X``; ``y`` is ignored.

        If ``X`` is partly filled, give the observed counts as ``evidence``: whether there is
        more than one group is then decided on those. ``structure_test`` is the
        ``structure_test_`` of another partitioner of the same observed counts, to reuse.
        """
        self.check_parameters()
        matrix = ChunkedMatrix(check_input(self, X, reset=True))
        if matrix.shape[0] <= _MAX_CELLS:
            matrix = ChunkedMatrix(to_csr(matrix.source))
        rng = make_rng(self.random_state)
        self.n_clusters_ = 1
        self.structure_ = 0.0
        if matrix.summarize().totals.any():
            sample, indices, _ = draw_sample(matrix, _MAX_CELLS, rng)
            observed = sample if evidence is None else ChunkedMatrix(evidence).take(indices)
            if self._test_structure(observed, structure_test):
                landmarks, labels = self._cluster(sample, rng)
                self._landmark_hashes = hash_rows(sample[landmarks])
                self._landmark_labels = labels[
                    lookup_row_hashes(self._landmark_hashes, self._landmark_hashes)
                ]
                # Duplicates share one label, which can leave a label with no landmark.
                used_labels = np.unique(self._landmark_labels)
                self._label_map = np.zeros(labels.max() + 1, np.int64)
                self._label_map[used_labels] = np.arange(len(used_labels))
                self.n_clusters_ = len(used_labels)
        self.labels_ = np.concatenate(
            list(matrix.map(self._predict_chunk, _LABEL_CHUNK_ROWS, None))
        )
        return self

    def predict(self, X: Matrix) -> Array:
        """Return the group of each cell of the raw counts ``X``."""
        matrix = ChunkedMatrix(check_input(self, X, reset=False))
        return np.concatenate(list(matrix.map(self._predict_chunk)))

    def _predict_chunk(self, chunk: CSR, _: slice) -> Array:
        if self.n_clusters_ == 1:
            return np.zeros(chunk.shape[0], np.int64)
        chunk = to_csr(chunk)
        landmark_indices = lookup_row_hashes(self._landmark_hashes, hash_rows(chunk))
        labels = self._landmark_labels[landmark_indices]
        if (landmark_indices < 0).any():
            labels[landmark_indices < 0] = self._assign(
                chunk[landmark_indices < 0] if (landmark_indices >= 0).any() else chunk
            )
        return self._label_map[labels]


@register_state(
    "neighbor_vote", {"projection": "", "points": "cells _", "labels": "cells", "n_neighbors": ""}
)
class NeighborVote:
    """A vote of the five nearest labelled cells in 32 principal components of log values."""

    n_neighbors = 5

    def __init__(self, logs: CSR, labels: Array, seed: int) -> None:
        self.projection = PCAProjection(logs, 32, seed)
        self.points = self.projection.transform(logs)
        self.labels = labels

    def predict(self, logs: CSR) -> Array:
        """Return the commonest label among each cell's neighbours; ties go to the nearest."""
        points = self.projection.transform(logs)
        neighbors = find_nearest_neighbors(points, self.points, self.n_neighbors)[0]
        return compute_majority_vote(self.labels[neighbors])
