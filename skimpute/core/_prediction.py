"""One call of a fitted estimator on a matrix, in chunks and threads."""

import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np

from skimpute.batches import encode_batches
from skimpute.core._model import Layer
from skimpute.utils import CSR, Array, ChunkedMatrix, Estimator, Matrix, check_shape

T = TypeVar("T")

#: A matrix in memory gets a multiple of this many equal chunks, so that threads end together.
_CHUNK_MULTIPLE = 4


class Prediction:
    """Validates ``X`` and ``batch``, which is ``False`` for a method that takes none."""

    def __init__(self, estimator: Estimator, X: Matrix, batch: Any = False) -> None:
        self.matrix = ChunkedMatrix(check_shape(estimator, X, reset=False))
        self.model, self._estimator, self._codes = estimator.model_, estimator, None
        levels, terms = self.model.batch_factors
        if batch is None and terms:
            warnings.warn(
                f"{type(estimator).__name__} was fitted with batch, but none is given now, so the "
                "differences between batches are not restored.",
                stacklevel=3,
            )
        if batch is not None and batch is not False:
            if not levels:
                raise ValueError("batch was given, but fit had none. Pass batch to fit too.")
            self._codes = encode_batches(batch, self.matrix.shape[0], fitted=levels).codes

    def map(self, function: Callable[[CSR, slice, Any], T], layers: Sequence[Layer]) -> Iterator[T]:
        """Yield ``function(chunk, rows, result)`` for the `ChunkResult` of each chunk."""
        n_rows, chunk_size, estimator = self.matrix.shape[0], self.model.chunk_size, self._estimator
        if n_rows > chunk_size:
            n_chunks = _CHUNK_MULTIPLE * math.ceil(n_rows / chunk_size / _CHUNK_MULTIPLE)
            chunk_size = math.ceil(n_rows / n_chunks)

        def transform_chunk(chunk: CSR, rows: slice) -> T:
            codes = None if self._codes is None else self._codes[rows]
            return function(chunk, rows, self.model.transform_chunk(chunk, codes, layers))

        progress = type(estimator).__name__ if estimator.verbose else None
        return self.matrix.map(transform_chunk, chunk_size, estimator.n_jobs, progress)

    def get_annotation(self, name: str) -> Array:
        """Return one annotation of all rows."""
        return np.concatenate(list(self.map(lambda _, __, result: result.annotations[name], ())))
