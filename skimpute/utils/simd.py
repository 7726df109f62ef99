"""Vector operations on the rows of thin float32 matrices, for use inside numba kernels.

A sparse product does one such operation per stored entry. On rows of 32 to 64 values, the alias
checks and remainder loops of LLVM's auto-vectoriser cost more than the arithmetic, so these
intrinsics emit the vector instructions directly. LLVM lowers them to what the processor has.
All matrices must come from `pad_rows`, with equal widths; indices are not checked.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import intrinsic

from skimpute.utils.typing import Array

#: float32 values per vector: one cache line, and one AVX-512 register.
VECTOR_SIZE = 16
_VECTOR, _INDEX = ir.VectorType(ir.FloatType(), VECTOR_SIZE), ir.IntType(32)
_MATRIX = types.Array(types.float32, 2, "C")
_FUSED = ("contract",)


def allocate_rows(n_rows: int, n_columns: int) -> Array:
    """Return float32 zeros whose rows are padded to a multiple of the vector size, and aligned."""
    width = -(-n_columns // VECTOR_SIZE) * VECTOR_SIZE
    buffer = np.zeros(n_rows * width + VECTOR_SIZE, np.float32)
    start = -(buffer.ctypes.data // buffer.itemsize) % VECTOR_SIZE
    return buffer[start : start + n_rows * width].reshape(n_rows, width)


def pad_rows(matrix: Array) -> Array:
    """Return a copy of ``matrix`` in the layout of `allocate_rows`."""
    padded = allocate_rows(*matrix.shape)
    padded[:, : matrix.shape[1]] = matrix
    return padded


class _Row:
    """Emits the instructions that address one row of a matrix."""

    def __init__(self, context: Any, builder: Any, matrix: Any, index: Any) -> None:
        array, self._builder = context.make_array(_MATRIX)(context, builder, matrix), builder
        self._width = builder.extract_value(array.shape, 1)
        self._start = builder.gep(array.data, [builder.mul(index, self._width)])

    def loop_over_vectors(self) -> Any:
        integer = self._width.type
        return cgutils.for_range_slice(self._builder, integer(0), self._width, integer(VECTOR_SIZE))

    def get_pointer(self, column: Any) -> Any:
        return self._builder.bitcast(self._builder.gep(self._start, [column]), _VECTOR.as_pointer())

    def load(self, column: Any) -> Any:
        return self._builder.load(self.get_pointer(column), align=4)


def _select_lanes(builder: Any, vector: Any, lanes: list[int]) -> Any:
    return builder.shuffle_vector(vector, vector, ir.VectorType(_INDEX, len(lanes))(lanes))


def _accumulate_product(builder: Any, pointer: Any, first: Any, second: Any) -> None:
    product = builder.fmul(first, second, flags=_FUSED)
    total = builder.fadd(builder.load(pointer, align=4), product, flags=_FUSED)
    builder.store(total, pointer, align=4)


@intrinsic
def add_scaled_row(_: Any, out: Any, i: Any, matrix: Any, j: Any, scale: Any) -> Any:
    """``out[i] += matrix[j] * scale``."""

    def generate(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        target, source = (_Row(context, builder, *arguments[k : k + 2]) for k in (0, 2))
        scalar = builder.insert_element(_VECTOR(None), arguments[4], _INDEX(0))
        scales = _select_lanes(builder, scalar, [0] * VECTOR_SIZE)
        with target.loop_over_vectors() as (column, _):
            _accumulate_product(builder, target.get_pointer(column), source.load(column), scales)
        return context.get_dummy_value()

    return types.void(_MATRIX, types.intp, _MATRIX, types.intp, types.float32), generate


@intrinsic
def dot_rows(_: Any, first: Any, i: Any, second: Any, j: Any) -> Any:
    """``first[i] @ second[j]``."""

    def generate(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        left, right = (_Row(context, builder, *arguments[k : k + 2]) for k in (0, 2))
        accumulator = cgutils.alloca_once_value(builder, _VECTOR(None))
        with left.loop_over_vectors() as (column, _):
            _accumulate_product(builder, accumulator, left.load(column), right.load(column))
        sums = builder.load(accumulator)
        while (half := sums.type.count // 2) > 0:
            halves = (list(range(start, start + half)) for start in (0, half))
            sums = builder.fadd(*(_select_lanes(builder, sums, lanes) for lanes in halves))
        return builder.extract_element(sums, _INDEX(0))

    return types.float32(_MATRIX, types.intp, _MATRIX, types.intp), generate
