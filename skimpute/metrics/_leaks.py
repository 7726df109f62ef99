"""The one test of whether a marker has spread to a group of cells that lacks it."""

from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd
from scipy.stats import false_discovery_control, t

from skimpute.core import iter_kmeans_labels
from skimpute.metrics._negative_controls import compute_gene_fractions
from skimpute.preprocessing import compute_log_pca
from skimpute.utils import (
    CSR,
    Array,
    Matrix,
    check_counts,
    compute_group_sums,
    compute_row_totals,
    encode_sparse_one_hot,
    safe_divide,
    to_fractions,
)

_MAX_CONTROL_GROUPS = 10
#: A gene is off in a group where its mean fraction is below 1/20 of its best group's.
_OFF_TARGET_RATIO = 20
#: The fewest cells of a group that is judged; samples under 500 cells have a lower bound.
_MIN_LABEL_CELLS, _MIN_SMALL_LABEL_CELLS, _SMALL_SAMPLE_CELLS = 40, 16, 500
#: A marker is detected in at least this fraction of some group's cells.
_MIN_DETECTION_RATE = 0.3
#: A pair leaks if it gains this fraction of the marker's level, at this false discovery rate.
MIN_EXCESS, LEAK_DISCOVERY_RATE = 0.1, 0.05
#: The highest fraction of leaking pairs in a valid result, and the fewest pairs for a pass.
MAX_PAIR_LEAK, _MIN_PAIRS = 0.03, 10
TOO_FEW_PAIRS = (
    f"Leaks cannot be judged: fewer than {_MIN_PAIRS} pairs of a marker and a group that lacks it"
)


class GroupLevels(NamedTuple):
    """Means over each group's cells, of shape (n_groups, n_genes)."""

    sizes: Array
    raw: Array
    imputed: Array
    detection: Array
    #: Of the two-sided paired t-test between ``raw`` and ``imputed``.
    pvalues: Array

    @staticmethod
    def compute_terms(raw: Array, imputed: Array, totals: Array) -> list[Array]:
        """Return what `from_sums` needs summed by group, given the cells' fractions and totals."""
        return [raw, imputed, np.sign(raw), (imputed - raw) ** 2, safe_divide(1, totals)[:, None]]

    @classmethod
    def from_sums(cls, sums: list[Array], sizes: Array) -> Self:
        """Return the levels of groups of ``sizes`` cells."""
        raw, imputed, detection, squares, inverse_totals = (s / sizes[:, None] for s in sums)
        difference, degrees = imputed - raw, sizes[:, None] - 1
        # A group without counts has no variance of its own, so Poisson's is the lower bound.
        variance = np.maximum(squares - difference**2, np.maximum(raw, imputed) * inverse_totals)
        statistics = np.abs(difference) * np.sqrt(safe_divide(degrees, variance))
        return cls(sizes, raw, imputed, detection, 2 * t.sf(statistics, np.maximum(degrees, 1)))


def _find_large_groups(sizes: Array) -> Array:
    is_small_sample = sizes.sum() < _SMALL_SAMPLE_CELLS
    return np.asarray(sizes >= (_MIN_SMALL_LABEL_CELLS if is_small_sample else _MIN_LABEL_CELLS))


def _average_counts(counts: CSR, codes: Array, n_groups: int) -> tuple[Array, Array]:
    """Return each group's mean fraction and detection rate of each gene."""
    sizes = np.bincount(codes, minlength=n_groups)[:, None]
    level, detection = (
        safe_divide(compute_group_sums(X, codes, n_groups), sizes)
        for X in (to_fractions(counts), counts.sign())
    )
    return level, detection


def _find_off_pairs(level: Array, detection: Array, is_large: Array) -> tuple[Array, Array, Array]:
    """Return the pairs of a large group and a marker, those that are off, and each gene's peak."""
    is_marker = detection[is_large].max(axis=0, initial=0) >= _MIN_DETECTION_RATE
    is_pair, peak = np.outer(is_large, is_marker), level[is_large].max(axis=0, initial=0)
    return is_pair, is_pair & (level * _OFF_TARGET_RATIO < peak), peak


def find_leaks(levels: GroupLevels) -> pd.DataFrame:
    """Return the off pairs, worst first: ``gene``, ``label``, ``leak`` and ``is_leak``."""
    is_large = _find_large_groups(levels.sizes)
    is_pair, is_off, peak = _find_off_pairs(levels.raw, levels.detection, is_large)
    # The correction covers all pairs of a marker, since a low raw level chose those that are off.
    qvalues = np.ones(is_pair.shape)
    qvalues[is_pair] = false_discovery_control(levels.pvalues[is_pair])
    labels, genes = np.nonzero(is_off)
    leaks = (levels.imputed - levels.raw)[is_off] / peak[genes]
    is_leak = (leaks > MIN_EXCESS) & (qvalues[is_off] <= LEAK_DISCOVERY_RATE)
    table = pd.DataFrame({"gene": genes, "label": labels, "leak": leaks, "is_leak": is_leak})
    return table.sort_values("leak", ascending=False, kind="stable", ignore_index=True)


def compute_leak_rate(pairs: pd.DataFrame) -> float:
    """Return the fraction of ``pairs`` that leak, or NaN if none does and they are too few."""
    is_conclusive = len(pairs) >= _MIN_PAIRS or pairs["is_leak"].any()
    return float(pairs["is_leak"].mean()) if is_conclusive else np.nan


def list_off_pairs(observed: Matrix, imputed: Matrix, labels: Array) -> pd.DataFrame:
    """Return the result of `find_leaks` for two matrices."""
    counts = check_counts(observed)
    names, codes, sizes = np.unique(np.asarray(labels), return_inverse=True, return_counts=True)
    is_pair = _find_off_pairs(
        *_average_counts(counts, codes, len(names)), _find_large_groups(sizes)
    )[0]
    genes = np.flatnonzero(is_pair.any(axis=0))
    raw, result = (compute_gene_fractions(X, genes) for X in (counts, imputed))
    members = encode_sparse_one_hot(codes, len(names)).T.tocsr()
    terms = GroupLevels.compute_terms(raw, result, compute_row_totals(counts))
    pairs = find_leaks(GroupLevels.from_sums([members @ term for term in terms], sizes))
    return pairs.assign(gene=genes[pairs["gene"]], label=names[pairs["label"]])


def pair_leak(observed: Matrix, imputed: Matrix, labels: Array) -> float:
    """The fraction of the pairs of a marker and a group that lacks it in which it has leaked.

    A pair leaks if its imputed level is higher than the raw one by a tenth of the marker's level in
    its best group, and significantly so. Unlike a sum over all pairs, this shows a few wrong
    markers. It is NaN if there is no pair.

    Examples
    --------
    >>> X = np.repeat([[9, 0], [0, 9]], 40, axis=0)
    >>> pair_leak(X, X, X[:, 1] > 0), pair_leak(X, X + 3, X[:, 1] > 0)
    (0.0, 1.0)
    """
    return float(list_off_pairs(observed, imputed, labels)["is_leak"].mean())


def off_target_level(observed: Matrix, imputed: Matrix, labels: Array) -> tuple[float, float]:
    """How far markers spread into the cell types that do not express them.

    The even rows define the pairs of label and marker gene in which the gene is off. The odd rows
    are measured. Both results are NaN if there is no such pair.

    Returns
    -------
    level : float
        The imputed level in those pairs over the observed one; 1 means no spread.
    zeros_kept : float
        The fraction of their observed zeros that stay zero.

    Examples
    --------
    >>> X = np.repeat([[9, 0], [0, 9], [9, 0], [1, 9]], [40, 40, 40, 2], axis=0)
    >>> off_target_level(X, X, X[:, 1] > 0)
    (1.0, 1.0)
    """
    counts = check_counts(observed)
    codes = np.unique(np.asarray(labels), return_inverse=True)[1]
    is_large = np.bincount(codes) >= _MIN_LABEL_CELLS
    is_off = _find_off_pairs(*_average_counts(counts[::2], codes[::2], len(is_large)), is_large)[1]
    genes = np.flatnonzero(is_off.any(axis=0))
    if not (is_off := is_off[:, genes][codes[1::2]]).any():
        return np.nan, np.nan
    before, after = (compute_gene_fractions(X, genes)[1::2][is_off] for X in (counts, imputed))
    ratio = after.sum() / before.sum() if before.any() else np.nan
    return float(ratio), float(np.mean(after[before == 0] == 0))


def format_leaks(pairs: pd.DataFrame, gene_names: Any, n_pairs: int = 3) -> str:
    """Return the worst leaking ``pairs`` of `list_off_pairs` as text."""
    worst = pairs[pairs["is_leak"]].head(n_pairs)
    return ", ".join(
        f"{gene_names[row.gene]} in {row.label} (+{row.leak:.0%})" for row in worst.itertuples()
    )


def find_control_groups(counts: CSR) -> Array:
    """Return k-means groups of the observed counts, for controls on cells without labels."""
    n_groups = int(np.clip(counts.shape[0] // (2 * _MIN_LABEL_CELLS), 2, _MAX_CONTROL_GROUPS))
    return next(iter_kmeans_labels(compute_log_pca(counts), [n_groups], 3))
