"""Input that is read sequentially in chunks, and the reordering of those chunks by cell."""

import re
import warnings
from collections.abc import Callable, Iterator
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import scipy.sparse as sp

from skimpute.io._barcodes import get_barcode_batches
from skimpute.io._features import get_gene_indices
from skimpute.preprocessing import find_droplets, find_droplets_by_batch
from skimpute.utils import CSR, Array, compute_row_totals, take_columns

#: Stored values that are worked on at once.
_CHUNK_NNZ = 5 * 10**6
#: Barcodes with fewer features could all be droplets, whose cells come later in the file.
_MIN_CELL_FEATURES = 200


class ChunkedInput(NamedTuple):
    """A Cell Ranger or Matrix Market file whose counts have yet to be read."""

    obs: pd.DataFrame
    var: pd.DataFrame
    n_values: int
    #: Pairs of first row and matrix of all features. The matrices sum to the counts.
    chunks: Iterator[tuple[int, CSR]]
    #: Whether the file's name says that empty droplets were removed.
    is_declared_filtered: bool = False

    def is_filtered(self, chunk: CSR) -> bool:
        """Whether a chunk is typical of the file, and shows that every barcode is a cell."""
        totals = compute_row_totals(take_columns(chunk, get_gene_indices(self.var)))
        expected = self.n_values * len(totals) / len(self.obs)
        is_typical = expected / 2 < chunk.nnz < expected * 2
        is_deep = np.median(np.diff(chunk.indptr)) >= _MIN_CELL_FEATURES
        return bool(is_typical and is_deep and not find_droplets(totals).any())


def has_filtered_name(path: Path) -> bool:
    """Return whether a matrix file, or its directory, is named as a pipeline's filtered output."""
    # Cell Ranger 2 puts a directory per genome below filtered_gene_bc_matrices.
    parents = path.resolve().parents[:2] if ".mtx" in path.name.lower() else ()
    for name in (path.name, *(parent.name for parent in parents)):
        if match := re.search(r"(?<![a-z])(filtered|unfiltered|raw)(?![a-z])", name.lower()):
            return match[1] == "filtered"
    return False


def slice_by_nnz(row_sizes: Array) -> list[slice]:
    """Cut rows with these numbers of values into consecutive slices of a bounded number."""
    starts = np.unique(np.cumsum(row_sizes) // _CHUNK_NNZ, return_index=True)[1]
    return [slice(*edges) for edges in pairwise([*starts.tolist(), len(row_sizes)])]


class OrderedCells:
    """The cells of a `ChunkedInput`, without its empty droplets.

    Droplets show only when all totals are known, and values can come in any order. So each
    chunk is first passed to ``spill_chunk``, which returns something to slice its rows from later.
    """

    def __init__(
        self,
        path: Path,
        content: ChunkedInput,
        keep_droplets: bool,
        spill_chunk: Callable[[CSR], Any],
    ) -> None:
        n_barcodes, genes = len(content.obs), get_gene_indices(content.var)
        totals, self._row_nnz = np.zeros(n_barcodes), np.zeros(n_barcodes, np.int64)
        self._spilled, self.dtype = [], np.dtype(np.float32)
        for first_row, chunk in content.chunks:
            rows = slice(first_row, first_row + chunk.shape[0])
            totals[rows] += compute_row_totals(take_columns(chunk, genes))
            self._row_nnz[rows] += np.diff(chunk.indptr)
            self.dtype = np.promote_types(self.dtype, chunk.dtype)
            self._spilled.append((rows, spill_chunk(chunk)))
        self._is_cell = np.ones(n_barcodes, bool)
        if not (keep_droplets or content.is_declared_filtered):
            self._is_cell = ~find_droplets_by_batch(totals, get_barcode_batches(content.obs.index))
        self.obs, self.var = content.obs[self._is_cell], content.var
        self.shape = (len(self.obs), len(self.var))
        if len(self.obs) < n_barcodes:
            warnings.warn(
                f"{path} is unfiltered: {n_barcodes - len(self.obs):,} of its {n_barcodes:,} "
                "barcodes look like empty droplets and are left out. Cell Ranger's filtered matrix "
                "is better; --keep-droplets (in Python, keep_droplets=True) keeps them all.",
                stacklevel=4,
            )

    def iter_chunks(self) -> Iterator[CSR]:
        """Yield the counts as consecutive chunks of cells."""
        for row_slice in slice_by_nnz(self._row_nnz):
            if (is_cell := self._is_cell[row_slice]).any():
                chunk = self._gather_rows(row_slice)
                yield chunk if is_cell.all() else chunk[is_cell]

    def _gather_rows(self, row_slice: slice) -> CSR:
        pieces, shape = [], (row_slice.stop - row_slice.start, self.shape[1])
        for rows, chunk in self._spilled:
            start, stop = max(row_slice.start, rows.start), min(row_slice.stop, rows.stop)
            if start < stop:
                piece = chunk[start - rows.start : stop - rows.start]
                indptr = np.pad(
                    piece.indptr, (start - row_slice.start, row_slice.stop - stop), "edge"
                )
                pieces.append(sp.csr_matrix((piece.data, piece.indices, indptr), shape, self.dtype))
        # Adding in pairs keeps the time near linear when a file by genes gives many pieces.
        while len(pieces) > 1:
            pieces.append(pieces.pop(0) + pieces.pop(0))
        return pieces[0] if pieces else sp.csr_matrix(shape, dtype=self.dtype)
