"""Access to the matrices of an AnnData: ``X``, the layers and ``.raw``."""

from typing import Any

import anndata
import pandas as pd

from skimpute.io._backed_matrix import to_chunked_matrix
from skimpute.io._barcodes import are_barcodes
from skimpute.utils import ChunkedMatrix, select_gene_naming

RAW = "raw"


def load_frame(frame: Any) -> pd.DataFrame:
    """Return ``obs`` or ``var`` as a data frame; ``anndata.read_lazy`` leaves them on disk."""
    return frame if isinstance(frame, pd.DataFrame) else frame.to_memory()


def _is_raw(adata: anndata.AnnData, layer: str | None) -> bool:
    return layer == RAW and RAW not in adata.layers and adata.raw is not None


def list_matrices(adata: anndata.AnnData) -> dict[str | None, Any]:
    """Return ``X`` under ``None``, the layers by name, and ``.raw`` unless a layer is "raw"."""
    matrices = {None: adata.X, **adata.layers}
    if _is_raw(adata, RAW):
        matrices[RAW] = adata.raw.X
    return {name: matrix for name, matrix in matrices.items() if matrix is not None}


def format_layer(adata: anndata.AnnData, layer: str | None) -> str:
    """Return the name of a layer for messages."""
    return "X" if layer is None else ".raw" if _is_raw(adata, layer) else f"layer {layer!r}"


def open_layer(adata: anndata.AnnData, layer: str | None) -> ChunkedMatrix:
    """Return the matrix of a layer, with the columns of ``var``."""
    matrices = list_matrices(adata)
    if layer not in matrices:
        missing = "There is no X" if layer is None else f"layer={layer!r} not found"
        raise ValueError(f"{missing}; available layers: {[name for name in matrices if name]}.")
    if are_barcodes(adata.var_names) and not are_barcodes(adata.obs_names):
        raise ValueError(
            f"The matrix is transposed: var_names are cell barcodes ({adata.var_names[0]!r}, ...). "
            "Cells must be the rows: use adata.T, or check --cells-in."
        )
    matrix = to_chunked_matrix(matrices[layer])
    if 0 in matrix.shape:
        raise ValueError(f"There is nothing to impute: the matrix has the shape {matrix.shape}.")
    if not _is_raw(adata, layer) or adata.raw.var_names.equals(adata.var_names):
        return matrix
    # SeuratDisk numbers the genes of .raw, and has their names in a column.
    names = select_gene_naming(load_frame(adata.raw.var), adata.var_names)
    if names.equals(adata.var_names) or (len(names) == adata.n_vars and is_numbered(names)):
        return matrix
    if not (names.is_unique and adata.var_names.isin(names).all()):
        raise ValueError(
            "The genes of .raw cannot be matched by name to those of X. Impute "
            "adata.raw.to_adata() instead."
        )
    return matrix.subset(columns=names.get_indexer(adata.var_names))


def is_numbered(names: pd.Index) -> bool:
    """Return whether ``names`` are the row numbers from 0."""
    return names.astype(str).tolist() == list(map(str, range(len(names))))
