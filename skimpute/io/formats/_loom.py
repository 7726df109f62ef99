"""Loom files: a dense genes x cells matrix in HDF5, with attributes for both axes."""

import html
import re
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import anndata
import h5py
import numpy as np
import pandas as pd
from sklearn.utils import gen_batches

from skimpute.io._limits import check_size
from skimpute.io._store import STORAGE_CHUNK_SIZE, append_chunk, read_dataset
from skimpute.io._store_checks import check_stored_sizes
from skimpute.utils import Array, to_csr

_GENE_ATTRIBUTES = (
    "gene",
    "var_names",
    "gene_names",
    "gene_name",
    "genename",
    "genes",
    "symbol",
    "accession",
    "ensembl_ids",
    "gene_ids",
    "gene_id",
)
_CELL_ATTRIBUTES = (
    "cellid",
    "obs_names",
    "cell_names",
    "cell_id",
    "cell_ids",
    "cellname",
    "barcode",
    "barcodes",
    "cell",
)


def convert_loom(path: Path, root: h5py.Group) -> None:
    """Write the matrix and its layers to ``root`` as CSR, and the attributes as annotation."""
    with h5py.File(path) as file:
        check_stored_sizes(file, path)
        n_genes, n_cells = file["matrix"].shape
        check_size(path, n_cells, n_genes)
        obs, obsm = _read_attributes(path, file["col_attrs"], _CELL_ATTRIBUTES)
        var, varm = _read_attributes(path, file["row_attrs"], _GENE_ATTRIBUTES)
        anndata.io.write_elem(root, "/", anndata.AnnData(obs=obs, var=var, obsm=obsm, varm=varm))
        for group, datasets in (
            (root, {"X": file["matrix"]}),
            (root["layers"], file.get("layers", {})),
        ):
            for name, dataset in datasets.items():
                dtype = (
                    np.float32
                    if dataset.dtype.itemsize <= 2 or dataset.dtype == np.float32
                    else np.float64
                )
                for cells in gen_batches(n_cells, max(16 * STORAGE_CHUNK_SIZE // n_genes, 1)):
                    append_chunk(group, name, to_csr(dataset[:, cells], dtype).T.tocsr())


def _read_attribute(dataset: h5py.Dataset) -> Array:
    values = read_dataset(dataset)
    # Before version 3, which has the group attrs, text is ASCII with XML's character references.
    if values.dtype == object and "attrs" not in dataset.file:
        return np.asarray(
            np.frompyfunc(partial(re.sub, r"&#?\w+;", lambda match: html.unescape(match[0])), 1, 1)(
                values
            )
        )
    return values


def _read_attributes(
    path: Path, group: h5py.Group, index_names: Sequence[str]
) -> tuple[pd.DataFrame, dict[str, Array]]:
    """Return the one-dimensional attributes as a data frame, and the others by name."""
    arrays = {name: _read_attribute(dataset) for name, dataset in group.items()}
    columns = {
        name: array for name, array in arrays.items() if array.ndim == 1 and not array.dtype.names
    }
    folded = {name.lower(): name for name in columns}
    # anndata's write_loom names the attribute after the index, whatever that is called.
    distinct = [
        name
        for name, array in columns.items()
        if array.dtype == object and len(set(array)) == len(array)
    ]
    index = next(
        (folded[name] for name in (*index_names, "index", "_index") if name in folded),
        next(iter(distinct), None),
    )
    if index is None:
        raise ValueError(
            f"{path} has no names in {group.name}: expected one of {list(index_names)}, found "
            f"{list(arrays)}."
        )
    matrices = {name: array for name, array in arrays.items() if array.ndim == 2}
    names = pd.Index(columns.pop(index)).astype(str)
    return pd.DataFrame(columns, index=names), matrices
