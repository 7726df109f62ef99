"""What the counts say about a column: whether a threshold or a clustering could have made it."""

from collections.abc import Callable
from functools import cache, cached_property

import numpy as np
import pandas as pd
from sklearn.metrics import cohen_kappa_score

from skimpute.preprocessing import log_normalize, rank_by_vst
from skimpute.utils import (
    CSR,
    Array,
    PCAProjection,
    compute_centroids,
    compute_group_sums,
    compute_majority_vote,
    compute_row_totals,
    find_nearest_neighbors,
    hash_rows,
    map_in_threads,
    safe_divide,
    take_columns,
    to_dense,
    use_threads,
)

#: Below this agreement with a vote of each cell's neighbours, a column is no clustering. On real
#: data guides have 0.02 to 0.04, and clusterings 0.21 to 0.99.
_MAX_KAPPA = 0.2
#: Nor is it one if it explains less of the variance in the leading components, which hold the main
#: cell types. A condition that cuts across those has about 0, and smoothing erases part of it.
_MIN_EXPLAINED_VARIANCE, _N_LEADING_COMPONENTS = 0.1, 3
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
    def _embeddings(self) -> list[tuple[Array, Array]]:
        """The cells' coordinates and neighbours, from scaled and from unscaled logs."""
        X = self._sample_cells()[0]
        logs, keys = log_normalize(X, 1e4), hash_rows(X)

        def embed_cells(is_scaled: bool) -> tuple[Array, Array]:
            genes = np.sort(rank_by_vst(X, np.ones(len(keys)), 3)[:2000]) if is_scaled else None
            points = PCAProjection(logs, 30, 0, genes=genes, standardize=is_scaled).transform(logs)
            return points, find_nearest_neighbors(points, points, _N_NEIGHBORS, (keys, keys))[0]

        with use_threads(None):
            return list(map_in_threads(embed_cells, [True, False]))

    def is_predictable(self, codes: Array) -> bool:
        """Return whether a cell's neighbours predict its level, as they do a cluster."""
        if not (codes := pd.factorize(codes[self._sample_cells()[1]])[0]).any():
            return False
        kappas, explained = [], []
        for points, neighbors in self._embeddings:
            kappas.append(cohen_kappa_score(codes, compute_majority_vote(codes[neighbors])))
            leading = points[:, :_N_LEADING_COMPONENTS]
            between = compute_centroids(leading, codes)[codes].var(axis=0).sum()
            explained.append(safe_divide(between, leading.var(axis=0).sum()))
        return bool(max(kappas) >= _MAX_KAPPA and max(explained) >= _MIN_EXPLAINED_VARIANCE)


def _are_bins(values: Array, codes: Array, unit: float) -> bool:
    """Return whether the levels are adjacent intervals of some column, whose step is ``unit``."""
    members = [values[codes == code] for code in range(codes.max() + 1)]
    lower = np.sort([member.min(axis=0) for member in members], axis=0)[1:]
    upper = np.sort([member.max(axis=0) for member in members], axis=0)[:-1]
    return bool(((upper < lower) & (lower <= _MAX_GAP_RATIO * upper + unit)).all(axis=0).any())
