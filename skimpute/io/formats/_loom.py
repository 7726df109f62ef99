"""Loom files: a dense genes x cells matrix in HDF5, with attributes for both axes."""

from collections.abc import Sequence
from pathlib import Path

import anndata
import h5py
import pandas as pd
import scipy.sparse as sp
from sklearn.utils import gen_batches

from skimpute.io._arguments import ReadOptions
from skimpute.io._limits import check_size
from skimpute.io._store import STORAGE_CHUNK_SIZE, read_dataset
from skimpute.io._store_checks import check_stored_sizes
from skimpute.utils import CSR, Array, to_canonical_csr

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


def read_loom(path: Path, options: ReadOptions) -> anndata.AnnData:
    """Read the matrix and its layers as CSR, and the attributes as annotation."""
    with h5py.File(path) as file:
        check_stored_sizes(file, path)
        n_genes, n_cells = file["matrix"].shape
        check_size(path, n_cells, n_genes)
        obs, obsm = _read_attributes(path, file["col_attrs"], _CELL_ATTRIBUTES)
        var, varm = _read_attributes(path, file["row_attrs"], _GENE_ATTRIBUTES)
        layers = {
            name: _read_transposed(dataset) for name, dataset in file.get("layers", {}).items()
        }
        return anndata.AnnData(
            _read_transposed(file["matrix"]), obs, var, obsm=obsm, varm=varm, layers=layers
        )


def _read_transposed(dataset: h5py.Dataset) -> CSR:
    n_genes, n_cells = dataset.shape
    slices = gen_batches(n_cells, max(16 * STORAGE_CHUNK_SIZE // n_genes, 1))
    return sp.vstack([to_canonical_csr(dataset[:, cells]).T for cells in slices]).tocsr()


def _read_attributes(
    path: Path, group: h5py.Group, index_names: Sequence[str]
) -> tuple[pd.DataFrame, dict[str, Array]]:
    """Return the one-dimensional attributes as a data frame, and the others by name."""
    arrays = {name: read_dataset(dataset) for name, dataset in group.items()}
    columns = {
        name: array for name, array in arrays.items() if array.ndim == 1 and not array.dtype.names
    }
    folded = {name.lower(): name for name in columns}
    index = next((folded[name] for name in index_names if name in folded), None)
    if index is None:
        raise ValueError(
            f"{path} has no names in {group.name}: expected one of {list(index_names)}, found "
            f"{list(arrays)}."
        )
    matrices = {name: array for name, array in arrays.items() if array.ndim == 2}
    names = pd.Index(columns.pop(index)).astype(str)
    return pd.DataFrame(columns, index=names), matrices
