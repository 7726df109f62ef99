"""The pairs of gene and group whose imputed level the raw counts contradict."""

import json

import anndata
import numpy as np
import pandas as pd
from scipy.stats import false_discovery_control, t

from skimpute.analysis._inputs import (
    encode_groups,
    find_record,
    open_source,
    sum_groups,
)
from skimpute.io import open_layer
from skimpute.utils import (
    CSR,
    Array,
    compute_row_totals,
    safe_divide,
    scale_rows,
    to_dense,
    to_fractions,
)

#: A pair is listed if its levels differ by this factor, and by this fraction of the gene's highest
#: raw level, at this false discovery rate.
_MIN_FOLD_CHANGE, _MIN_EXCESS, _FALSE_DISCOVERY_RATE = 2, 0.1, 0.05
_SCALE = 1e4


def audit_groups(adata: anndata.AnnData, groupby: str, *, key: str = "imputed") -> pd.DataFrame:
    """List the pairs of gene and group whose imputed level the raw counts contradict, worst first.

    A level is the mean over the group's cells of the gene's count per 10,000. A pair is listed if
    its two levels differ twofold, by a tenth of the gene's highest raw level, and by more than
    the noise of the raw counts explains. That covers invented and erased expression.

    Parameters
    ----------
    adata : AnnData
    groupby : str
        A column of ``obs``, such as the cell types.
    key : str, default="imputed"
        The layer with any method's result, in counts and not in logs; or the result in ``obsm``
        of a denoiser with ``genes``.

    Returns
    -------
    DataFrame
        ``gene``, ``group``, the levels ``raw`` and ``imputed``, ``excess`` (their difference over
        ``peak``, the raw level in ``peak_group``), ``n_cells`` and the paired t-test's ``qvalue``.
        It is empty if nothing is contradicted.

    Examples
    --------
    >>> X = np.repeat([[9.0, 0, 9], [0, 9, 9]], 40, axis=0)
    >>> adata = anndata.AnnData(X, {"type": np.repeat(["T", "B"], 40)})
    >>> adata.layers["imputed"] = X.copy()
    >>> adata.var_names = ["CD3D", "CD19", "ACTB"]
    >>> adata.layers["imputed"][40:, 0] = 4
    >>> audit_groups(adata, "type")[["gene", "group"]].to_numpy().tolist()
    [['CD3D', 'B']]
    """
    source = open_source(adata, key)
    codes, groups = encode_groups(source, groupby)
    genes: Array | slice = slice(None)
    if is_subset := key not in adata.layers and isinstance(adata.obsm.get(key), pd.DataFrame):
        genes = np.flatnonzero(source.var.index[source.gene_indices].isin(adata.obsm[key].columns))
        selected = adata.obsm[key][source.var.index[source.gene_indices[genes]]].to_numpy()
        target_sum = json.loads(find_record(adata, key).get("params", "{}")).get("target_sum")
    else:
        result = open_layer(adata, key).subset(columns=source.gene_indices)

    def compute_terms(chunk: CSR, rows: slice) -> list[Array]:
        raw, inverse_totals = (
            to_dense(to_fractions(chunk)[:, genes]),
            safe_divide(1, compute_row_totals(chunk)),
        )
        if is_subset:
            # The denoiser keeps each cell's total.
            imputed = (
                selected[rows] / target_sum
                if target_sum
                else scale_rows(selected[rows], inverse_totals)
            )
        else:
            imputed = to_dense(to_fractions(result.read(rows)))
        return [raw, imputed, (imputed - raw) ** 2, inverse_totals[:, None]]

    sizes = np.bincount(codes[codes >= 0], minlength=len(groups))[:, None]
    raw, imputed, squares, inverse_totals = (
        sums / sizes for sums in sum_groups(source, codes, len(groups), compute_terms)
    )
    difference, peak = imputed - raw, raw.max(axis=0, initial=0)
    # A group without counts has no variance of its own, so Poisson's is the lower bound.
    variance = np.maximum(squares - difference**2, np.maximum(raw, imputed) * inverse_totals)
    statistics = np.abs(difference) * np.sqrt(safe_divide(sizes - 1, variance))
    qvalues = false_discovery_control(
        2 * t.sf(statistics, np.maximum(sizes - 1, 1)), axis=None
    ).reshape(raw.shape)
    excess = safe_divide(difference, np.where(peak > 0, peak, imputed.max(axis=0, initial=0)))
    is_listed = (
        (qvalues <= _FALSE_DISCOVERY_RATE)
        & (np.abs(excess) > _MIN_EXCESS)
        & (np.maximum(raw, imputed) >= _MIN_FOLD_CHANGE * np.minimum(raw, imputed))
    )
    rows, columns = np.nonzero(is_listed)
    table = pd.DataFrame(
        {
            "gene": source.get_gene_labels()[genes][columns],
            "group": groups[rows],
            "raw": _SCALE * raw[is_listed],
            "imputed": _SCALE * imputed[is_listed],
            "excess": excess[is_listed],
            "peak": _SCALE * peak[columns],
            "peak_group": groups[raw[:, columns].argmax(axis=0)],
            "n_cells": sizes[rows, 0],
            "qvalue": qvalues[is_listed],
        }
    )
    return table.sort_values(
        "excess", key=np.abs, ascending=False, kind="stable", ignore_index=True
    )
