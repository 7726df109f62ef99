"""Element-level access to HDF5 and Zarr stores in AnnData's layout."""

import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import anndata
import h5py
import numpy as np
import pandas as pd
import scipy.sparse as sp
import zarr

from skimpute.utils import Array, Matrix

#: Values per stored chunk.
STORAGE_CHUNK_SIZE = 2**20
SPARSE_ENCODINGS = ("csr_matrix", "csc_matrix")


def is_zarr(path: Path) -> bool:
    """Return whether a directory is a Zarr store."""
    return (path / "zarr.json").exists() or (path / ".zgroup").exists()


@contextmanager
def open_store(path: Path, mode: Any = "r", *, zarr_format: Any = None) -> Iterator[Any]:
    """Open a Zarr store if ``zarr_format`` is given or ``path`` is a directory, else HDF5."""
    if zarr_format or path.is_dir():
        yield zarr.open_group(path, mode=mode, zarr_format=zarr_format, use_consolidated=False)
    else:
        # With a chunk cache, a full disk is noticed only on closing, which crashes HDF5.
        with h5py.File(path, mode, rdcc_nbytes=None if mode == "r" else 0) as file:
            yield file


@contextmanager
def configure_writes() -> Iterator[None]:
    """Allow pandas 3's strings, and silence anndata's and zarr's notices on changing defaults."""
    with warnings.catch_warnings(), anndata.settings.override(allow_write_nullable_strings=True):
        warnings.filterwarnings("ignore", "(?i).*(zarr v[23]|consolidated metadata|autosharding)")
        yield


def create_element(
    group: Any, name: str, n_columns: int, dtype: Any, *, sparse: bool, chunk_rows: int
) -> Any:
    """Create a resizable CSR or dense element with no rows.

    ``indptr`` has 64 bits, so that appending can pass 2**31 stored values.
    """
    options: dict[str, Any] = {"chunks": (chunk_rows, n_columns)}
    empty = np.empty((0, n_columns), dtype)
    if sparse:
        chunk_size = int(np.clip(chunk_rows * n_columns // 4, 2**12, STORAGE_CHUNK_SIZE))
        options, empty = {"chunks": (chunk_size,), "indptr_dtype": np.int64}, sp.csr_matrix(empty)
    elif isinstance(group, h5py.Group):
        options["maxshape"] = (None, n_columns)
    anndata.io.write_elem(group, name, empty, dataset_kwargs=options)
    return group[name]


def append_chunk(group: Any, name: str, chunk: Matrix) -> None:
    """Append CSR or dense rows to an element, which the first call creates."""
    n_rows, n_columns = chunk.shape
    if name not in group:
        create_element(
            group, name, n_columns, chunk.dtype, sparse=sp.issparse(chunk), chunk_rows=n_rows
        )
    element = group[name]
    if sp.issparse(chunk):
        anndata.io.sparse_dataset(element).append(chunk)
    else:
        element.resize((element.shape[0] + n_rows, n_columns))
        element[-n_rows:] = chunk


def require_mapping(root: Any, slot: str) -> Any:
    """Return the group of a slot such as ``"layers"``, and create it if it is missing."""
    if slot not in root:
        anndata.io.write_elem(root, slot, {})
    return root[slot]


def write_chunked_h5ad(
    path: Path, obs: pd.DataFrame, var: pd.DataFrame, chunks: Iterable[Matrix]
) -> None:
    """Write a new ``.h5ad`` whose ``X`` consists of consecutive row chunks."""
    with configure_writes():
        anndata.AnnData(obs=obs, var=var).write_h5ad(path)
    with open_store(path, "r+") as root:
        for chunk in chunks:
            append_chunk(root, "X", chunk)


def read_dataset(dataset: h5py.Dataset) -> Array:
    """Read an HDF5 dataset, with strings decoded."""
    return (
        np.asarray(dataset.asstr("utf-8")[()], object)
        if h5py.check_string_dtype(dataset.dtype)
        else dataset[()]
    )
