"""Chunked row access to a Dask array."""

import uuid
from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import Any, TypeVar

import numpy as np
import scipy.sparse as sp
from sklearn.utils import gen_batches

from skimpute.utils import (
    CSR,
    Array,
    ChunkedMatrix,
    Converter,
    check_sparse_structure,
    prepare_chunk,
    to_csr,
)

T = TypeVar("T")


class DaskChunkedMatrix(ChunkedMatrix):
    """A Dask array, whose chunks are processed on the workers that hold them."""

    is_lazy = True

    @property
    def is_sparse(self) -> bool:
        return bool(sp.issparse(self.source._meta))

    def build_tasks(
        self, function: Callable[[CSR, slice], Any], name: str = "read"
    ) -> list[tuple[slice, Any]]:
        """Return the row slice and the delayed ``function(chunk, row_slice)`` of each chunk."""
        import dask

        edges = np.cumsum([0, *self.source.chunks[0]]).tolist()
        # The function, with any fitted model in it, is one task that all others depend on. So
        # each worker fetches it once, and a worker's failure cannot lose it.
        shared, tasks = dask.delayed([function], traverse=False), []
        run = dask.delayed(_run_task)
        for chunk, bounds in zip(self.source.to_delayed().ravel(), pairwise(edges), strict=True):
            row_slice = slice(
                *(bounds if self.rows is None else np.searchsorted(self.rows, bounds).tolist())
            )
            if row_slice.stop > row_slice.start:
                rows = range(*bounds) if self.rows is None else self.rows[row_slice]
                key = f"skimpute-{name}-{uuid.uuid4().hex}"
                arguments = (bounds[0], rows, self.columns, self.converter, row_slice)
                tasks.append((row_slice, run(shared, chunk, *arguments, dask_key_name=key)))
        return tasks

    def map(
        self,
        function: Callable[[CSR, slice], T],
        chunk_size: int | None = None,
        n_jobs: int | None = 1,
        progress: str | None = None,
        max_pending: int | None = None,
    ) -> Iterator[T]:
        import dask

        tasks = [task for _, task in self.build_tasks(function)]
        for window in gen_batches(len(tasks), max_pending or len(tasks)):
            yield from dask.compute(*tasks[window])

    def read(self, index: slice | Array) -> CSR:
        chunks = self.subset(np.arange(self.shape[0])[index]).map(lambda chunk, _: chunk)
        return sp.vstack(list(chunks), format="csr")

    def take(self, rows: Array) -> CSR:
        return to_csr(self.read(rows))


def _run_task(
    shared: list[Callable[[CSR, slice], T]],
    stored: Any,
    first_row: int,
    rows: Array | range,
    columns: Array | None,
    converter: Converter | None,
    row_slice: slice,
) -> T:
    if len(rows) < stored.shape[0]:
        check_sparse_structure(stored)
        stored = ChunkedMatrix(stored).source[np.asarray(rows) - first_row]
    return shared[0](prepare_chunk(stored, rows, columns, converter), row_slice)
