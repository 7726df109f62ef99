"""Conversion between dense, sparse and data frame containers."""

import numpy as np
import pandas as pd
import scipy.sparse as sp

from skimpute.utils.jit import compile_kernel
from skimpute.utils.parallel import map_row_slices
from skimpute.utils.typing import CSR, Array, Matrix


@compile_kernel()
def _count_nonzeros(dense: Array) -> Array:
    sizes = np.zeros(len(dense), np.int64)
    for i in range(len(dense)):
        row, size = dense[i], 0
        for j in range(len(row)):
            size += row[j] != 0
        sizes[i] = size
    return sizes


@compile_kernel()
def _compress_rows(dense: Array, indptr: Array, data: Array, indices: Array) -> None:
    for i in range(len(dense)):
        row, j, entry = dense[i], np.uint64(0), np.uint64(indptr[i])
        while entry < np.uint64(indptr[i + 1]):
            # Always writing, and moving on only past a non-zero value, avoids a branch.
            data[entry], indices[entry] = row[j], j
            entry += np.uint64(row[j] != 0)
            j += np.uint64(1)


def _compress(dense: Array) -> CSR:
    sizes = map_row_slices(lambda rows: _count_nonzeros(dense[rows]), len(dense), dense.size)
    indptr = np.cumsum(np.concatenate([[0], *sizes]))
    data, indices = np.empty(indptr[-1], dense.dtype), np.empty(indptr[-1], np.int32)
    map_row_slices(
        lambda rows: _compress_rows(dense[rows], indptr[rows.start :], data, indices),
        len(dense),
        dense.size,
    )
    return _build_canonical_csr(data, indices, indptr, dense.shape)


def to_csr(X: Matrix, dtype: type | np.dtype = np.float32) -> CSR:
    """Return ``X`` as canonical CSR. It may share memory with ``X``, which is not changed."""
    if not sp.issparse(X):
        return _compress(np.ascontiguousarray(X, dtype=dtype))
    if X.format != "csr":
        # Converting sums duplicates, which could overflow a narrow integer type.
        X = X.astype(dtype).tocsr()
    data = X.data.astype(dtype, copy=False)
    if X.has_canonical_format and data.all():
        return _build_canonical_csr(data, X.indices, X.indptr, X.shape)
    canonical = sp.csr_matrix((data, X.indices, X.indptr), shape=X.shape, copy=True)
    canonical.sum_duplicates()
    canonical.eliminate_zeros()
    return canonical


def _wrap_arrays(data: Array, indices: Array, indptr: Array, shape: tuple[int, ...]) -> CSR:
    """Return a CSR view of valid arrays; SciPy's constructor would scan or copy them."""
    out = sp.csr_matrix(shape, dtype=data.dtype)
    dtype = np.int32 if max(len(data), *shape) < 2**31 else np.int64
    out.data = data
    out.indices, out.indptr = indices.astype(dtype, copy=False), indptr.astype(dtype, copy=False)
    return out


def _build_canonical_csr(data: Array, indices: Array, indptr: Array, shape: tuple[int, ...]) -> CSR:
    out = _wrap_arrays(data, indices, indptr, shape)
    out.has_canonical_format = True
    return out


def slice_rows(X: CSR, rows: slice) -> CSR:
    """Return a view of consecutive rows; SciPy's slicing copies them one entry at a time."""
    start, stop, _ = rows.indices(X.shape[0])
    indptr = X.indptr[start : stop + 1]
    entries, shape = slice(indptr[0], indptr[-1]), (stop - start, X.shape[1])
    return _wrap_arrays(X.data[entries], X.indices[entries], indptr - indptr[0], shape)


def get_row_arrays(X: CSR, rows: slice = slice(None)) -> tuple[Array, Array, Array]:
    """Return ``data``, ``indices`` and the ``indptr`` of consecutive rows, for a kernel."""
    start, stop, _ = rows.indices(X.shape[0])
    return X.data, X.indices, X.indptr[start : stop + 1]


def replace_data(X: CSR, data: Array) -> CSR:
    """Return a matrix with the pattern of ``X`` and other values."""
    return _build_canonical_csr(data, X.indices, X.indptr, X.shape)


def to_dense(X: Matrix) -> Array:
    """Return ``X`` as a C-ordered float32 array, without a copy if it is one."""
    if not sp.issparse(X):
        return np.ascontiguousarray(X, dtype=np.float32)
    return np.asarray(X.astype(np.float32, copy=False).toarray(order="C"))


@compile_kernel()
def _count_entries(
    data: Array, indices: Array, indptr: Array, column_map: Array, out: Array
) -> None:
    for i in range(len(out)):
        size = 0
        for entry in range(np.uint64(indptr[i]), np.uint64(indptr[i + 1])):
            size += (column_map[np.uint32(indices[entry])] >= 0) & (data[entry] != 0)
        out[i] = size


@compile_kernel()
def _filter_entries(
    data: Array, indices: Array, entry: int, column_map: Array, new_data: Array, new_indices: Array
) -> None:
    source, nnz = np.uint64(entry), np.uint64(0)
    while nnz < np.uint64(len(new_data)):
        column = column_map[np.uint32(indices[source])]
        new_data[nnz], new_indices[nnz] = data[source], column
        nnz += np.uint64((column >= 0) & (data[source] != 0))
        source += np.uint64(1)


def drop_zeros(X: CSR, columns: Array | None = None) -> CSR:
    """Return a copy of ``X`` without stored zeros, and with only the sorted ``columns``."""
    columns = np.arange(X.shape[1]) if columns is None else columns
    column_map = np.full(X.shape[1], -1, np.int32)
    column_map[columns] = np.arange(len(columns))
    indptr = np.zeros(X.shape[0] + 1, np.int64)

    def count_rows(rows: slice) -> None:
        _count_entries(*get_row_arrays(X, rows), column_map, indptr[1:][rows])

    map_row_slices(count_rows, X.shape[0], X.nnz)
    np.cumsum(indptr, out=indptr)
    data, indices = np.empty(indptr[-1], X.dtype), np.empty(indptr[-1], np.int32)

    def copy_rows(rows: slice) -> None:
        entries, first = slice(indptr[rows.start], indptr[rows.stop]), X.indptr[rows.start]
        _filter_entries(X.data, X.indices, first, column_map, data[entries], indices[entries])

    map_row_slices(copy_rows, X.shape[0], X.nnz)
    return _build_canonical_csr(data, indices, indptr, (X.shape[0], len(columns)))


def take_columns(X: Matrix, columns: Array) -> CSR:
    """Return the given columns of a CSR or dense matrix as CSR, in the given order."""
    is_sorted = (np.diff(columns) > 0).all()
    is_complete = is_sorted and 0 < len(columns) == X.shape[1] and columns[-1] == len(columns) - 1
    if not sp.issparse(X):
        return to_csr(X if is_complete else X.take(columns, axis=1))
    if is_sorted:
        return X if is_complete else drop_zeros(X, columns)
    # Going through CSC sorts each row's indices in linear time.
    parts = map_row_slices(
        lambda rows: slice_rows(X, rows)[:, columns].tocsc().tocsr(), X.shape[0], X.nnz
    )
    return parts[0] if len(parts) == 1 else sp.vstack(parts, format="csr")


def convert_to_container(X: CSR, template: Matrix) -> Matrix:
    """Return a CSR matrix in the container of ``template``: sparse, data frame or array."""
    if sp.issparse(template):
        return sp.csr_array(X) if isinstance(template, sp.sparray) else X
    if hasattr(template, "iloc"):
        return pd.DataFrame(X.toarray(), index=template.index, columns=template.columns)
    return X.toarray()
