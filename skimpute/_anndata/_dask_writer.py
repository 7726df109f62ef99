"""A result on Dask's workers: written to Zarr, or as lazy arrays."""

import os
import uuid
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import scipy.sparse as sp
from sklearn.utils import gen_batches

from skimpute._anndata._chunk_functions import ChunkFunction, ChunkSummary
from skimpute._anndata._plan import LayerFormat
from skimpute.io import create_element
from skimpute.utils import CSR, Array

_CSR_ARRAYS = ("data", "indices")
#: Stored chunks that one task of the second phase fills.
_CHUNKS_PER_TASK = 16


def _store_chunk(
    function: ChunkFunction, arrays: dict[str, Any], directory: Path, chunk: CSR, rows: slice
) -> tuple[ChunkSummary, dict[str, Array]]:
    """Write dense layers to ``arrays``, and sparse ones to files in ``directory``."""
    layers, summary = function(chunk, rows)
    row_nnz = {}
    values: Any
    for index, (name, values) in enumerate(layers.items()):
        if not sp.issparse(values):
            arrays[name][rows] = values
            continue
        row_nnz[name] = np.diff(values.indptr)
        for array_name in _CSR_ARRAYS:
            # A task runs twice if its worker fails, so each file is written atomically.
            temporary_path = directory / f"{uuid.uuid4().hex}.npy"
            np.save(temporary_path, getattr(values, array_name))
            os.replace(temporary_path, directory / f"{index}-{array_name}-{rows.start}.npy")
    return summary, row_nnz


def _concatenate_files(array: Any, region: slice, files: list[Path], offset: int) -> None:
    pieces, remaining = [], region.stop - region.start
    for file in files:
        pieces.append(np.load(file, mmap_mode="r")[offset : offset + remaining])
        offset, remaining = 0, remaining - len(pieces[-1])
    array[region] = np.concatenate(pieces)


def write_from_workers(
    matrix: Any,
    function: ChunkFunction,
    group: Any,
    formats: Mapping[str, LayerFormat],
    n_columns: int,
    directory: Path,
) -> list[ChunkSummary]:
    """Write the layers of a `DaskChunkedMatrix`'s result to the Zarr ``group``.

    The offset of a sparse chunk is known only when all are computed. So workers first save them
    in ``directory``, and then each task fills complete stored chunks, which no other task writes.
    """
    import dask

    n_rows, chunk_rows = matrix.shape[0], matrix.source.chunks[0][0]
    elements = {
        name: create_element(group, name, n_columns, dtype, sparse=is_sparse, chunk_rows=chunk_rows)
        for name, (dtype, is_sparse) in formats.items()
    }
    arrays = {name: element for name, element in elements.items() if not formats[name].is_sparse}
    for array in arrays.values():
        array.resize((n_rows, n_columns))
    store = partial(_store_chunk, function, arrays, directory)
    row_slices, tasks = zip(*matrix.build_tasks(store, "store"), strict=True)
    summaries, row_nnz = zip(*dask.compute(*tasks), strict=True)
    copies = []
    for index, (name, element) in enumerate(elements.items()):
        if name in arrays:
            continue
        indptr = np.cumsum(
            np.concatenate([[0], *(sizes[name] for sizes in row_nnz)]), dtype=np.int64
        )
        element.attrs["shape"] = [n_rows, n_columns]
        element["indptr"].resize(indptr.shape)
        element["indptr"][:] = indptr
        starts = indptr[[rows.start for rows in row_slices]]
        for array_name in _CSR_ARRAYS:
            array = element[array_name]
            array.resize((int(indptr[-1]),))
            region_size = _CHUNKS_PER_TASK * (array.shards or array.chunks)[0]
            for region in gen_batches(array.shape[0], region_size):
                first, last = np.searchsorted(starts, [region.start, region.stop - 1], "right") - 1
                files = [
                    directory / f"{index}-{array_name}-{rows.start}.npy"
                    for rows in row_slices[first : last + 1]
                ]
                copies.append(
                    dask.delayed(_concatenate_files)(
                        array, region, files, region.start - starts[first]
                    )
                )
    dask.compute(*copies)
    return list(summaries)


def build_lazy_layers(
    matrix: Any, function: ChunkFunction, formats: Mapping[str, LayerFormat], n_columns: int
) -> dict[str, Any]:
    """Return one Dask array per layer, for a `DaskChunkedMatrix`."""
    import dask.array as da

    tasks, layers = matrix.build_tasks(function, "transform"), {}
    for name, (dtype, is_sparse) in formats.items():
        # anndata cannot write chunks of csr_array.
        meta = (sp.csr_matrix if is_sparse else np.empty)((0, 0), dtype=dtype)
        layers[name] = da.concatenate(
            [
                da.from_delayed(task[0][name], (rows.stop - rows.start, n_columns), meta=meta)
                for rows, task in tasks
            ]
        )
    return layers
