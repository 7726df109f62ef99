"""Adapter from any scikit-learn clusterer to the partitioner contract."""

import numpy as np
from sklearn.base import clone

from skimpute.components.partitioners._landmarks import (
    LANDMARK_FIELDS,
    LandmarkPartitioner,
    NeighborVote,
)
from skimpute.preprocessing import log_normalize, rank_by_vst
from skimpute.utils import (
    CSR,
    Array,
    Estimator,
    Seed,
    compute_row_totals,
    draw_seed,
    register_state,
    take_columns,
)


@register_state(
    "clusterer_adapter",
    LANDMARK_FIELDS
    | {
        "target_sum_": "",
        "genes_": "_ < genes",
        "estimator_": "",
        "_classes": "clusters",
        "_vote": "",
    },
)
class ClustererAdapter(LandmarkPartitioner):
    """Gives a clusterer the dense log-normalised values of at most 2,000 variable genes.

    The clusterer alone decides the number of groups, and its noise label is one more group.
    If it has no ``predict``, new cells take the vote of their neighbours. The fitted
    clusterer is ``estimator_``.
    """

    def __init__(self, estimator: Estimator, *, random_state: Seed = None) -> None:
        self.estimator = estimator
        self.random_state = random_state

    def _test_structure(self, X: CSR, result: tuple[float, float] | None) -> bool:
        return bool(X.shape[0] > 1)

    def _normalize(self, X: CSR) -> CSR:
        return take_columns(log_normalize(X, self.target_sum_), self.genes_)

    def _cluster(self, X: CSR, rng: np.random.Generator) -> tuple[Array, Array]:
        # A larger target would stretch the gap between 0 and 1 count, and cells would
        # cluster by depth.
        self.target_sum_ = float(np.median(compute_row_totals(X)))
        # Genes that vary by chance alone would make the shallow cells outliers.
        n_genes = int(np.clip(X.shape[1] // 4, 200, 2000))
        self.genes_ = np.sort(rank_by_vst(X, np.ones(X.shape[0]), 1)[:n_genes])
        logs = self._normalize(X)
        dense = logs.toarray().astype(np.float64)
        self.estimator_ = clone(self.estimator)
        if hasattr(self.estimator_, "predict"):
            raw_labels = self.estimator_.fit(dense, None).predict(dense)
        elif hasattr(self.estimator_, "fit_predict"):
            raw_labels = self.estimator_.fit_predict(dense)
        else:
            raw_labels = self.estimator_.fit(dense, None).labels_
        self._classes, labels = np.unique(raw_labels, return_inverse=True)
        if not hasattr(self.estimator_, "predict"):
            self._vote = NeighborVote(logs, labels, draw_seed(rng))
        return np.arange(X.shape[0]), labels

    def _assign(self, X: CSR) -> Array:
        if not hasattr(self.estimator_, "predict"):
            return self._vote.predict(self._normalize(X))
        raw_labels = np.asarray(
            self.estimator_.predict(self._normalize(X).toarray().astype(np.float64))
        )
        return np.asarray((raw_labels[:, None] == self._classes).argmax(axis=1))
