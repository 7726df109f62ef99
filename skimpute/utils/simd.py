"""Rows of thin float32 matrices as vector values, for use inside numba kernels.

A sparse product does one row operation per stored entry. On rows of 32 to 64 values, the alias
checks and remainder loops of LLVM's auto-vectoriser cost more than the arithmetic. A `_Row` instead
stays in registers, and LLVM lowers its operations to the instructions that the processor has.
The matrices of `load_row` and `store_row` must come from `pad_rows`. Indices are not checked.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba.core import types
from numba.extending import intrinsic, models, register_model

from skimpute.utils.typing import Array

#: float32 values per vector: one cache line, and one AVX-512 register.
_VECTOR_SIZE = 16
_INDEX = ir.IntType(32)
_MATRIX = types.Array(types.float32, 2, "C")
_FUSED = ("contract",)

#: One item per vector of a row. A tuple's length is part of its type, so the compiler knows it.
Width = tuple[int, ...]


def allocate_rows(n_rows: int, n_columns: int) -> Array:
    """Return float32 zeros whose rows are padded to a multiple of the vector size, and aligned."""
    width = max(-(-n_columns // _VECTOR_SIZE), 1) * _VECTOR_SIZE
    buffer = np.zeros(n_rows * width + _VECTOR_SIZE, np.float32)
    start = -(buffer.ctypes.data // buffer.itemsize) % _VECTOR_SIZE
    return buffer[start : start + n_rows * width].reshape(n_rows, width)


def pad_rows(matrix: Array) -> Array:
    """Return a copy of ``matrix`` in the layout of `allocate_rows`."""
    padded = allocate_rows(*matrix.shape)
    padded[:, : matrix.shape[1]] = matrix
    return padded


def get_width(*matrices: Array) -> Width:
    """Return the common width of padded ``matrices``, for `load_row`."""
    widths = [matrix.shape[1] for matrix in matrices]
    if len(set(widths)) > 1 or widths[0] % _VECTOR_SIZE:
        raise ValueError(f"Expected equal widths that {_VECTOR_SIZE} divides; got {widths}.")
    return (0,) * (widths[0] // _VECTOR_SIZE)


class _Row(types.Type):
    """The numba type of a row of ``size`` values."""

    def __init__(self, size: int) -> None:
        self.size = size
        super().__init__(f"skimpute_row({size})")


@register_model(_Row)
class _RowModel(models.PrimitiveModel):
    def __init__(self, manager: Any, row: _Row) -> None:
        super().__init__(manager, row, ir.VectorType(ir.FloatType(), row.size))


def _get_pointer(context: Any, builder: Any, arguments: Any, row: _Row) -> Any:
    matrix, index = arguments[:2]
    data = context.make_array(_MATRIX)(context, builder, matrix).data
    start = builder.gep(data, [builder.mul(index, index.type(row.size))])
    return builder.bitcast(start, context.get_value_type(row).as_pointer())


def _select_lanes(builder: Any, vector: Any, lanes: list[int]) -> Any:
    return builder.shuffle_vector(vector, vector, ir.VectorType(_INDEX, len(lanes))(lanes))


@intrinsic
def load_row(_: Any, matrix: Any, index: Any, width: Any) -> Any:
    """``matrix[index]``."""
    row = _Row(_VECTOR_SIZE * len(width))

    def generate(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        return builder.load(_get_pointer(context, builder, arguments, row), align=4)

    return row(_MATRIX, types.intp, width), generate


@intrinsic
def store_row(_: Any, matrix: Any, index: Any, row: Any) -> Any:
    """``matrix[index] = row``."""

    def generate(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        builder.store(arguments[2], _get_pointer(context, builder, arguments, row), align=4)
        return context.get_dummy_value()

    return types.void(_MATRIX, types.intp, row), generate


@intrinsic
def add_scaled(_: Any, total: Any, row: Any, scale: Any) -> Any:
    """``total + row * scale``."""

    def generate(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        scalar = builder.insert_element(arguments[1].type(None), arguments[2], _INDEX(0))
        scales = _select_lanes(builder, scalar, [0] * row.size)
        product = builder.fmul(arguments[1], scales, flags=_FUSED)
        return builder.fadd(arguments[0], product, flags=_FUSED)

    return row(row, row, types.float32), generate


@intrinsic
def dot_rows(_: Any, first: Any, second: Any) -> Any:
    """``first @ second``."""

    def generate(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        sums: Any = None
        for start in range(0, first.size, _VECTOR_SIZE // 2):
            lanes = list(range(start, start + _VECTOR_SIZE // 2))
            product = builder.fmul(
                *(_select_lanes(builder, a, lanes) for a in arguments), flags=_FUSED
            )
            sums = product if sums is None else builder.fadd(sums, product, flags=_FUSED)
        while (half := sums.type.count // 2) > 0:
            halves = (list(range(start, start + half)) for start in (0, half))
            sums = builder.fadd(*(_select_lanes(builder, sums, lanes) for lanes in halves))
        return builder.extract_element(sums, _INDEX(0))

    return types.float32(first, first), generate
