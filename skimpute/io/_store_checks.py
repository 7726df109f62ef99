"""Checks of an HDF5 or Zarr store that run before its arrays are read."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import zarr

from skimpute.utils import check_indptr

#: Twice the highest compression ratio of deflate. An array beyond it was never written.
_MAX_COMPRESSION_RATIO = 2000
#: Smaller arrays are cheap to read, whatever the store holds.
_MIN_CHECKED_BYTES = 2**26


def get_disk_size(path: Path) -> int:
    """Return the bytes of a file, or of all files in a directory."""
    return sum(
        file.stat().st_size
        for file in (path.rglob("*") if path.is_dir() else [path])
        if file.is_file()
    )


def _iter_elements(group: Any) -> Iterator[Any]:
    for name in group:
        yield (element := group[name])
        if not hasattr(element, "dtype") and name != "uns":
            yield from _iter_elements(element)


def check_stored_sizes(root: Any, path: Path) -> None:
    """Raise if the store declares a shape that its size on disk cannot hold."""
    disk_size = get_disk_size(path)
    limit = max(_MIN_CHECKED_BYTES, _MAX_COMPRESSION_RATIO * disk_size)
    for element in _iter_elements(root):
        if hasattr(element, "dtype"):
            shape = element.shape or ()
            n_bytes = math.prod(shape) * element.dtype.itemsize
        else:
            # Each row and column of a sparse matrix takes at least a name or an entry of indptr.
            shape = tuple(
                map(int, element.attrs.get("shape", element.attrs.get("h5sparse_shape", ())))
            )
            n_bytes = 8 * max(shape, default=0)
        if n_bytes > limit:
            raise ValueError(
                f"{path} declares the shape {' x '.join(f'{size:,}' for size in shape)} for "
                f"{element.name}, but has only {disk_size:,} bytes. It is damaged or incomplete."
            )


def check_sparse_element(element: Any) -> None:
    """Raise if a stored sparse matrix has an invalid ``indptr`` or lacks a Zarr chunk."""
    n_major = element.attrs["shape"][int(element.attrs["encoding-type"] == "csc_matrix")]
    arrays = element["data"], element["indices"]
    indptr = element["indptr"][:]
    check_indptr(indptr, n_major, min(array.shape[0] for array in arrays))
    if indptr[-1] == 0 < arrays[0].shape[0]:
        raise OSError(f"the indptr of {element.name} is all zero")
    for array in arrays if isinstance(element, zarr.Group) else ():
        # Zarr omits a chunk that is all zeros, and reads a missing one as zeros. Only a last chunk
        # of one value can be that, unless the matrix stores zeros.
        size = (array.shards or array.chunks)[0]
        keys = [
            array.metadata.encode_chunk_key((index,))
            for index in range(math.ceil((array.shape[0] - 1) / size))
        ]
        is_stored = [Path(array.store.root, array.path, key).exists() for key in keys]
        if all(is_stored):
            continue
        stores_zeros = any(
            not array[index * size : (index + 1) * size].all()
            for index in np.flatnonzero(is_stored)
        ) or (not any(is_stored) and element.path != "X")
        if array is arrays[1] or not stores_zeros:
            raise OSError(f"the chunk {array.path}/{keys[is_stored.index(False)]} is missing")
