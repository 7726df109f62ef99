"""Differential expression between two values of a column, tested on the raw counts."""

import logging
import warnings
from collections.abc import Sequence
from typing import Any

import anndata
import numpy as np
import pandas as pd
from tqdm import tqdm

from skimpute._anndata import AnnDataSource
from skimpute.analysis._comparison import (
    UntestableError,
    are_paired,
    average_covariates,
    build_design_matrix,
    resolve_comparison,
)
from skimpute.analysis._inputs import encode_groups, open_source
from skimpute.analysis._statistics import compare_cells, compare_samples
from skimpute.batches import MIN_REPLICATES
from skimpute.utils import Array, check_number, get_column

_COLUMNS = ["group", "gene", "log2_fold_change", "pvalue", "qvalue", "base_mean", "standard_error"]


def find_differential_genes(
    adata: anndata.AnnData,
    column: str,
    test: Any,
    reference: Any,
    *,
    groupby: str | None = None,
    replicate: str | None = "auto",
    covariates: str | Sequence[str] | None = "auto",
    min_cells: int = 10,
    layer: str | None = None,
) -> pd.DataFrame:
    """Compare the cells whose ``obs[column]`` is ``test`` with those where it is ``reference``.

    P-values come from the raw counts, never from imputed values. A *sample* is one replicate's
    cells of one value, over all its lanes and libraries. The samples' sums are tested with
    PyDESeq2, paired if at least half of the replicates have both values. Without replicates,
    Welch's t-test compares each gene's fraction of the cells' totals, and the result is about these
    cells only.

    Parameters
    ----------
    adata : AnnData
    column : str
    test, reference : values of ``obs[column]``
    groupby : str, optional
        A column of ``obs``, such as the cell types. Each group is tested on its own.
    replicate : str or None, default="auto"
        The column of biological units, such as donors. ``"auto"`` takes it from the
        study's design, and raises an error if several could be meant. ``None`` tests cells.
    covariates : str, list of str or None, default="auto"
        Columns to adjust for. ``"auto"`` takes the batch and library columns that the two values
        do not share equally. One that cannot be told apart from ``column`` is an error.
    min_cells : int, default=10
        A sample with fewer cells in a group is left out there.
    layer : str, optional
        Where the raw counts are; by default where `skimpute.impute` finds them.

    Returns
    -------
    DataFrame
        ``group``, ``gene``, ``log2_fold_change`` (``test`` over ``reference``), ``pvalue``,
        ``qvalue`` (adjusted within the group), ``base_mean`` (the mean normalised count of a
        sample, or of a cell) and the fold change's ``standard_error``; sorted by p-value within
        each group. Genes without counts are left out. PyDESeq2 gives a q-value of NaN to a gene
        whose counts are too low to be significant, and also a p-value of NaN to one with an
        outlying sample. ``attrs`` has the ``replicate`` column, the ``design``, the ``formula``,
        the ``cells_per_sample`` by group, and the reason for each ``skipped`` group.

    Examples
    --------
    >>> X = np.random.default_rng(0).poisson(np.repeat([[2] * 30, [8] + [2] * 29], 50, axis=0))
    >>> adata = anndata.AnnData(X, {"condition": np.repeat(["control", "drug"], 50)})
    >>> with warnings.catch_warnings(action="ignore"):
    ...     find_differential_genes(adata, "condition", "drug", "control")["gene"][0]
    '0'
    """
    check_number("min_cells", min_cells, 1)
    source, values = open_source(adata, layer=layer), [str(reference), str(test)]
    codes, groups = encode_groups(source, groupby)
    arms = np.where(codes < 0, -1, _encode_arms(source.obs, column, test, reference))
    comparison = resolve_comparison(source, column, arms, groupby, replicate, covariates)
    cells = pd.DataFrame({"group": codes, "replicate": comparison.replicates, "arm": arms})
    cells = cells[(cells >= 0).all(axis=1)]
    samples = cells.groupby(list(cells)).size().reset_index(name="n_cells")
    units = np.full(len(arms), -1)
    units[cells.index] = cells.groupby(list(cells)).ngroup()
    is_large = samples["n_cells"] >= (min_cells if comparison.replicate else max(min_cells, 2))
    is_paired = bool(comparison.replicate) and are_paired(samples[is_large])
    adjustments = average_covariates(comparison, units, samples, column)
    matrices, skipped = {}, {}
    for code, group in enumerate(groups):
        rows = samples[is_large & (samples["group"] == code)]
        try:
            _check_sizes(samples[samples["group"] == code], rows, comparison.replicate, min_cells)
            matrices[group] = rows
            if comparison.replicate:
                matrices[group] = build_design_matrix(
                    rows, adjustments, comparison.names, values, is_paired
                )
        except UntestableError as error:
            skipped[group] = str(error)
            matrices.pop(group, None)
    if skipped:
        reasons = "; ".join(f"{group!r} has {reason}" for group, reason in skipped.items())
        warnings.warn(f"Not tested: {reasons}.", stacklevel=2)
    terms = [str(comparison.replicate)] * is_paired + [*comparison.covariates, column]
    table = _run_tests(
        source, units, matrices, bool(comparison.replicate), f"~ {' + '.join(terms)}"
    )
    sizes: dict[Any, dict[str, int]] = {}
    for code, sample, arm, n_cells in samples.itertuples(index=False):
        label = (
            f"{comparison.names[sample]}, {values[arm]}" if comparison.replicate else values[arm]
        )
        sizes.setdefault(groups[code], {})[label] = n_cells
    table.attrs = {
        "replicate": comparison.replicate,
        "design": "paired" if is_paired else "unpaired" if comparison.replicate else "cells",
        "formula": f"~ {' + '.join(terms)}",
        "cells_per_sample": sizes,
        "skipped": skipped,
    }
    return table


def _encode_arms(obs: pd.DataFrame, column: str, test: Any, reference: Any) -> Array:
    """Return 0 for ``reference``, 1 for ``test`` and -1 for any other value."""
    values, arms = get_column(obs, "column", column), np.full(len(obs), -1)
    for arm, (parameter, value) in enumerate((("reference", reference), ("test", test))):
        if not (is_member := values.isin([value]).to_numpy()).any() or test == reference:
            raise ValueError(
                f"{parameter}={value!r} is not valid: give two different values of "
                f"obs[{column!r}], which has {values.dropna().unique().tolist()[:20]}."
            )
        arms[is_member] = arm
    return arms


def _check_sizes(
    samples: pd.DataFrame, large: pd.DataFrame, replicate: str | None, min_cells: int
) -> None:
    """Raise unless each arm has enough of the ``large`` samples among a group's ``samples``."""
    n_reference, n_test = np.bincount(samples["arm"], samples["n_cells"], 2).astype(int)
    if min(n_reference, n_test) < min_cells or (not replicate and len(large) < 2):
        raise UntestableError(
            f"{n_test} test and {n_reference} reference cells, and needs {min_cells} of each"
        )
    n_reference, n_test = np.bincount(large["arm"], minlength=2)
    if replicate and min(n_reference, n_test) < MIN_REPLICATES:
        raise UntestableError(
            f"{n_test} test and {n_reference} reference samples of {replicate!r} with {min_cells} "
            f"cells, and needs {MIN_REPLICATES} of each (replicate=None tests cells)"
        )


def _run_tests(
    source: AnnDataSource,
    units: Array,
    matrices: dict[Any, pd.DataFrame],
    has_replicates: bool,
    formula: str,
) -> pd.DataFrame:
    """Return the results of all groups; the index of each of ``matrices`` holds its ``units``."""
    if not matrices:
        return pd.DataFrame(columns=_COLUMNS)
    logger = logging.getLogger("skimpute")
    if has_replicates:
        logger.warning(f"Testing the sums of the raw counts with PyDESeq2: {formula}.")
        results = compare_samples(source, units, list(matrices.values()))
    else:
        tested = pd.Index(np.concatenate([matrix.index for matrix in matrices.values()]))
        results = compare_cells(source, tested.get_indexer(units), len(tested))
    labels, tables = source.get_gene_labels(), []
    bar = tqdm(results, "Testing", len(matrices), disable=len(matrices) < 2, leave=False)
    for result, group in zip(bar, matrices, strict=True):
        labelled = result.assign(group=group, gene=labels[result.index])
        tables.append(labelled[_COLUMNS].sort_values("pvalue", kind="stable"))
    table = pd.concat(tables, ignore_index=True)
    if n_missing := table["qvalue"].isna().sum():
        logger.warning(
            f"{n_missing:,} of {len(table):,} q-values are NaN: PyDESeq2 gives none to a gene with "
            "too few counts to be significant, or with an outlying sample."
        )
    return table
