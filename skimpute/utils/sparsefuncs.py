"""Row, column and group reductions of CSR matrices.

Whatever is computed per row here depends on that row alone, to the last bit, so
that a cell gets the same result in any chunk of rows.
"""

from collections.abc import Callable
from functools import partial, reduce
from operator import iadd
from typing import NamedTuple

import numpy as np
import scipy.sparse as sp
from sklearn.utils import gen_batches

from skimpute.utils.conversion import get_row_arrays, replace_data, slice_rows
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
#: Dense entries that stay in the processor's cache.
_STEP_ENTRIES = 2**20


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
            len(data),
            cost=1 / 8,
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


def compute_gene_means(X: CSR, weight: Array | None = None) -> Array:
    """Return the ``mean`` of `compute_gene_moments` alone."""
    return compute_gene_moments(X, weight).mean


def compute_gene_moments(X: CSR, weight: Array | None = None) -> GeneMoments:
    """Return the genes' moments, given cell weights of mean 1."""
    n_cells = X.shape[0]
    weight = np.ones(n_cells) if weight is None else weight
    check_sizes(n_cells, len(weight))
    sums = map_row_slices(
        lambda rows: _sum_powers(*get_row_arrays(X, rows), weight[rows], X.shape[1]), n_cells, X.nnz
    )
    detected, total, squares, _ = np.sum(sums, axis=0).T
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


def _map_column_blocks(function: Callable[[Array], Array], right: Array) -> Array:
    """Return the joined results of ``function`` for blocks of columns, padded by `pad_rows`."""
    blocks = np.hsplit(right, range(_MAX_ROW_SIZE, right.shape[1], _MAX_ROW_SIZE))
    results = [function(pad_rows(block))[:, : block.shape[1]] for block in blocks]
    return results[0] if len(results) == 1 else np.hstack(results)


def sparse_dense_matmul(X: CSR, right: Array) -> Array:
    """Return ``X @ right`` in float32; vectorised, and several times faster than SciPy's."""
    check_sizes(X.shape[1], len(right))

    def multiply_block(block: Array) -> Array:
        out, width = allocate_rows(X.shape[0], block.shape[1]), get_width(block)
        map_row_slices(
            lambda rows: _matmul_csr(*get_row_arrays(X, rows), block, out[rows], width),
            len(out),
            X.nnz,
        )
        return out

    return _map_column_blocks(multiply_block, right)


def compute_group_sums(X: CSR, labels: Array, n_groups: int) -> Array:
    """Return the groups x genes sums of the rows of ``X``; ``labels`` are below ``n_groups``."""
    if len(labels) != X.shape[0] or labels.max(initial=0) >= n_groups:
        raise ValueError(f"Expected {X.shape[0]} labels below {n_groups}, one for each cell.")
    order = np.argsort(labels, kind="stable")
    rows = X[order]
    # The rows of a group become one row with repeated columns, which toarray sums.
    indptr = rows.indptr[np.searchsorted(labels[order], np.arange(n_groups + 1))]
    merged = sp.csr_matrix((rows.data.astype(float), rows.indices, indptr), (n_groups, X.shape[1]))
    return np.asarray(merged.toarray())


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
    map_row_slices(
        lambda rows: _scale_entries(
            *get_row_arrays(X, rows), row_factors[rows], column_factors, data
        ),
        X.shape[0],
        X.nnz,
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
    return replace_data(X, np.minimum(X.data, upper_bounds.take(X.indices)))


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

    def multiply_slice(block: Array, rows: slice) -> Array:
        out = allocate_rows(X.shape[1], block.shape[1])
        _matmul_transposed_csr(*get_row_arrays(X, rows), block[rows], out, get_width(out))
        return out

    def multiply_block(block: Array) -> Array:
        return reduce(iadd, map_row_slices(partial(multiply_slice, block), len(block), X.nnz))

    return _map_column_blocks(multiply_block, right)


def mask_zeros(X: CSR, genes: Array) -> Array:
    """Return the dense mask of the zeros of a canonical ``X``, in the genes of a boolean mask."""
    is_stored = replace_data(X, np.ones(X.nnz, bool)).toarray()
    return np.asarray(np.less(is_stored, genes, out=is_stored))


def take_entries(values: Matrix, pattern: CSR) -> Array:
    """Return ``values`` at the stored entries of ``pattern``."""
    check_sizes(values.shape[1], pattern.shape[1])
    if sp.issparse(values):
        # SciPy's indexing can scan an entire row for each entry.
        steps = gen_batches(pattern.shape[0], max(_STEP_ENTRIES // pattern.shape[1], 1))
        return np.concatenate(
            [take_entries(slice_rows(values, s).toarray(), slice_rows(pattern, s)) for s in steps]
        )
    offsets = np.repeat(np.arange(len(values)) * values.shape[1], np.diff(pattern.indptr))
    return np.asarray(values.take(offsets + pattern.indices))


def reduce_rows(function: np.ufunc, X: CSR, values: Array) -> Array:
    """Reduce the ``values`` of each row's entries; an empty row gives 0."""
    result, is_nonempty = np.zeros(X.shape[0], values.dtype), np.diff(X.indptr) > 0
    result[is_nonempty] = function.reduceat(values, X.indptr[:-1][is_nonempty])
    return result
