"""Differential expression between two values of a column, tested on the raw counts."""

import logging
import warnings
from collections.abc import Iterator
from typing import Any

import anndata
import numpy as np
import pandas as pd
from scipy.stats import false_discovery_control, ttest_ind_from_stats
from sklearn.utils.parallel import Parallel, delayed
from tqdm import tqdm

from skimpute._anndata import AnnDataSource, list_replicate_columns
from skimpute.analysis._inputs import encode_groups, open_source, sum_groups
from skimpute.utils import (
    CSR,
    Array,
    compute_row_totals,
    get_column,
    get_thread_count,
    import_extra,
    safe_divide,
    to_csr,
    to_fractions,
)

#: The fewest cells and samples that each of the two values needs in a group.
_MIN_CELLS, _MIN_SAMPLES = 10, 2
_COLUMNS = ["group", "gene", "log2_fold_change", "pvalue", "qvalue"]


def find_differential_genes(
    adata: anndata.AnnData,
    column: str,
    test: Any,
    reference: Any,
    *,
    groupby: str | None = None,
    replicate: str | None = "auto",
) -> pd.DataFrame:
    """Compare the cells whose ``obs[column]`` is ``test`` with those where it is ``reference``.

    P-values come from the raw counts, never from imputed values. With replicates, the counts are
    summed by sample and tested with PyDESeq2, paired if each replicate has both values. Without,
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
        The column of donors or samples. ``"auto"`` finds it by its name, and logs its choice.
        ``None`` tests cells.

    Returns
    -------
    DataFrame
        ``group``, ``gene``, ``log2_fold_change`` (``test`` over ``reference``), ``pvalue`` and
        ``qvalue``, which is adjusted within the group; sorted by p-value within each group. Genes
        without counts are left out. ``attrs`` has the ``replicate`` column, the ``design``, and
        the reason for each ``skipped`` group, which is also given in a warning.

    Examples
    --------
    >>> X = np.random.default_rng(0).poisson(np.repeat([[2] * 30, [8] + [2] * 29], 50, axis=0))
    >>> adata = anndata.AnnData(X, {"condition": np.repeat(["control", "drug"], 50)})
    >>> with warnings.catch_warnings(action="ignore"):
    ...     find_differential_genes(adata, "condition", "drug", "control")["gene"][0]
    '0'
    """
    source = open_source(adata)
    values = get_column(source.obs, "column", column)
    arms = np.full(len(values), -1)
    for arm, (parameter, value) in enumerate((("reference", reference), ("test", test))):
        if not (is_member := values.isin([value]).to_numpy()).any() or test == reference:
            raise ValueError(
                f"{parameter}={value!r} is not valid: give two different values of "
                f"obs[{column!r}], "
                f"which has {values.dropna().unique().tolist()[:20]}."
            )
        arms[is_member] = arm
    codes, groups = encode_groups(source, groupby)
    cells = pd.DataFrame({"group": np.where(arms < 0, -1, codes), "arm": arms})
    name, samples = _select_replicates(source.obs, replicate, column, arms)
    is_paired = False
    if samples is None:
        warnings.warn(
            "There are no replicates, so cells are tested. The result is about these cells only, "
            "and does not show that other samples would differ.",
            stacklevel=2,
        )
    else:
        cells["sample"] = pd.factorize(samples.astype(str).mask(samples.isna()), sort=True)[0]
        cells.loc[cells["sample"] < 0, "group"] = -1
        is_paired = bool((cells[cells["group"] >= 0].groupby("sample")["arm"].nunique() == 2).all())
        if is_paired:
            cells.loc[
                cells.groupby(["group", "sample"])["arm"].transform("nunique") < 2, "group"
            ] = -1
        logging.getLogger("skimpute").warning(
            f"Summing the raw counts by {name!r} for PyDESeq2, "
            f"{'paired' if is_paired else 'unpaired'}."
        )
    skipped = {}
    for code, group in enumerate(groups):
        if reason := _diagnose_group(cells[cells["group"] == code]):
            skipped[group] = reason
            cells.loc[cells["group"] == code, "group"] = -1
    if skipped:
        warnings.warn(
            f"Not tested: "
            f"{'; '.join(f'{group!r} has {reason}' for group, reason in skipped.items())}.",
            stacklevel=2,
        )
    tested = groups[np.unique(cells["group"][cells["group"] >= 0])]
    tables = []
    if len(tested):
        results = (
            _test_cells(source, cells)
            if samples is None
            else _test_samples(source, cells, is_paired, [str(reference), str(test)])
        )
        gene_labels = source.get_gene_labels()
        for result, group in zip(
            tqdm(results, "Testing", len(tested), disable=len(tested) < 2, leave=False),
            tested,
            strict=True,
        ):
            labelled = result.assign(group=group, gene=gene_labels[result.index])
            tables.append(labelled[_COLUMNS].sort_values("pvalue", kind="stable"))
    table = pd.concat(tables, ignore_index=True) if tables else pd.DataFrame(columns=_COLUMNS)
    table.attrs = {
        "replicate": name,
        "design": "cells" if samples is None else "paired" if is_paired else "unpaired",
        "skipped": skipped,
    }
    return table


def _select_replicates(
    obs: pd.DataFrame, replicate: str | None, column: str, arms: Array
) -> tuple[str | None, pd.Series | None]:
    if replicate is None:
        return None, None
    if replicate != "auto":
        return replicate, get_column(obs, "replicate", replicate)
    for name, samples in list_replicate_columns(obs).items():
        # A second arm with one sample is too few to test, which is then reported.
        if name != column and max(samples[arms == arm].nunique() for arm in (0, 1)) >= _MIN_SAMPLES:
            return name, samples
    return None, None


def _diagnose_group(cells: pd.DataFrame) -> str | None:
    """Return why the ``cells`` of a group cannot be tested, if so."""
    arms = [cells[cells["arm"] == arm] for arm in (1, 0)]
    if min(sizes := [len(arm) for arm in arms]) < _MIN_CELLS:
        return f"{sizes[0]} test and {sizes[1]} reference cells, and needs {_MIN_CELLS} of each"
    if "sample" in cells and min(sizes := [arm["sample"].nunique() for arm in arms]) < _MIN_SAMPLES:
        return (
            f"{sizes[0]} test and {sizes[1]} reference samples, and needs {_MIN_SAMPLES} of each "
            "(replicate=None tests cells)"
        )
    return None


def _encode_units(cells: pd.DataFrame) -> tuple[Array, pd.DataFrame]:
    """Return each cell's row in the sorted table of distinct rows of ``cells``, or -1."""
    is_used, codes = cells["group"].to_numpy() >= 0, np.full(len(cells), -1)
    units, codes[is_used] = np.unique(cells[is_used].to_numpy(), axis=0, return_inverse=True)
    return codes, pd.DataFrame(units, columns=cells.columns)


def _test_cells(source: AnnDataSource, cells: pd.DataFrame) -> Iterator[pd.DataFrame]:
    def compute_terms(chunk: CSR, rows: slice) -> list[Any]:
        fractions, totals = to_fractions(chunk), compute_row_totals(chunk)
        return [
            fractions,
            to_csr(fractions).power(2),
            np.column_stack([np.ones(len(totals)), safe_divide(1, totals)]),
        ]

    codes, units = _encode_units(cells)
    terms = sum_groups(source, codes, len(units), compute_terms)
    for first in range(0, len(units), 2):
        sums, squares, depths = (term[first : first + 2] for term in terms)
        genes, sizes = np.flatnonzero(sums.any(axis=0)), depths[:, :1]
        means, inverse_totals = sums[:, genes] / sizes, depths[:, 1:] / sizes
        pooled = (means * sizes).sum(axis=0) / sizes.sum()
        # A rare gene can have no count on one side. Its variance there is at least Poisson's.
        deviations = np.sqrt(
            np.maximum(
                (squares[:, genes] - sizes * means**2) / (sizes - 1), pooled * inverse_totals
            )
        )
        pvalues = ttest_ind_from_stats(
            means[0], deviations[0], sizes[0], means[1], deviations[1], sizes[1], equal_var=False
        ).pvalue
        # Half a molecule keeps the fold change finite.
        logs = np.log2(means + (inverse_totals / sizes).mean() / 2)
        yield pd.DataFrame(
            {
                "log2_fold_change": logs[1] - logs[0],
                "pvalue": pvalues,
                "qvalue": false_discovery_control(pvalues),
            },
            genes,
        )


def _test_samples(
    source: AnnDataSource, cells: pd.DataFrame, is_paired: bool, values: list[str]
) -> Iterator[pd.DataFrame]:
    import_extra("pydeseq2", "deseq")
    codes, units = _encode_units(cells)
    sums = np.rint(sum_groups(source, codes, len(units), lambda chunk, _: [chunk])[0]).astype(
        np.int64
    )
    members = list(units.groupby("group").indices.values())
    n_processes = min(len(members), n_cores := get_thread_count(None))
    tasks = (
        delayed(_run_deseq)(sums[rows], units.iloc[rows], is_paired, values, n_cores // n_processes)
        for rows in members
    )
    yield from Parallel(n_processes, return_as="generator")(tasks)


def _run_deseq(
    sums: Array, units: pd.DataFrame, is_paired: bool, values: list[str], n_processes: int
) -> pd.DataFrame:
    from pydeseq2.dds import DeseqDataSet
    from pydeseq2.ds import DeseqStats

    genes, metadata = np.flatnonzero(sums.any(axis=0)), units.astype(str).rename(index=str)
    # PyDESeq2's p-values depend slightly on which level sorts first, so the user's values are kept.
    metadata["arm"] = np.take(values, units["arm"])
    dataset = DeseqDataSet(
        counts=pd.DataFrame(sums[:, genes], metadata.index, genes.astype(str)),
        metadata=metadata,
        design="~sample + arm" if is_paired else "~arm",
        # The default takes the genes that every sample has, and a small group may have none.
        size_factors_fit_type="ratio" if sums.all(axis=0).any() else "poscounts",
        n_cpus=n_processes,
        quiet=True,
    )
    dataset.deseq2()
    statistics = DeseqStats(dataset, ["arm", *values[::-1]], n_cpus=n_processes, quiet=True)
    statistics.summary()
    return statistics.results_df.rename(
        columns={"log2FoldChange": "log2_fold_change", "padj": "qvalue"}
    ).set_axis(genes)
