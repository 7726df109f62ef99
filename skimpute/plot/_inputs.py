"""The matrix, labels and genes of a figure, from arrays or from an AnnData."""

import json
from typing import Any

import anndata
import numpy as np
import pandas as pd

from skimpute.io import get_column_names, is_result_record, list_matrices, open_counts
from skimpute.plot._axes import escape_labels
from skimpute.utils import (
    CSR,
    Array,
    check_counts,
    compute_row_totals,
    encode_sparse_one_hot,
    get_column,
    resolve_gene_indices,
    scale_rows,
    select_gene_naming,
    to_csr,
)


def get_counts(X: Any, layer: str | None = None) -> CSR:
    """Return a matrix as it is; of an AnnData, a ``layer`` or else the raw counts."""
    if not isinstance(X, anndata.AnnData):
        if layer is not None:
            raise ValueError(f"layer={layer!r} needs an AnnData, not {type(X).__name__}.")
        return check_counts(X)
    if layer is None:
        records = filter(is_result_record, (X.uns.get("imputed"), *X.uns.values()))
        recorded = next((record.get("layer") for record in records), None)
        matrix = open_counts(X, recorded if recorded in list_matrices(X) else None).matrix
        return check_counts(matrix.read(slice(0, X.n_obs)))
    if layer not in X.layers and isinstance(frame := X.obsm.get(layer), pd.DataFrame):
        return _expand_frame(X, frame, json.loads(X.uns.get(layer, {}).get("params", "{}")))
    if layer not in X.layers:
        raise ValueError(f"layer={layer!r} not found; available layers: {list(X.layers)}.")
    return check_counts(X.layers[layer])


def _expand_frame(adata: anndata.AnnData, frame: pd.DataFrame, params: dict[str, Any]) -> CSR:
    """Return the raw counts, with the genes of a result in ``obsm`` replaced by its values."""
    counts, columns = (
        get_counts(adata),
        get_column_names(adata, np.arange(adata.n_vars)).get_indexer(frame.columns),
    )
    values = frame.to_numpy(np.float32)
    if target_sum := params.get("target_sum"):
        values = scale_rows(values, compute_row_totals(counts) / target_sum)
    placement = encode_sparse_one_hot(columns, adata.n_vars)
    others = counts.multiply(~np.isin(np.arange(adata.n_vars), columns))
    return check_counts(others + to_csr(values) @ placement)


def check_stored_genes(X: Any, layer: str | None, indices: Array) -> None:
    """Raise if a result in ``obsm`` lacks any of the genes ``indices``."""
    is_subset = layer is not None and layer not in X.layers and layer in X.obsm
    if is_subset and (missing := set(get_column_names(X, indices)) - set(X.obsm[layer])):
        raise ValueError(f"The result {layer!r} has other genes, and lacks {sorted(missing)}.")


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
