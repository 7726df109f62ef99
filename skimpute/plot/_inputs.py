"""The matrix, labels and genes of a figure, from arrays or from an AnnData."""

from typing import Any

import anndata
import numpy as np
import pandas as pd

from skimpute.plot._axes import escape_labels
from skimpute.preprocessing import find_count_recovery
from skimpute.utils import (
    CSR,
    Array,
    check_counts,
    get_column,
    resolve_gene_indices,
    select_gene_naming,
)


def get_counts(X: Any, layer: str | None = None) -> CSR:
    """Return a matrix as it is; of an AnnData, a ``layer`` or else the raw counts."""
    if not isinstance(X, anndata.AnnData):
        if layer is not None:
            raise ValueError(f"layer={layer!r} needs an AnnData, not {type(X).__name__}.")
        return check_counts(X)
    if layer is not None:
        if layer not in X.layers:
            raise ValueError(f"layer={layer!r} not found; available layers: {list(X.layers)}.")
        return check_counts(X.layers[layer])
    # `impute` records where it found the counts.
    recorded = X.uns.get("imputed", {}).get("layer")
    for name in (recorded, "counts"):
        if name in X.layers:
            return _recover_counts(X.layers[name])
    return _recover_counts(X.raw[:, X.var_names].X if recorded == "raw" else X.X[:])


def _recover_counts(values: Any) -> CSR:
    counts = check_counts(values)
    recovery = find_count_recovery(counts)
    return counts if recovery is None else recovery(counts, range(counts.shape[0]))


def is_denoised(X: Any, layer: str | None) -> bool:
    """Return whether a layer of an AnnData holds the denoiser's expected counts."""
    return isinstance(X, anndata.AnnData) and X.uns.get(layer, {}).get("method") == "stacking"


def encode_labels(X: Any, labels: Any) -> tuple[Array, list[str]]:
    """Return codes and names for one label per cell, or for a key of the AnnData's ``obs``."""
    if isinstance(labels, str):
        if not isinstance(X, anndata.AnnData):
            raise ValueError(f"labels={labels!r} names a column of obs, which needs an AnnData.")
        labels = get_column(X.obs, "labels", labels)
    if len(labels) != np.shape(X)[0]:
        raise ValueError(f"There are {len(labels)} labels for {np.shape(X)[0]} cells.")
    codes, names = pd.factorize(pd.Series(labels), sort=True, use_na_sentinel=False)
    return codes, escape_labels(names)


def resolve_genes(X: Any, genes: Any, gene_names: Any = None) -> tuple[Array, list[str]]:
    """Return the indices of ``genes``, and their names in the naming that the caller used."""
    if gene_names is None and isinstance(X, anndata.AnnData | pd.DataFrame):
        gene_names = X.columns if isinstance(X, pd.DataFrame) else select_gene_naming(X.var, genes)
    indices = resolve_gene_indices("genes", genes, np.shape(X)[1], gene_names)
    return indices, escape_labels(
        indices if gene_names is None else np.asarray(gene_names)[indices]
    )
