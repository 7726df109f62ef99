"""Row, column and group reductions of CSR matrices.

Whatever is computed per row here depends on that row alone, to the last bit, so
that a cell gets the same result in any chunk of rows.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import scipy.sparse as sp

from skimpute.utils.conversion import map_csr_rows, replace_data
from skimpute.utils.extmath import safe_divide
from skimpute.utils.jit import check_sizes, compile_kernel
from skimpute.utils.parallel import map_row_slices
from skimpute.utils.simd import (
    Width,
    add_scaled,
    allocate_rows,
    get_width,
    load_row,
    pad_rows,
    store_row,
)
from skimpute.utils.typing import CSR, Array, Matrix

#: Wider rows of a product would not fit in registers, and each width is compiled separately.
_MAX_ROW_SIZE = 64


@compile_kernel(fastmath={"reassoc"})
def _sum_rows(data: Array, indptr: Array) -> Array:
    out = np.zeros(len(indptr) - 1)
    for i in range(len(out)):
        total, row = 0.0, data[indptr[i] : indptr[i + 1]]
        for j in range(len(row)):
            total += row[j]
        out[i] = total
    return out


def compute_row_totals(X: Matrix) -> Array:
    """Return each cell's total, in float64."""
    if sp.issparse(X):
        data, indptr = X.data, X.indptr.astype(np.int64)
    else:
        data, indptr = X.ravel(), np.arange(len(X) + 1) * X.shape[1]
    return np.concatenate(
        map_row_slices(
            lambda rows: _sum_rows(data, indptr[rows.start : rows.stop + 1]),
            X.shape[0],
            len(data) // 8,
        )
    )


class GeneMoments(NamedTuple):
    """Each gene's number of non-zero cells, mean and unbiased variance."""

    detected: Array
    mean: Array
    variance: Array


@compile_kernel()
def _sum_powers(data: Array, indices: Array, indptr: Array, weight: Array, n_genes: int) -> Array:
    # The fourth column keeps a gene's sums within one cache line.
    sums = np.zeros((n_genes, 4))
    for i in range(len(weight)):
        row_weight = weight[i]
        for entry in range(np.uint64(indptr[i]), np.uint64(indptr[i + 1])):
            j, value = np.uint32(indices[entry]), np.float64(data[entry])
            detected, total, squares = sums[j, 0], sums[j, 1], sums[j, 2]
            sums[j, 0] = detected + row_weight
            sums[j, 1] = total + row_weight * value
            sums[j, 2] = squares + row_weight * value * value
    return sums


@compile_kernel()
def _sum_values(data: Array, indices: Array, indptr: Array, weight: Array, n_genes: int) -> Array:
    sums = np.zeros(n_genes)
    for i in range(len(weight)):
        row_weight = weight[i]
        for entry in range(np.uint64(indptr[i]), np.uint64(indptr[i + 1])):
            sums[np.uint32(indices[entry])] += row_weight * data[entry]
    return sums


def _sum_columns(kernel: Callable[..., Array], X: CSR, weight: Array | None) -> Array:
    weight = np.ones(X.shape[0]) if weight is None else weight
    check_sizes(X.shape[0], len(weight))
    sums = map_csr_rows(
        lambda rows, indptr: kernel(X.data, X.indices, indptr, weight[rows], X.shape[1]), X
    )
    return np.asarray(sum(sums))


def compute_gene_means(X: CSR, weight: Array | None = None) -> Array:
    """Return the ``mean`` of `compute_gene_moments` alone."""
    return _sum_columns(_sum_values, X, weight) / max(X.shape[0], 1)


def compute_gene_moments(X: CSR, weight: Array | None = None) -> GeneMoments:
    """Return the genes' moments, given cell weights of mean 1."""
    n_cells = X.shape[0]
    detected, total, squares, _ = _sum_columns(_sum_powers, X, weight).T
    mean = total / max(n_cells, 1)
    squared_deviations = squares - total * mean
    # Remove the cancellation error of constant genes.
    squared_deviations[squared_deviations < 1e-10 * squares] = 0
    return GeneMoments(detected, mean, squared_deviations / max(n_cells - 1, 1))


@compile_kernel()
def _matmul_csr(
    data: Array, indices: Array, indptr: Array, right: Array, out: Array, width: Width
) -> None:
    for i in range(len(out)):
        total = load_row(out, i, width)
        for entry in range(np.uint64(indptr[i]), np.uint64(indptr[i + 1])):
            total = add_scaled(total, load_row(right, indices[entry], width), data[entry])
        store_row(out, i, total)


def sparse_dense_matmul(X: CSR, right: Array) -> Array:
    """Return ``X @ right`` in float32; vectorised, and several times faster than SciPy's."""
    check_sizes(X.shape[1], len(right))
    if right.shape[1] > _MAX_ROW_SIZE:
        return np.hstack([sparse_dense_matmul(X, block) for block in _split_columns(right)])
    padded, out = pad_rows(right), allocate_rows(X.shape[0], right.shape[1])
    width = get_width(padded)
    map_csr_rows(
        lambda rows, indptr: _matmul_csr(X.data, X.indices, indptr, padded, out[rows], width), X
    )
    return out[:, : right.shape[1]]


def _split_columns(matrix: Array) -> list[Array]:
    return np.hsplit(matrix, range(_MAX_ROW_SIZE, matrix.shape[1], _MAX_ROW_SIZE))


@compile_kernel()
def _sum_groups(
    data: Array, indices: Array, indptr: Array, rows: Array, labels: Array, out: Array
) -> None:
    for i in rows:
        row = out[labels[i]]
        for entry in range(np.uint64(indptr[i]), np.uint64(indptr[i + 1])):
            row[np.uint32(indices[entry])] += data[entry]


def compute_group_sums(X: CSR, labels: Array, n_groups: int) -> Array:
    """Return the groups x genes sums of the rows of ``X``; ``labels`` are below ``n_groups``."""
    if len(labels) != X.shape[0] or labels.max(initial=0) >= n_groups:
        raise ValueError(f"Expected {X.shape[0]} labels below {n_groups}, one for each cell.")
    out, labels = np.zeros((n_groups, X.shape[1])), labels.astype(np.int64)
    # In this order, a group's sums stay in the processor's cache, and belong to one task.
    order = np.argsort(labels, kind="stable")
    offsets = np.append(0, np.searchsorted(labels[order], np.arange(n_groups), side="right"))

    def sum_groups(groups: slice) -> None:
        rows = order[offsets[groups.start] : offsets[groups.stop]]
        _sum_groups(X.data, X.indices, X.indptr, rows, labels, out)

    map_row_slices(sum_groups, n_groups, X.nnz)
    return out


@compile_kernel()
def _scale_entries(
    data: Array,
    indices: Array,
    indptr: Array,
    row_factors: Array,
    column_factors: Array,
    out: Array,
) -> None:
    for i in range(len(row_factors)):
        factor = row_factors[i]
        for entry in range(np.uint64(indptr[i]), np.uint64(indptr[i + 1])):
            out[entry] = data[entry] * factor * column_factors[np.uint32(indices[entry])]


def scale_entries(X: CSR, row_factors: Array, column_factors: Array) -> CSR:
    """Multiply each entry by the factors of its row and of its column, into a new matrix."""
    check_sizes(X.shape[0], len(row_factors))
    check_sizes(X.shape[1], len(column_factors))
    row_factors, data = _cast_factors(row_factors, X.dtype), np.empty_like(X.data)
    column_factors = _cast_factors(column_factors, X.dtype)
    map_csr_rows(
        lambda rows, indptr: _scale_entries(
            X.data, X.indices, indptr, row_factors[rows], column_factors, data
        ),
        X,
    )
    return replace_data(X, data)


def _cast_factors(factors: Array, dtype: np.dtype) -> Array:
    return np.asarray(np.minimum(factors, np.finfo(dtype).max), dtype)


def scale_rows(X: Matrix, factors: Array) -> Matrix:
    """Multiply each row of a CSR or dense matrix by its factor, into a new matrix."""
    if sp.issparse(X):
        return scale_entries(X, factors, np.ones(X.shape[1]))
    return X * _cast_factors(factors, X.dtype)[:, None]


def to_fractions(X: Matrix) -> Matrix:
    """Return ``X`` with each row divided by its total."""
    return scale_rows(X, safe_divide(1, compute_row_totals(X)))


@compile_kernel()
def _clip_entries(data: Array, indices: Array, indptr: Array, bounds: Array, out: Array) -> None:
    for entry in range(np.uint64(indptr[0]), np.uint64(indptr[-1])):
        out[entry] = min(data[entry], bounds[np.uint32(indices[entry])])


def clip_columns(X: CSR, upper_bounds: Array) -> CSR:
    """Return ``X`` with each column's values limited to its bound."""
    check_sizes(X.shape[1], len(upper_bounds))
    data = np.empty_like(X.data)
    map_csr_rows(lambda _, indptr: _clip_entries(X.data, X.indices, indptr, upper_bounds, data), X)
    return replace_data(X, data)


def compute_pooled_profile(counts: CSR, weight: Array | None = None) -> Array:
    """Return the genes' fractions of all molecules, with half a molecule added to each gene."""
    totals = compute_gene_means(counts, weight) * counts.shape[0] + 0.5
    return np.asarray(totals / totals.sum())


@compile_kernel()
def _matmul_transposed_csr(
    data: Array, indices: Array, indptr: Array, right: Array, out: Array, width: Width
) -> None:
    for i in range(len(right)):
        row = load_row(right, i, width)
        for entry in range(np.uint64(indptr[i]), np.uint64(indptr[i + 1])):
            j = indices[entry]
            store_row(out, j, add_scaled(load_row(out, j, width), row, data[entry]))


def sparse_transpose_matmul(X: CSR, right: Array) -> Array:
    """Return ``X.T @ right`` in float32, without converting ``X`` to CSC."""
    check_sizes(X.shape[0], len(right))
    if right.shape[1] > _MAX_ROW_SIZE:
        return np.hstack([sparse_transpose_matmul(X, block) for block in _split_columns(right)])
    padded = pad_rows(right)

    def multiply_slice(rows: slice, indptr: Array) -> Array:
        out = allocate_rows(X.shape[1], right.shape[1])
        _matmul_transposed_csr(X.data, X.indices, indptr, padded[rows], out, get_width(out))
        return out

    return np.asarray(sum(map_csr_rows(multiply_slice, X)))[:, : right.shape[1]]


@compile_kernel()
def _mark_zeros(indices: Array, indptr: Array, genes: Array, mask: Array) -> None:
    for i in range(len(mask)):
        for j in range(len(genes)):
            mask[i, j] = genes[j]
        for entry in range(np.uint64(indptr[i]), np.uint64(indptr[i + 1])):
            mask[i, np.uint32(indices[entry])] = False


def mask_zeros(X: CSR, genes: Array) -> Array:
    """Return the dense mask of the zeros of a canonical ``X``, in the genes of a boolean mask."""
    check_sizes(X.shape[1], len(genes))
    mask = np.empty(X.shape, bool)
    map_csr_rows(lambda rows, indptr: _mark_zeros(X.indices, indptr, genes, mask[rows]), X)
    return mask


@compile_kernel()
def _match_entries(
    data: Array, indices: Array, indptr: Array, columns: Array, row_ends: Array, out: Array
) -> None:
    for i in range(len(indptr) - 1):
        entry = indptr[i]
        for target in range(row_ends[i], row_ends[i + 1]):
            while entry < indptr[i + 1] and indices[entry] < columns[target]:
                entry += 1
            if entry < indptr[i + 1] and indices[entry] == columns[target]:
                out[target] = data[entry]


@compile_kernel()
def _gather_entries(dense: Array, indices: Array, indptr: Array, out: Array) -> None:
    for i in range(len(dense)):
        for entry in range(np.uint64(indptr[i]), np.uint64(indptr[i + 1])):
            out[entry] = dense[i, np.uint32(indices[entry])]


def take_entries(values: Matrix, pattern: CSR) -> Array:
    """Return ``values`` at the stored entries of ``pattern``; a CSR matrix must be canonical.

    SciPy's indexing can scan an entire row for each entry.
    """
    if not sp.issparse(values):
        check_sizes(len(values), pattern.shape[0])
        check_sizes(values.shape[1], pattern.shape[1])
        out = np.empty(pattern.nnz, values.dtype)
        map_csr_rows(
            lambda rows, indptr: _gather_entries(values[rows], pattern.indices, indptr, out),
            pattern,
        )
        return out
    out = np.zeros(pattern.nnz, values.dtype)
    _match_entries(values.data, values.indices, values.indptr, pattern.indices, pattern.indptr, out)
    return out


def reduce_rows(function: np.ufunc, X: CSR, values: Array) -> Array:
    """Reduce the ``values`` of each row's entries; an empty row gives 0."""
    result, is_nonempty = np.zeros(X.shape[0], values.dtype), np.diff(X.indptr) > 0
    result[is_nonempty] = function.reduceat(values, X.indptr[:-1][is_nonempty])
    return result
