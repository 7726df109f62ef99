"""Chunked row access to a count matrix, wherever it is stored."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Self, TypeVar

import numpy as np
import scipy.sparse as sp
from sklearn.utils import gen_batches
from tqdm import tqdm

from skimpute.utils.conversion import replace_data, slice_rows, take_columns, to_csr
from skimpute.utils.parallel import map_in_threads
from skimpute.utils.sparsefuncs import compute_row_totals, reduce_rows
from skimpute.utils.typing import CSR, Array
from skimpute.utils.validation import check_sparse_structure, check_values

T = TypeVar("T")

#: Dense entries per chunk; bounds the memory of one step.
_CHUNK_ENTRIES = 2**24
#: The largest integer up to which float32 is exact.
_FLOAT32_MAX_INTEGER = 2**24


class RowSummary(NamedTuple):
    """The sum and the maximum of each row."""

    totals: Array
    maxima: Array


def to_canonical_csr(X: Any) -> CSR:
    """Return ``X`` as canonical CSR, in a float dtype that represents its values exactly."""
    fits_float32 = X.dtype.itemsize <= 2 or X.dtype == np.float32
    if X.dtype.kind in "iu" and not fits_float32:
        values = X.data if sp.issparse(X) else X
        fits_float32 = values.max(initial=0) <= _FLOAT32_MAX_INTEGER
    return to_csr(X, np.float32 if fits_float32 else np.float64)


#: Maps a chunk with all stored columns, and its row indices, to counts.
Converter = Callable[[CSR, Array | range], CSR]


def prepare_chunk(
    stored: Any, rows: Array | range, columns: Array | None, converter: Converter | None
) -> CSR:
    """Return the ``columns`` of stored rows as validated CSR; ``rows`` locates errors."""
    if sp.issparse(stored):
        check_sparse_structure(stored)
    chunk = to_canonical_csr(stored)
    chunk = chunk if converter is None else converter(chunk, rows)
    chunk = chunk if columns is None else take_columns(chunk, columns)
    check_values(chunk, rows)
    return chunk


class ChunkedMatrix:
    """Read-only access to a cells x genes matrix, one validated CSR chunk of rows at a time.

    Parameters
    ----------
    source : array, sparse matrix or on-disk dataset
        Anything with ``shape`` and ``dtype`` that a slice or sorted row indices can index.
    chunk_size : int, optional
        Rows per chunk. No result depends on it.
    rows, columns : ndarray, optional
        The indices in ``source`` that this matrix exposes; ``rows`` is sorted.
    summary : RowSummary, optional
        The result of `summarize`, if it is already known.
    converter : callable, optional
        Applied to each stored chunk, such as to recover counts from normalised values.
    """

    #: Whether chunks are computed as Dask tasks.
    is_lazy = False

    def __init__(
        self,
        source: Any,
        chunk_size: int | None = None,
        rows: Array | None = None,
        columns: Array | None = None,
        summary: RowSummary | None = None,
        converter: Converter | None = None,
    ) -> None:
        if sp.issparse(source) and source.format != "csr":
            source = to_canonical_csr(source) if source.format == "coo" else source.tocsr()
        self.source, self.rows, self.columns = source, rows, columns
        self.chunk_size = chunk_size or max(_CHUNK_ENTRIES // max(source.shape[1], 1), 1)
        self.shape: tuple[int, int] = (
            source.shape[0] if rows is None else len(rows),
            source.shape[1] if columns is None else len(columns),
        )
        self._summary, self.converter = summary, converter

    @property
    def is_sparse(self) -> bool:
        """Whether the source is stored in a sparse format."""
        return hasattr(self.source, "format")

    def subset(self, rows: Array | None = None, columns: Array | None = None) -> Self:
        """Return a view of sorted ``rows`` and of ``columns``, given as indices in this matrix."""
        new_rows, new_columns, summary = self.rows, self.columns, self._summary
        if columns is not None and not np.array_equal(columns, np.arange(self.shape[1])):
            new_columns, summary = columns if self.columns is None else self.columns[columns], None
        if rows is not None and len(rows) < self.shape[0]:
            new_rows = rows if self.rows is None else self.rows[rows]
            summary = summary and RowSummary(*(field[rows] for field in summary))
        if new_rows is self.rows and new_columns is self.columns:
            return self
        return type(self)(
            self.source, self.chunk_size, new_rows, new_columns, summary, self.converter
        )

    def convert(self, converter: Converter) -> Self:
        """Return a view whose stored chunks pass through ``converter``."""
        return type(self)(self.source, self.chunk_size, self.rows, self.columns, None, converter)

    def read(self, index: slice | Array) -> CSR:
        """Return a slice of the rows, or the rows at sorted indices."""
        index = index if self.rows is None else self.rows[index]
        X = self.source
        if not isinstance(index, slice):
            return prepare_chunk(X[index], index, self.columns, self.converter)
        stored = slice_rows(X, index) if sp.issparse(X) else X[index]
        return prepare_chunk(stored, range(index.start, index.stop), self.columns, self.converter)

    def take(self, rows: Array) -> CSR:
        """Return the rows at sorted indices as one float32 CSR matrix."""
        if len(rows) == self.shape[0] and (
            sp.issparse(self.source) or len(rows) <= self.chunk_size
        ):
            return to_csr(self.read(slice(0, len(rows))))
        slices = gen_batches(len(rows), self.chunk_size)
        return to_csr(sp.vstack([to_csr(self.read(rows[s])) for s in slices], format="csr"))

    def map(
        self,
        function: Callable[[CSR, slice], T],
        chunk_size: int | None = None,
        n_jobs: int | None = 1,
        progress: str | None = None,
        max_pending: int | None = None,
    ) -> Iterator[T]:
        """Yield ``function(chunk, row_slice)`` in row order, with a bar titled ``progress``.

        ``max_pending`` bounds the results that a Dask computation holds; threads hold only a few.
        """
        slices = list(gen_batches(self.shape[0], chunk_size or self.chunk_size))
        results = map_in_threads(lambda rows: function(self.read(rows), rows), iter(slices), n_jobs)
        with tqdm(total=self.shape[0], desc=progress, unit=" cells", disable=not progress) as bar:
            for row_slice, result in zip(slices, results, strict=True):
                yield result
                bar.update(row_slice.stop - row_slice.start)

    def summarize(self) -> RowSummary:
        """Return the total and maximum of each row. The first call validates every value."""
        if self._summary is None:
            fields = zip(*self.map(_summarize_chunk, n_jobs=None), strict=True)
            self._summary = RowSummary(*map(np.concatenate, fields))
        return self._summary

    def get_exact_dtype(self) -> np.dtype:
        """Return the smallest float dtype that represents the stored values exactly."""
        dtype = np.dtype(self.source.dtype)
        if dtype.kind == "f":
            return np.dtype(np.float32 if dtype.itemsize <= 4 else np.float64)
        in_memory = sp.issparse(self.source) or isinstance(self.source, np.ndarray)
        values = self.source.data if sp.issparse(self.source) else self.source
        maximum = (values if in_memory else self.summarize().maxima).max(initial=0)
        return np.dtype(np.float32 if maximum <= _FLOAT32_MAX_INTEGER else np.float64)


def _summarize_chunk(chunk: CSR, _: slice) -> tuple[Array, Array]:
    maxima = reduce_rows(np.maximum, chunk, chunk.data).astype(np.float64)
    return compute_row_totals(chunk), maxima


def to_narrowest_csr(X: Any) -> CSR:
    """Return parsed numbers as canonical CSR, in float32 if that changes no value."""
    exact = to_canonical_csr(X)
    with np.errstate(over="ignore"):
        narrow = exact.data.astype(np.float32)
    return replace_data(exact, narrow) if (narrow == exact.data).all() else exact
