"""What the counts say about a column: whether a threshold or a clustering could have made it."""

from collections.abc import Callable
from functools import cache, cached_property, partial
from operator import call

import numpy as np
import pandas as pd
from sklearn.metrics import cohen_kappa_score

from skimpute.preprocessing import compute_log_pca, log_normalize, rank_by_vst
from skimpute.utils import (
    CSR,
    Array,
    PCAProjection,
    compute_group_sums,
    compute_majority_vote,
    compute_row_totals,
    find_nearest_neighbors,
    hash_rows,
    map_in_threads,
    take_columns,
    to_dense,
    use_threads,
)

#: Below this agreement with a vote of each cell's neighbours, a column is no clustering. On real
#: data guides have 0.02 to 0.04, and clusterings 0.21 to 0.99.
_MAX_KAPPA = 0.2
#: Nor is it one below these agreements in the one and the three leading components, which hold the
#: main cell types. A condition that cuts across those has about 0, and smoothing erases part of it.
_MAX_LEADING_KAPPAS = {1: 0.05, 3: 0.1}
_N_NEIGHBORS = 15
#: Users bin a value into at most this many levels; fewer cells per level are ordered by chance.
_MAX_BINS, _MIN_BIN_CELLS = 5, 5
#: A threshold cuts through a distribution, whereas samples that differ have a gap between them.
_MAX_GAP_RATIO = 1.25


class CountEvidence:
    """Tests columns against a sample of cells, which is drawn on first use.

    ``sample_cells`` returns the cells' counts and their row indices.
    """

    def __init__(self, sample_cells: Callable[[], tuple[CSR, Array]]) -> None:
        self._sample_cells = cache(sample_cells)

    def find_threshold(self, codes: Array) -> str | None:
        """Return what the levels ``codes`` are bins of, if anything."""
        if codes.max() >= _MAX_BINS:
            return None
        X, rows = self._sample_cells()
        _, codes, sizes = np.unique(codes[rows], return_inverse=True, return_counts=True)
        if len(sizes) < 2 or sizes.min() < _MIN_BIN_CELLS:
            return None
        totals = compute_row_totals(X)
        if _are_bins(np.column_stack([totals, np.diff(X.indptr)]), codes, 1):
            return "the cell's total count"
        # Every cell of the highest bin has the gene.
        is_complete = compute_group_sums(X.sign(), codes, len(sizes)) == sizes[:, None]
        counts = to_dense(take_columns(X, np.flatnonzero(is_complete.any(axis=0))))
        if _are_bins(counts, codes, 1) or _are_bins(counts / totals[:, None], codes, 0):
            return "one gene"
        return None

    @cached_property
    def _neighbor_indices(self) -> list[Array]:
        """Each cell's neighbours in two embeddings, and in their leading components."""
        X = self._sample_cells()[0]

        def compute_scaled_pca() -> Array:
            logs = log_normalize(X, 1e4)
            genes = np.sort(rank_by_vst(X, np.ones(X.shape[0]), 3)[:2000])
            return PCAProjection(logs, 30, 0, genes=genes, standardize=True).transform(logs)

        with use_threads(None):
            # Users cluster scaled or unscaled logs.
            embeddings = list(
                map_in_threads(call, [compute_scaled_pca, partial(compute_log_pca, X)])
            )
            spaces = [p[:, :size] for size in (None, *_MAX_LEADING_KAPPAS) for p in embeddings]
            keys = hash_rows(X)
            return [
                find_nearest_neighbors(p, p, _N_NEIGHBORS, (keys, keys), None)[0] for p in spaces
            ]

    def is_predictable(self, codes: Array) -> bool:
        """Return whether a cell's neighbours predict its level, as they do a cluster."""
        if not (codes := pd.factorize(codes[self._sample_cells()[1]])[0]).any():
            return False
        votes = (compute_majority_vote(codes[indices]) for indices in self._neighbor_indices)
        best = np.reshape([cohen_kappa_score(codes, vote) for vote in votes], (-1, 2)).max(axis=1)
        return bool((best >= [_MAX_KAPPA, *_MAX_LEADING_KAPPAS.values()]).all())


def _are_bins(values: Array, codes: Array, unit: float) -> bool:
    """Return whether the levels are adjacent intervals of some column, whose step is ``unit``."""
    members = [values[codes == code] for code in range(codes.max() + 1)]
    lower = np.sort([member.min(axis=0) for member in members], axis=0)[1:]
    upper = np.sort([member.max(axis=0) for member in members], axis=0)[:-1]
    return bool(((upper < lower) & (lower <= _MAX_GAP_RATIO * upper + unit)).all(axis=0).any())
