"""Correlations between genes, corrected for the denoiser's uncertainty."""

from collections.abc import Sequence

import anndata
import numpy as np
import pandas as pd

from skimpute.analysis._inputs import encode_groups, find_record, open_source
from skimpute.core import MAIN_LAYER
from skimpute.denoiser import StackingDenoiser, compute_corrected_correlation, sum_gene_moments
from skimpute.utils import CSR, Array, select_gene_naming


def correlate_genes(
    adata: anndata.AnnData, genes: Sequence[str], *, groupby: str | None = None
) -> pd.DataFrame:
    """Return the correlations between the true levels of ``genes``.

    Correlations of denoised values are too strong; these have the correction of
    `StackingDenoiser.estimate_gene_correlation`. A default denoiser is fitted to the raw counts,
    with the seed and the batches of an earlier `impute`.

    Parameters
    ----------
    adata : AnnData
    genes : sequence of str
        Names in the index or in a column of ``var``.
    groupby : str, optional
        A column of ``obs``. Without it, differences between cell types dominate the result.

    Returns
    -------
    DataFrame
        Genes x genes. With ``groupby`` the index is (group, gene), and ``.loc[group]`` is a table.
        A gene with fewer than 10 molecules in a group gets NaN.

    Examples
    --------
    >>> from skimpute.datasets import make_counts
    >>> X, _, groups = make_counts(200, 300, 2, setting="umi", random_state=0)
    >>> adata = anndata.AnnData(X, {"type": groups})
    >>> correlate_genes(adata, ["3", "8"], groupby="type").loc[1].shape
    (2, 2)
    """
    record = find_record(adata)
    keys = str(record.get("batch_key", "auto")).split(",")
    source = open_source(
        adata, batch_key=None if keys == [""] else keys if set(keys) <= set(adata.obs) else "auto"
    )
    (codes, groups), indices = encode_groups(source, groupby), source.resolve_genes("genes", genes)
    denoiser = StackingDenoiser(
        indices, target_sum=1.0, random_state=max(int(record.get("seed", 0)), 0)
    )
    model = denoiser.fit_model(*source.get_cells(), source.count_type)

    def sum_chunk(chunk: CSR, rows: slice) -> Array:
        layers = model.transform_chunk(
            chunk, source.batch and source.batch.codes[rows], [MAIN_LAYER, "std"]
        ).layers
        return np.array(
            [
                sum_gene_moments(
                    chunk[:, indices], layers[MAIN_LAYER], layers["std"], codes[rows] == code
                )
                for code in range(len(groups))
            ]
        )

    moments = np.sum(list(source.gene_matrix.map(sum_chunk, model.chunk_size, None)), axis=0)
    names = select_gene_naming(source.var, genes)[source.gene_indices[indices]].rename("gene")
    tables = [pd.DataFrame(compute_corrected_correlation(sums), names, names) for sums in moments]
    return tables[0] if groupby is None else pd.concat(tables, keys=groups)
