"""Row, column and group reductions of CSR matrices.

Whatever is computed per row here depends on that row alone, to the last bit, so
that a cell gets the same result in any chunk of rows.
"""

from typing import NamedTuple

import numpy as np
import scipy.sparse as sp

from skimpute.utils.conversion import map_csr_rows, replace_data
from skimpute.utils.extmath import safe_divide
from skimpute.utils.jit import check_sizes, compile_kernel
from skimpute.utils.simd import add_scaled_row, allocate_rows, pad_rows
from skimpute.utils.typing import CSR, Array, Matrix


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
        return _sum_rows(X.data, X.indptr.astype(np.int64))
    return _sum_rows(X.ravel(), np.arange(len(X) + 1) * X.shape[1])


class GeneMoments(NamedTuple):
    """Each gene's number of non-zero cells, mean and unbiased variance."""

    detected: Array
    mean: Array
    variance: Array


@compile_kernel()
def _sum_columns(data: Array, indices: Array, indptr: Array, weight: Array, cap: Array) -> Array:
    sums = np.zeros((len(cap), 3))
    for i in range(len(weight)):
        row_weight = weight[i]
        for entry in range(np.uint64(indptr[i]), np.uint64(indptr[i + 1])):
            j = np.uint32(indices[entry])
            value = min(np.float64(data[entry]), cap[j])
            sums[j, 0] += row_weight
            sums[j, 1] += row_weight * value
            sums[j, 2] += row_weight * value * value
    return sums


def compute_gene_moments(
    X: CSR, weight: Array | None = None, cap: Array | None = None
) -> GeneMoments:
    """Return the genes' moments, given cell weights of mean 1 and an upper bound per gene."""
    n_cells, n_genes = X.shape
    weight = np.ones(n_cells) if weight is None else weight
    cap = np.full(n_genes, np.inf) if cap is None else cap
    check_sizes(n_cells, len(weight))
    check_sizes(n_genes, len(cap))
    sums = map_csr_rows(
        lambda rows, indptr: _sum_columns(X.data, X.indices, indptr, weight[rows], cap), X
    )
    detected, total, squares = np.sum(sums, axis=0).T
    mean = total / max(n_cells, 1)
    squared_deviations = squares - total * mean
    # Remove the cancellation error of constant genes.
    squared_deviations[squared_deviations < 1e-10 * squares] = 0
    return GeneMoments(detected, mean, squared_deviations / max(n_cells - 1, 1))


@compile_kernel()
def _matmul_csr(data: Array, indices: Array, indptr: Array, right: Array, out: Array) -> None:
    for i in range(len(out)):
        for entry in range(np.uint64(indptr[i]), np.uint64(indptr[i + 1])):
            add_scaled_row(out, i, right, indices[entry], data[entry])


def sparse_dense_matmul(X: CSR, right: Array) -> Array:
    """Return ``X @ right`` in float32; vectorised, and several times faster than SciPy's."""
    check_sizes(X.shape[1], len(right))
    padded, out = pad_rows(right), allocate_rows(X.shape[0], right.shape[1])
    map_csr_rows(lambda rows, indptr: _matmul_csr(X.data, X.indices, indptr, padded, out[rows]), X)
    return out[:, : right.shape[1]]


@compile_kernel()
def _sum_groups(data: Array, indices: Array, indptr: Array, labels: Array, out: Array) -> None:
    for i in range(len(labels)):
        row = out[labels[i]]
        for entry in range(np.uint64(indptr[i]), np.uint64(indptr[i + 1])):
            row[np.uint32(indices[entry])] += data[entry]


def compute_group_sums(X: CSR, labels: Array, n_groups: int) -> Array:
    """Return the groups x genes sums of the rows of ``X``; ``labels`` are below ``n_groups``."""
    if len(labels) != X.shape[0] or labels.max(initial=0) >= n_groups:
        raise ValueError(f"Expected {X.shape[0]} labels below {n_groups}, one for each cell.")
    out = np.zeros((n_groups, X.shape[1]))
    _sum_groups(X.data, X.indices, X.indptr, labels.astype(np.int64), out)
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


def clip_columns(X: CSR, upper_bounds: Array) -> CSR:
    """Return ``X`` with each column's values limited to its bound."""
    data = np.empty_like(X.data)

    def clip_rows(_: slice, indptr: Array) -> None:
        entries = slice(indptr[0], indptr[-1])
        np.minimum(X.data[entries], upper_bounds.take(X.indices[entries]), out=data[entries])

    map_csr_rows(clip_rows, X)
    return replace_data(X, data)


def compute_pooled_profile(counts: CSR, weight: Array | None = None) -> Array:
    """Return the genes' fractions of all molecules, with half a molecule added to each gene."""
    totals = compute_gene_moments(counts, weight).mean * counts.shape[0] + 0.5
    return np.asarray(totals / totals.sum())


@compile_kernel()
def _matmul_transposed_csr(
    data: Array, indices: Array, indptr: Array, right: Array, out: Array
) -> None:
    for i in range(len(right)):
        for entry in range(np.uint64(indptr[i]), np.uint64(indptr[i + 1])):
            add_scaled_row(out, indices[entry], right, i, data[entry])


def sparse_transpose_matmul(X: CSR, right: Array) -> Array:
    """Return ``X.T @ right`` in float32, without converting ``X`` to CSC."""
    check_sizes(X.shape[0], len(right))
    padded = pad_rows(right)

    def multiply_rows(rows: slice, indptr: Array) -> Array:
        out = allocate_rows(X.shape[1], right.shape[1])
        _matmul_transposed_csr(X.data, X.indices, indptr, padded[rows], out)
        return out

    return np.asarray(sum(map_csr_rows(multiply_rows, X)))[:, : right.shape[1]]


@compile_kernel()
def _clear_entries(indices: Array, indptr: Array, mask: Array) -> None:
    for i in range(len(mask)):
        for entry in range(np.uint64(indptr[i]), np.uint64(indptr[i + 1])):
            mask[i, np.uint32(indices[entry])] = False


def mask_zeros(X: CSR, genes: Array) -> Array:
    """Return the dense mask of the zeros of a canonical ``X``, in the genes of a boolean mask."""
    check_sizes(X.shape[1], len(genes))
    mask = np.tile(genes, (X.shape[0], 1))
    _clear_entries(X.indices, X.indptr, mask)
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


def take_entries(values: Matrix, pattern: CSR) -> Array:
    """Return ``values`` at the stored entries of ``pattern``; a CSR matrix must be canonical.

    SciPy's indexing can scan an entire row for each entry.
    """
    if not sp.issparse(values):
        return np.asarray(values[pattern.tocoo().row, pattern.indices])
    out = np.zeros(pattern.nnz, values.dtype)
    _match_entries(values.data, values.indices, values.indptr, pattern.indices, pattern.indptr, out)
    return out


def reduce_rows(function: np.ufunc, X: CSR, values: Array) -> Array:
    """Reduce the ``values`` of each row's entries; an empty row gives 0."""
    result, is_nonempty = np.zeros(X.shape[0], values.dtype), np.diff(X.indptr) > 0
    result[is_nonempty] = function.reduceat(values, X.indptr[:-1][is_nonempty])
    return result
