"""Row access to any matrix that AnnData holds, on disk too."""

from typing import Any

import anndata
import numpy as np
import scipy.sparse as sp
from sklearn.utils import gen_batches

from skimpute.io._dask_matrix import DaskChunkedMatrix
from skimpute.utils import CSR, Array, ChunkedMatrix, check_indptr, check_sparse_structure

#: Stored values of a column-wise matrix that are held in memory at once.
_CACHED_NNZ = 5 * 10**7
#: Reading one row from disk on its own takes about as long as reading this many consecutive ones.
_ROWS_PER_SEEK = 8


def to_chunked_matrix(matrix: Any) -> ChunkedMatrix:
    """Wrap any matrix that AnnData can hold."""
    if hasattr(matrix, "dask"):
        matrix = matrix.compute_chunk_sizes() if np.isnan(matrix.shape[0]) else matrix
        return DaskChunkedMatrix(matrix.rechunk({1: -1}))
    if isinstance(matrix, anndata.abc.CSCDataset):
        return ChunkedMatrix(_CachedCSCRows(matrix))
    if isinstance(matrix, anndata.abc.CSRDataset):
        return ChunkedMatrix(_StoredCSRRows(matrix))
    if sp.issparse(matrix):
        check_sparse_structure(matrix)
    return ChunkedMatrix(np.asarray(matrix) if isinstance(matrix, np.ndarray) else matrix)


class _StoredCSRRows:
    """Row access to a CSR matrix on disk, which reads nearby rows as one range."""

    format = "csr"

    def __init__(self, stored: Any) -> None:
        self.stored, self.shape, self.dtype = stored, stored.shape, stored.dtype

    def _read_range(self, start: int, stop: int) -> CSR:
        # anndata's slicing would scan and copy the rows again.
        group = self.stored.group
        indptr = group["indptr"][start : stop + 1]
        check_indptr(indptr - indptr[0], stop - start, group["data"].shape[0] - indptr[0])
        data, indices = (group[name][indptr[0] : indptr[-1]] for name in ("data", "indices"))
        return sp.csr_matrix((data, indices, indptr - indptr[0]), (stop - start, self.shape[1]))

    def __getitem__(self, index: slice | Array) -> CSR:
        if isinstance(index, slice):
            return self._read_range(index.start, index.stop)
        if index[-1] - index[0] >= _ROWS_PER_SEEK * len(index):
            return self.stored[index]
        check_sparse_structure(rows := self._read_range(int(index[0]), int(index[-1]) + 1))
        return rows[index - index[0]]


class _CachedCSCRows:
    """Row access to a CSC matrix on disk. A read scans all columns, so a row range is cached."""

    format = "csr"

    def __init__(self, stored: Any) -> None:
        self.stored, self.shape, self.dtype = stored, stored.shape, stored.dtype
        self.n_ranges = stored.group["data"].shape[0] // _CACHED_NNZ + 1
        self.cache: tuple[int, int, CSR] = (0, 0, None)

    def _read_rows(self, rows: slice | Array) -> CSR:
        columns = gen_batches(self.shape[1], self.shape[1] // self.n_ranges + 1)
        pieces = []
        for column_slice in columns:
            check_sparse_structure(piece := self.stored[:, column_slice])
            pieces.append(piece[rows])
        return sp.hstack(pieces).tocsr()

    def __getitem__(self, index: slice | Array) -> CSR:
        rows = np.arange(index.start, index.stop) if isinstance(index, slice) else index
        n_rows = max(self.shape[0] // self.n_ranges + 1, len(rows))
        start, stop, cache = self.cache
        if rows[-1] - rows[0] >= n_rows:
            return self._read_rows(rows)
        if rows[0] < start or rows[-1] >= stop:
            start = 0 if self.n_ranges == 1 else int(rows[0])
            stop = min(start + n_rows, self.shape[0])
            cache = self._read_rows(slice(start, stop))
            self.cache = start, stop, cache
        return cache[rows - start]
