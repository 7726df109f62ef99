"""Copying an AnnData to a new ``.h5ad`` or ``.zarr`` without loading its matrices."""

import shutil
from pathlib import Path
from typing import Any

import anndata
import numpy as np
import zarr
from sklearn.utils import gen_batches

from skimpute.io._store import SPARSE_ENCODINGS, STORAGE_CHUNK_SIZE, open_store


def copy_store(adata: anndata.AnnData, store_path: Path | None, path: Path) -> None:
    """Copy ``store_path``, or else write ``adata``, to ``path`` in the format of its suffix."""
    to_zarr = path.suffix.lower() == ".zarr"
    if store_path is None:
        (adata.write_zarr if to_zarr else adata.write_h5ad)(path)
    elif store_path.is_dir() == to_zarr:
        _copy_bytes(store_path, path)
    else:
        zarr_format = 2 if to_zarr else None
        with (
            open_store(store_path) as source,
            open_store(path, "w", zarr_format=zarr_format) as target,
        ):
            _convert_group(source, target)


def _copy_bytes(source: Path, target: Path) -> None:
    """Copy without the permissions, as the input may be read-only."""
    if source.is_dir():
        target.mkdir()
        for entry in source.iterdir():
            _copy_bytes(entry, target / entry.name)
    else:
        shutil.copyfile(source, target)


def _copy_attributes(source: Any, target: Any) -> None:
    target.attrs.update({key: np.asarray(value).tolist() for key, value in source.attrs.items()})


def _convert_group(source: Any, target: Any) -> None:
    _copy_attributes(source, target)
    for name in source:
        element = source[name]
        encoding = element.attrs.get("encoding-type")
        if encoding in SPARSE_ENCODINGS:
            group = target.create_group(name)
            _copy_attributes(element, group)
            for array_name in ("data", "indices", "indptr"):
                _copy_array(element[array_name], group, array_name)
        elif encoding == "array" and element.ndim == 2 and element.dtype.kind in "fiu":
            _copy_array(element, target, name)
        elif encoding in ("dict", "raw") and name != "uns":
            _convert_group(element, target.create_group(name))
        else:
            anndata.io.write_elem(target, name, anndata.io.read_elem(element))


def _copy_array(array: Any, group: Any, name: str) -> None:
    if array.size == 0:
        anndata.io.write_elem(group, name, array[...])
        return
    n_rows = array.shape[0]
    chunk_rows = max(min(STORAGE_CHUNK_SIZE * n_rows // array.size, n_rows), 1)
    create = group.create_array if isinstance(group, zarr.Group) else group.create_dataset
    target = create(
        name, shape=array.shape, dtype=array.dtype, chunks=(chunk_rows, *array.shape[1:])
    )
    _copy_attributes(array, target)
    for rows in gen_batches(n_rows, 8 * chunk_rows):
        target[rows] = array[rows]
