"""Assembly of a matrix from row chunks or from a submatrix."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import scipy.sparse as sp

from skimpute.utils.conversion import to_dense
from skimpute.utils.memory import check_fits_memory
from skimpute.utils.typing import CSR, Array, Matrix


class RowStacker:
    """Collects CSR or dense row chunks without holding both the chunks and the result."""

    def __init__(self, shape: tuple[int, int], *, sparse: bool) -> None:
        self._shape, self._is_sparse = shape, sparse
        self._data, self._indices = np.empty(0), np.empty(0, np.int32)
        self._row_ends = [np.zeros(1, np.int64)]
        self._row_count = self._nnz = 0

    def _allocate(self, chunk: Matrix) -> None:
        if not self._is_sparse:
            check_fits_memory(*self._shape, chunk.dtype.itemsize)
            self._data = np.empty(self._shape, chunk.dtype)
            return
        density = chunk.nnz / (chunk.shape[0] * self._shape[1])
        check_fits_memory(*self._shape, density * (chunk.dtype.itemsize + self._indices.itemsize))
        # Preallocate 1.5 times the estimated nnz; untouched pages are not committed.
        capacity = int(min(1.5 * density, 1) * self._shape[0] * self._shape[1])
        self._data, self._indices = np.empty(capacity, chunk.dtype), np.empty(capacity, np.int32)

    def append(self, chunk: Matrix) -> None:
        """Copy the next rows. The first chunk determines the dtype."""
        if self._row_count == 0:
            self._allocate(chunk)
        start, self._row_count = self._row_count, self._row_count + chunk.shape[0]
        if not self._is_sparse:
            self._data[start : self._row_count] = chunk.toarray() if sp.issparse(chunk) else chunk
            return
        start, self._nnz = self._nnz, self._nnz + chunk.nnz
        for buffer, values in ((self._data, chunk.data), (self._indices, chunk.indices)):
            if self._nnz > len(buffer):
                buffer.resize(self._nnz, refcheck=False)
            buffer[start : self._nnz] = values
        self._row_ends.append(chunk.indptr[1:].astype(np.int64) + start)

    def get_matrix(self) -> Matrix:
        """Return the concatenated rows."""
        if not self._is_sparse:
            return self._data
        for buffer in (self._data, self._indices):
            buffer.resize(self._nnz, refcheck=False)
        return sp.csr_matrix(
            (self._data, self._indices, np.concatenate(self._row_ends)), self._shape
        )


def stack_rows(
    chunks: Iterable[Matrix], shape: tuple[int, int], dtype: Any, *, sparse: bool
) -> Matrix:
    """Concatenate ``chunks`` into a CSR matrix or an array of the given ``shape`` and ``dtype``."""
    stacker = RowStacker(shape, sparse=sparse)
    for chunk in chunks:
        stacker.append(chunk.astype(dtype, copy=False))
    return stacker.get_matrix()


def overwrite_entries(default: CSR, rows: Array, columns: Array, values: Matrix) -> Matrix:
    """Return ``default`` with ``values`` at the sorted ``rows``, and at ``columns``."""
    if len(rows) == 0:
        return default if sp.issparse(values) else to_dense(default)
    if values.shape == default.shape and (np.diff(columns) > 0).all():
        return values
    if not sp.issparse(values):
        result = to_dense(default)
        result[np.ix_(rows, columns)] = values
        return result
    row_nnz = np.zeros(default.shape[0] + 1, np.int64)
    row_nnz[rows + 1] = np.diff(values.indptr)
    placed = sp.csr_matrix(
        (values.data.copy(), columns[values.indices], np.cumsum(row_nnz)), shape=default.shape
    )
    placed.sort_indices()
    # A sparse result stores every entry that is non-zero in the input.
    return default - default.multiply(placed != 0) + placed


def scatter_rows(
    arrays: dict[Any, Any], n_rows: int, rows: Array, values: dict[Any, Array]
) -> None:
    """Set the ``rows`` of each of the ``arrays``; a new one starts as ``n_rows`` rows of zeros."""
    for name, array in values.items():
        if name not in arrays:
            arrays[name] = np.zeros((n_rows, *array.shape[1:]), array.dtype)
        arrays[name][rows] = array
