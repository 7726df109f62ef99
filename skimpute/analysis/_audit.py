"""The pairs of gene and group whose imputed level the raw counts contradict."""

import json
import logging
from collections.abc import Callable

import anndata
import numpy as np
import pandas as pd
from scipy.stats import false_discovery_control

from skimpute._anndata import AnnDataSource
from skimpute.analysis._inputs import (
    encode_groups,
    find_record,
    open_source,
    sum_groups,
)
from skimpute.io import open_layer
from skimpute.metrics import (
    LEAK_DISCOVERY_RATE,
    MIN_EXCESS,
    TOO_FEW_PAIRS,
    GroupLevels,
    compute_leak_rate,
    find_leaks,
)
from skimpute.utils import (
    CSR,
    Array,
    compute_row_totals,
    safe_divide,
    scale_rows,
    to_dense,
    to_fractions,
)

#: A pair that is no leak is listed only if its levels differ by this factor.
_MIN_FOLD_CHANGE = 2
#: Calls are unsupported if this fraction and number of a group's cells are on without a molecule.
_MIN_CALLED_FRACTION, _MIN_CALLED_CELLS = 0.2, 20
#: Calls are missing if most of a group's cells have a count, and under this fraction of them is on.
_MIN_RECALL = 0.25
_SCALE = 1e4


def audit_groups(adata: anndata.AnnData, groupby: str, *, key: str = "imputed") -> pd.DataFrame:
    """List the pairs of gene and group whose imputed level the raw counts contradict, worst first.

    A level is the mean over the group's cells of the gene's count per 10,000. A pair is listed if
    its two levels differ twofold, by a tenth of the gene's highest raw level, and by more than
    the noise of the raw counts explains. That covers invented and erased expression. A leak in the
    sense of `skimpute.metrics.pair_leak` is always listed. Stored calls are checked too.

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
        ``finding`` is ``"leak"``, ``"too high"``, ``"too low"``, ``"calls without molecules"`` or
        ``"counted but not called"``. The table is empty if nothing is contradicted.
        ``attrs["pair_leak"]`` is the fraction of leaking pairs, or NaN with too few to tell.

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
    genes, read_values = _open_result(source, key)
    has_calls = f"{key}_detected" in {*adata.layers, *adata.obsm}
    read_calls = _open_result(source, f"{key}_detected")[1] if has_calls else None
    target_sum = json.loads(find_record(adata, key).get("params", "{}")).get("target_sum")

    def compute_terms(chunk: CSR, rows: slice) -> list[Array]:
        totals, values = compute_row_totals(chunk), read_values(rows)
        # The denoiser keeps each cell's total, which a subset of its genes does not show.
        subset_totals = np.full(len(totals), target_sum) if target_sum else totals
        value_totals = values.sum(axis=1) if key in adata.layers else subset_totals
        raw = to_dense(to_fractions(chunk)[:, genes])
        terms = GroupLevels.compute_terms(
            raw, scale_rows(values, safe_divide(1, value_totals)), totals
        )
        return [*terms, read_calls(rows) if read_calls else np.sign(raw)]

    sizes = np.bincount(codes[codes >= 0], minlength=len(groups))
    *sums, n_called = sum_groups(source, codes, len(groups), compute_terms)
    _, raw, imputed, detection, pvalues = levels = GroupLevels.from_sums(sums, sizes)
    pairs, peak, called = find_leaks(levels), raw.max(axis=0, initial=0), n_called / sizes[:, None]
    is_leak = np.zeros(raw.shape, bool)
    is_leak[pairs["label"], pairs["gene"]] = pairs["is_leak"]
    qvalues = false_discovery_control(pvalues, axis=None).reshape(raw.shape)
    excess = safe_divide(imputed - raw, np.where(peak > 0, peak, imputed.max(axis=0, initial=0)))
    differs = (
        (qvalues <= LEAK_DISCOVERY_RATE)
        & (np.abs(excess) > MIN_EXCESS)
        & (np.maximum(raw, imputed) >= _MIN_FOLD_CHANGE * np.minimum(raw, imputed))
    )
    n_counted = detection * sizes[:, None]
    findings = {
        "leak": is_leak,
        "too high": differs & (excess > 0),
        "too low": differs,
        "calls without molecules": (raw == 0)
        & (called >= _MIN_CALLED_FRACTION)
        & (n_called >= _MIN_CALLED_CELLS),
        "counted but not called": (detection > 0.5)
        & (n_counted >= _MIN_CALLED_CELLS)
        & (called < _MIN_RECALL * detection),
    }
    rows, columns = np.nonzero(is_listed := np.any(list(findings.values()), axis=0))
    table = pd.DataFrame(
        {
            "gene": source.get_gene_labels()[genes][columns],
            "group": groups[rows],
            "raw": _SCALE * raw[is_listed],
            "imputed": _SCALE * imputed[is_listed],
            "excess": excess[is_listed],
            "peak": _SCALE * peak[columns],
            "peak_group": groups[raw[:, columns].argmax(axis=0)],
            "n_cells": sizes[rows],
            "qvalue": qvalues[is_listed],
            "finding": np.select(
                [mask[is_listed] for mask in findings.values()], list(findings), ""
            ),
        }
    ).sort_values("excess", key=np.abs, ascending=False, kind="stable", ignore_index=True)
    table.attrs["pair_leak"] = compute_leak_rate(pairs)
    if np.isnan(table.attrs["pair_leak"]):
        logging.getLogger("skimpute").warning(f"{TOO_FEW_PAIRS}.")
    return table


def _open_result(source: AnnDataSource, key: str) -> tuple[Array | slice, Callable[[slice], Array]]:
    """Return the genes of a layer or of a frame in ``obsm``, and a reader of its dense rows."""
    adata, names = source.adata, source.var.index[source.gene_indices]
    if key not in adata.layers and isinstance(frame := adata.obsm.get(key), pd.DataFrame):
        genes = np.flatnonzero(names.isin(frame.columns))
        return genes, frame[names[genes]].to_numpy(np.float32).__getitem__
    layer = open_layer(adata, key).subset(columns=source.gene_indices)
    return slice(None), lambda rows: to_dense(layer.read(rows))
