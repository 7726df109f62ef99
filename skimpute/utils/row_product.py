"""Wide matrices whose rows are weighted sums of the rows of a few tables.

One kernel evaluates all terms on a tile of columns while it is in registers, where a BLAS call for
each term would pass over the whole result. A row's values also depend on no other row.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from skimpute.utils.conversion import to_dense
from skimpute.utils.jit import check_sizes, compile_kernel
from skimpute.utils.simd import (
    add_scaled,
    allocate_rows,
    clip_row,
    get_width,
    load_row,
    load_segment,
    multiply_rows,
    store_row,
    store_segment,
)
from skimpute.utils.typing import Array

#: The kernel holds two rows of this many columns in eight AVX2 registers.
_TILE_SIZE = 32
_TILE_WIDTH = get_width(allocate_rows(0, _TILE_SIZE))
#: The kernel is compiled for each length of a tuple, so the tables are padded to a multiple of
#: this.
_TABLE_MULTIPLE = 8
_ADD, _ADD_CLIPPED, _MULTIPLY = range(3)
#: The packed tile has a row of zeros, two rows of the result, the floors, and the table rows in
#: use.
_ZEROS, _FIRST_RESULT, _FIRST_FLOOR = 0, 1, 3


class RowTerm(NamedTuple):
    """``np.maximum(sum(weights[:, k, None] * table[indices[:, k]] for k), floor) * scale``."""

    table: Array
    weights: Array
    #: ``None`` is all rows of ``table``, for the matrix product ``weights @ table``.
    indices: Array | None = None
    #: By column. ``scale`` must not be negative.
    floor: Array | None = None
    scale: Array | None = None
    #: Whether the term multiplies the terms before it. Otherwise it is added to them.
    is_factor: bool = False

    def evaluate(self) -> Array:
        """Return the values of this term alone."""
        return RowProduct([self]).evaluate()


class _Layout(NamedTuple):
    """For each term: its operation, ranges of table rows and of weights, floor and scale."""

    operations: Array
    has_indices: Array
    row_offsets: Array
    weight_offsets: Array
    floors: Array
    scales: Array


@compile_kernel(inline="always")
def _apply_term(previous: Any, value: Any, operation: int, floor: Any) -> Any:
    if operation == _MULTIPLY:
        return multiply_rows(previous, value)
    return add_scaled(previous, clip_row(value, floor), np.float32(1))


@compile_kernel(inline="always")
def _evaluate_two_rows(
    layout: _Layout, indices: Array, weights: Array, packed: Array, rows: tuple[int, int]
) -> None:
    """Apply all terms to the result rows of ``packed``. Both share each load of a table."""
    operations, weight_offsets = layout.operations, layout.weight_offsets
    i, j = rows
    a = load_row(packed, _FIRST_RESULT, _TILE_WIDTH)
    b = load_row(packed, _FIRST_RESULT + 1, _TILE_WIDTH)
    for term in range(len(operations)):
        operation = operations[term]
        if operation != _ADD:
            store_row(packed, _FIRST_RESULT, a)
            store_row(packed, _FIRST_RESULT + 1, b)
            a = b = load_row(packed, _ZEROS, _TILE_WIDTH)
        entries = range(weight_offsets[term], weight_offsets[term + 1])
        if layout.has_indices[term]:
            for n in entries:
                a = add_scaled(a, load_row(packed, indices[i, n], _TILE_WIDTH), weights[i, n])
                b = add_scaled(b, load_row(packed, indices[j, n], _TILE_WIDTH), weights[j, n])
        else:
            for n in entries:
                row = load_row(packed, indices[0, n], _TILE_WIDTH)
                a = add_scaled(a, row, weights[i, n])
                b = add_scaled(b, row, weights[j, n])
        if operation != _ADD:
            floor = load_row(packed, _FIRST_FLOOR + term, _TILE_WIDTH)
            a = _apply_term(load_row(packed, _FIRST_RESULT, _TILE_WIDTH), a, operation, floor)
            b = _apply_term(load_row(packed, _FIRST_RESULT + 1, _TILE_WIDTH), b, operation, floor)
    store_row(packed, _FIRST_RESULT, a)
    store_row(packed, _FIRST_RESULT + 1, b)


@compile_kernel(fastmath={"contract"})
def _evaluate_tiles(
    tables: tuple[Array, ...],
    layout: _Layout,
    indices: Array,
    weights: Array,
    row_scales: Array,
    packed: Array,
    out: Array,
    has_initial: bool,
) -> None:
    operations, _, row_offsets, _, floors, scales = layout
    slots = np.zeros(row_offsets[-1], np.uint32)
    for index in indices.ravel():
        slots[index] = 1
    used = np.flatnonzero(slots)
    for k in range(len(used)):
        slots[used[k]] = _FIRST_FLOOR + len(operations) + k
    used_offsets, packed_indices = np.searchsorted(used, row_offsets), np.empty_like(indices)
    for i in range(len(indices)):
        for k in range(indices.shape[1]):
            packed_indices[i, k] = slots[indices[i, k]]
    zeros, last = load_row(packed, _ZEROS, _TILE_WIDTH), len(out) - 1
    for start in range(0, out.shape[1], _TILE_SIZE):
        for term in range(len(operations)):
            table, scale = tables[term], load_segment(scales, term, start, _TILE_WIDTH)
            floor = load_segment(floors, term, start, _TILE_WIDTH)
            store_row(packed, _FIRST_FLOOR + term, multiply_rows(floor, scale))
            for index in used[used_offsets[term] : used_offsets[term + 1]]:
                row = load_segment(table, index - row_offsets[term], start, _TILE_WIDTH)
                store_row(packed, slots[index], multiply_rows(row, scale))
        for i in range(0, len(out), 2):
            rows = i, min(i + 1, last)
            for k in range(2):
                row = load_segment(out, rows[k], start, _TILE_WIDTH) if has_initial else zeros
                store_row(packed, _FIRST_RESULT + k, row)
            _evaluate_two_rows(layout, packed_indices, weights, packed, rows)
            for k in range(2):
                row = load_row(packed, _FIRST_RESULT + k, _TILE_WIDTH)
                store_segment(out, rows[k], start, add_scaled(zeros, row, row_scales[rows[k]]))


class RowProduct:
    """The sum of some `RowTerm`, in float32, with each row multiplied by its ``row_scales``."""

    def __init__(self, terms: Sequence[RowTerm], row_scales: Array | None = None) -> None:
        n_rows, n_columns = len(terms[0].weights), terms[0].table.shape[1]
        tables = tuple(np.require(term.table, np.float32, ["C", "W"]) for term in terms)
        self._tables = tables + tables[:1] * (-len(tables) % _TABLE_MULTIPLE)
        self._layout = _Layout(
            np.array([_get_operation(term) for term in terms]),
            np.array([term.indices is not None for term in terms]),
            np.cumsum([0, *map(len, tables)]),
            np.cumsum([0, *(term.weights.shape[1] for term in terms)], dtype=np.uint64),
            _stack_vectors([term.floor for term in terms], 0, n_columns),
            _stack_vectors([term.scale for term in terms], 1, n_columns),
        )
        self._indices = np.hstack(
            [
                _check_indices(term) + offset
                for term, offset in zip(terms, self._layout.row_offsets, strict=False)
            ]
        ).astype(np.uint32, order="C")
        self._weights = to_dense(np.hstack([term.weights for term in terms]))
        self._row_scales = to_dense(np.ones(n_rows) if row_scales is None else row_scales)
        check_sizes(n_columns, *(table.shape[1] for table in tables))
        check_sizes(n_rows, len(self._row_scales))

    def evaluate(self, rows: slice = slice(None), initial: Array | None = None) -> Array:
        """Return some ``rows``. The terms are applied to the float32 ``initial`` in place."""
        indices, layout = self._indices[rows], self._layout
        shape = len(indices), layout.scales.shape[1]
        out = np.empty(shape, np.float32) if initial is None else initial
        if out.shape != shape:
            raise ValueError(f"initial has the shape {out.shape}; expected {shape}.")
        n_packed = _FIRST_FLOOR + len(layout.operations) + min(layout.row_offsets[-1], indices.size)
        _evaluate_tiles(
            self._tables,
            layout,
            indices,
            self._weights[rows],
            self._row_scales[rows],
            allocate_rows(n_packed, _TILE_SIZE),
            out,
            initial is not None,
        )
        return out


def _get_operation(term: RowTerm) -> int:
    return _MULTIPLY if term.is_factor else _ADD if term.floor is None else _ADD_CLIPPED


def _stack_vectors(vectors: list[Array | None], default: float, size: int) -> Array:
    out = np.empty((len(vectors), size), np.float32)
    for row, vector in zip(out, vectors, strict=True):
        row[:] = default if vector is None else vector
    return out


def _check_indices(term: RowTerm) -> Array:
    """Return the term's indices, which the kernel does not check."""
    n_rows, indices = len(term.table), term.indices
    if indices is None:
        check_sizes(n_rows, term.weights.shape[1])
        return np.broadcast_to(np.arange(n_rows), term.weights.shape)
    if indices.shape != term.weights.shape or ((indices < 0) | (indices >= n_rows)).any():
        raise ValueError(f"Expected one weight for each index, and indices below {n_rows}.")
    return indices
