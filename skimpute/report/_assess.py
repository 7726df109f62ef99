"""Running the methods and the controls on a sample of cells."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import scipy.sparse as sp

from skimpute._anndata import AnnDataSource
from skimpute.adapters import DEFAULT_METHODS, METHODS
from skimpute.batches import MISSING_LABEL
from skimpute.metrics import (
    append_null_genes,
    compute_leak_rate,
    find_control_groups,
    format_leaks,
    kmeans_ari,
    list_off_pairs,
    masking_gain,
    molecule_gain,
    null_gene_rate,
    off_target_level,
)
from skimpute.model_selection import PooledBaseline, compare
from skimpute.preprocessing import compute_structure_ratio, mask_entries, thin_counts
from skimpute.report._advice import Advice, build_advice
from skimpute.utils import (
    CSR,
    Array,
    Matrix,
    compute_gene_moments,
    make_rng,
    map_in_threads,
    select_spaced_indices,
    take_columns,
)

MAX_CELLS = 3000
BASELINE = "pooled baseline"
_N_NULL_GENES = 300
_MAX_LABELS = 200
#: The searched gamma shapes of the baseline.
_BASELINE_SHAPES = (0.5, 2, 8, 64, 1e6)
_MAX_BASELINE_CELLS = 500


@dataclass(frozen=True)
class Assessment:
    """The sample that was evaluated, the table of measures, and the advice."""

    counts: CSR
    genes: pd.Index
    #: The user's labels, or else the groups that `skimpute.impute` finds.
    groups: Array
    has_labels: bool
    batch: pd.DataFrame | None
    batch_names: list[str]
    n_cells: int
    score: str
    table: pd.DataFrame
    #: The worst leaking pairs of each method that has any, as text.
    leaks: dict[str, str]
    advice: Advice
    seed: int

    def format_table(self) -> pd.DataFrame:
        """Return the table as text, with plain headings."""
        table = self.table
        scores = zip(table[self.score], table[f"{self.score}_std"], strict=True)
        digits = 0 if self.score == "molecule_gain" else 3
        columns: dict[str, Any] = {
            "Method": table["method"],
            self.score.replace("_", " ").capitalize(): [
                f"{mean:.{digits}f} ± {std:.{digits}f}" for mean, std in scores
            ],
        }
        for name, heading, template in (
            ("null_genes", "Null genes called", "{:.0%}"),
            ("off_target", "Off-target level", "{:.2f}x"),
            ("pair_leak", "Pair leak", "{:.1%}"),
            ("ari", "ARI with labels", "{:.2f}"),
            ("zeros_filled", "Zeros filled", "{:.0%}"),
            ("total_ratio", "Total counts", "{:.2f}x"),
            ("seconds", "Seconds", "{:.1f}"),
        ):
            if name in table:
                columns[heading] = [
                    "n/a" if np.isnan(value) else template.format(value) for value in table[name]
                ]
        return pd.DataFrame(columns)


def _read_labels(obs: pd.DataFrame, column: str) -> Array:
    if column not in obs:
        raise ValueError(f"--labels {column!r} not found; obs has the columns {list(obs)}.")
    if not 2 <= obs[column].nunique() <= _MAX_LABELS:
        raise ValueError(
            f"--labels {column!r} has {obs[column].nunique():,} distinct values; name a column of "
            f"2 to {_MAX_LABELS} cell types."
        )
    return np.array([MISSING_LABEL if pd.isna(label) else str(label) for label in obs[column]])


def _find_groups(X: CSR, count_type: str, seed: int) -> Array:
    """Return the groups of the default method, or those of k-means if it finds only one."""
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        groups = METHODS[DEFAULT_METHODS[count_type]](random_state=seed).fit(X).predict_groups(X)
    return groups if groups.any() else find_control_groups(X)


def _split_counts(X: CSR, score: str, rng: np.random.Generator) -> tuple[CSR, CSR]:
    return thin_counts(X, 0.2, rng) if score == "molecule_gain" else mask_entries(X, 0.1, rng)


def _score_real_genes(score: str, visible: CSR, hidden: CSR, imputed: Matrix) -> float:
    """Return the ``score`` of ``imputed``, without any null genes after those of ``visible``."""
    if score == "masking_gain":
        return masking_gain(visible, hidden, imputed[:, : visible.shape[1]])
    # Empty columns are left out of this gain, which saves a copy of ``imputed``.
    kept, held = (
        sp.csr_matrix((X.data, X.indices, X.indptr), imputed.shape) for X in (visible, hidden)
    )
    return molecule_gain(kept, held, imputed)


def select_baseline(X: CSR, score: str, seed: int) -> PooledBaseline:
    """Return the baseline whose shape has the best ``score`` on the counts ``X``."""
    visible, hidden = _split_counts(X, score, make_rng(seed))
    rows = select_spaced_indices(X.shape[0], _MAX_BASELINE_CELLS)
    controls = list(map(PooledBaseline, _BASELINE_SHAPES))
    scores = map_in_threads(
        lambda control: _score_real_genes(
            score, visible[rows], hidden[rows], control.fit(visible).transform(visible[rows])
        ),
        controls,
    )
    return controls[int(np.argmax(list(scores)))]


def _measure_leaks(
    counts: CSR, codes: Array, groups: Array, genes: pd.Index, imputed: Matrix
) -> dict[str, Any]:
    pairs = list_off_pairs(counts, imputed, codes)
    pairs["label"] = pairs["label"].map(dict(zip(codes, groups, strict=True)))
    return {
        "pair_leak": compute_leak_rate(pairs),
        "worst_pairs": format_leaks(pairs[pairs["gene"] < len(genes)], genes),
    }


def assess(source: AnnDataSource, labels: str | None, seed: int, n_jobs: int | None) -> Assessment:
    """Compare the three methods with the controls on at most ``MAX_CELLS`` cells.

    Each method is fitted once per seed, to counts with held-out molecules or entries removed and
    null genes appended, and all measures are taken from that result.
    """
    all_labels = None if labels is None else _read_labels(source.obs, labels)
    rng = make_rng(seed)
    sample = source.draw_sample(MAX_CELLS, rng)
    detected = np.flatnonzero(compute_gene_moments(sample.X).detected)
    X = take_columns(sample.X, detected)
    genes = source.get_gene_labels()[detected]
    batch = source.batch and source.batch.take(sample.indices).to_frame()
    groups = (
        _find_groups(X, source.count_type, seed)
        if all_labels is None
        else all_labels[sample.indices]
    )
    score = "molecule_gain" if source.count_type == "umi" else "masking_gain"
    visible, hidden = _split_counts(X, score, rng)
    is_labelled = groups.astype(str) != MISSING_LABEL
    # Cells without a label form no group: each gets a label of its own.
    codes = np.where(
        is_labelled, np.unique(groups, return_inverse=True)[1], -1 - np.arange(len(groups))
    )
    has_groups = len(np.unique(codes[is_labelled])) > 1
    counts = append_null_genes(visible, _N_NULL_GENES, random_state=seed)
    measures: dict[str, Callable[[Matrix], Any]] = {
        score: partial(_score_real_genes, score, visible, hidden),
        "null_genes": lambda imputed: (
            null_gene_rate(imputed, codes, _N_NULL_GENES) if has_groups else np.nan
        ),
        "off_target": lambda imputed: off_target_level(counts, imputed, codes)[0],
        "pair_leak": partial(_measure_leaks, counts, codes, groups, genes),
    }
    if all_labels is not None:
        measures["ari"] = lambda imputed: kmeans_ari(
            imputed[is_labelled], codes[is_labelled], n_seeds=1
        )
    estimators = {name: estimator_class() for name, estimator_class in METHODS.items()} | {
        BASELINE: select_baseline(X, score, seed)
    }
    table = compare(
        estimators,
        counts,
        scoring=[],
        measures=measures,
        n_seeds=2,
        random_state=seed,
        n_jobs=n_jobs,
        batch=batch,
    )
    if (errors := table["error"].dropna()).size:
        raise ValueError(f"{table['method'][errors.index[0]]} failed: {errors.iloc[0]}")
    leaks = {
        method: text
        for method, text in zip(table["method"], table["worst_pairs"], strict=True)
        if text and method in METHODS
    }
    ratio, threshold = compute_structure_ratio(X)
    n_cells = int(source.get_cell_mask().sum())
    advice = build_advice(table, score, has_structure=ratio > threshold)
    return Assessment(
        X,
        genes,
        groups,
        labels is not None,
        batch,
        source.batch_keys,
        n_cells,
        score,
        table,
        leaks,
        advice,
        seed,
    )
