"""The tests of `find_differential_genes`: of cells, and of the sums of samples."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
from scipy.stats import false_discovery_control, ttest_ind_from_stats
from sklearn.utils.parallel import Parallel, delayed

from skimpute._anndata import AnnDataSource
from skimpute.analysis._inputs import sum_groups
from skimpute.utils import (
    CSR,
    Array,
    compute_row_totals,
    get_thread_count,
    import_extra,
    safe_divide,
    to_csr,
    to_fractions,
)


def compare_cells(source: AnnDataSource, codes: Array, n_units: int) -> Iterator[pd.DataFrame]:
    """Yield Welch's test of each pair of consecutive units; ``codes`` is each cell's unit."""

    def compute_terms(chunk: CSR, rows: slice) -> list[Any]:
        fractions, totals = to_fractions(chunk), compute_row_totals(chunk)
        return [
            fractions,
            to_csr(fractions).power(2),
            np.column_stack([np.ones(len(totals)), safe_divide(1, totals)]),
        ]

    terms = sum_groups(source, codes, n_units, compute_terms)
    for first in range(0, n_units, 2):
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
                "base_mean": pooled / inverse_totals.mean(),
                "standard_error": np.hypot(*(deviations / np.sqrt(sizes) / 2**logs)) / np.log(2),
                "pvalue": pvalues,
                "qvalue": false_discovery_control(pvalues),
            },
            genes,
        )


def compare_samples(
    source: AnnDataSource, codes: Array, matrices: list[pd.DataFrame]
) -> Iterator[pd.DataFrame]:
    """Yield PyDESeq2's test of the last column of each design matrix, whose index holds units."""
    import_extra("pydeseq2", "deseq")
    sums = np.rint(sum_groups(source, codes, codes.max() + 1, lambda chunk, _: [chunk])[0])
    n_processes = min(len(matrices), n_cores := get_thread_count(None))
    yield from Parallel(n_processes, return_as="generator")(
        delayed(_run_deseq)(sums[matrix.index].astype(np.int64), matrix, n_cores // n_processes)
        for matrix in matrices
    )


def _run_deseq(sums: Array, matrix: pd.DataFrame, n_processes: int) -> pd.DataFrame:
    from pydeseq2.dds import DeseqDataSet
    from pydeseq2.ds import DeseqStats

    genes, metadata = np.flatnonzero(sums.any(axis=0)), matrix.rename(index=str)
    dataset = DeseqDataSet(
        counts=pd.DataFrame(sums[:, genes], metadata.index, genes.astype(str)),
        metadata=metadata,
        design=f"~{' + '.join(metadata)}",
        # The default takes the genes that every sample has, and a small group may have none.
        size_factors_fit_type="ratio" if sums.all(axis=0).any() else "poscounts",
        n_cpus=n_processes,
        quiet=True,
    )
    dataset.deseq2()
    statistics = DeseqStats(dataset, matrix.attrs["contrast"], n_cpus=n_processes, quiet=True)
    statistics.summary()
    names = {
        "log2FoldChange": "log2_fold_change",
        "padj": "qvalue",
        "baseMean": "base_mean",
        "lfcSE": "standard_error",
    }
    return statistics.results_df.rename(columns=names).set_axis(genes)
