"""Row lookup, independent of the chunk size: exact nearest neighbours, and content hashes."""

from typing import NamedTuple

import numpy as np
from sklearn.utils import gen_batches

from skimpute.utils.conversion import get_row_arrays, replace_data, to_csr
from skimpute.utils.jit import check_sizes, compile_kernel
from skimpute.utils.parallel import get_thread_count, map_in_threads, map_row_slices
from skimpute.utils.state import register_state
from skimpute.utils.typing import CSR, Array, Matrix

_QUERIES_PER_TASK = 512


@compile_kernel(fastmath={"contract"})
def _search_neighbors(
    queries: Array, transposed: Array, reference_hashes: Array, query_hashes: Array, k: int
) -> tuple[Array, Array]:
    indices = np.full((len(queries), k), -1, np.int32)
    best_squares = np.full((len(queries), k), np.inf, np.float32)
    # Tiles of the reference stay in the first-level cache while all queries pass over them.
    for start in range(0, transposed.shape[1], 256):
        tile = np.ascontiguousarray(transposed[:, start : start + 256])
        squares = np.empty(tile.shape[1], np.float32)
        for i in range(len(queries)):
            squares[:] = 0
            for d in range(0, len(tile), 4):
                a, b, c, e = queries[i, d], queries[i, d + 1], queries[i, d + 2], queries[i, d + 3]
                for j in range(len(squares)):
                    squares[j] += ((tile[d, j] - a) ** 2 + (tile[d + 1, j] - b) ** 2) + (
                        (tile[d + 2, j] - c) ** 2 + (tile[d + 3, j] - e) ** 2
                    )
            bound = best_squares[i, k - 1]
            for j in range(len(squares)):
                if squares[j] < bound and reference_hashes[start + j] != query_hashes[i]:
                    rank = k - 1
                    while rank > 0 and best_squares[i, rank - 1] > squares[j]:
                        best_squares[i, rank] = best_squares[i, rank - 1]
                        indices[i, rank] = indices[i, rank - 1]
                        rank -= 1
                    best_squares[i, rank], indices[i, rank] = squares[j], start + j
                    bound = best_squares[i, k - 1]
    return indices, np.sqrt(best_squares)


def find_nearest_neighbors(
    queries: Array,
    reference: Array,
    k: int,
    exclude: tuple[Array, Array] | None = None,
    n_jobs: int | None = 1,
) -> tuple[Array, Array]:
    """Return the indices and distances of each query's ``k`` nearest reference points.

    ``exclude`` holds the hashes of the queries and of the reference: a point is never
    the neighbour of its equal. Indices are -1 where too few points are left.

    A BLAS product would round differently as the number of queries changes, and a near tie
    would then give one cell different neighbours in different chunks.
    """
    query_hashes, reference_hashes = exclude or (
        np.zeros(len(queries), np.uint64),
        np.ones(len(reference), np.uint64),
    )
    check_sizes(queries.shape[1], reference.shape[1])
    check_sizes(len(queries), len(query_hashes))
    check_sizes(len(reference), len(reference_hashes))
    if min(k, len(reference)) < 1:
        raise ValueError(f"Cannot search {k} neighbours among {len(reference)} points.")
    # The kernel takes four dimensions at a time.
    n_dimensions, k = queries.shape[1], min(k, len(reference))
    padded = np.zeros((len(queries), n_dimensions + -n_dimensions % 4), np.float32)
    transposed = np.zeros((padded.shape[1], len(reference)), np.float32)
    padded[:, :n_dimensions], transposed[:n_dimensions] = queries, reference.T

    def search_rows(rows: slice) -> tuple[Array, Array]:
        return _search_neighbors(padded[rows], transposed, reference_hashes, query_hashes[rows], k)

    if get_thread_count(n_jobs) == 1:
        return search_rows(slice(None))
    results = map_in_threads(search_rows, gen_batches(len(queries), _QUERIES_PER_TASK), n_jobs)
    indices, distances = map(np.vstack, zip(*results, strict=True))
    return indices, distances


@compile_kernel()
def _hash_rows(bits: Array, indices: Array, indptr: Array) -> Array:
    out = np.zeros(len(indptr) - 1, np.uint64)
    for i in range(len(out)):
        total = np.uint64(0)
        for entry in range(np.uint64(indptr[i]), np.uint64(indptr[i + 1])):
            z = (np.uint64(indices[entry]) << np.uint64(32)) | np.uint64(bits[entry])
            z = (z ^ (z >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
            z = (z ^ (z >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
            total += z ^ (z >> np.uint64(31))
        out[i] = total
    return out


def hash_rows(X: Matrix) -> Array:
    """Return a 64-bit number per row, equal for rows whose float32 values are equal."""
    X = to_csr(X)
    bits = replace_data(X, np.ascontiguousarray(X.data).view(np.uint32))
    return np.concatenate(
        map_row_slices(lambda rows: _hash_rows(*get_row_arrays(bits, rows)), X.shape[0], X.nnz)
    )


def lookup_row_hashes(known_hashes: Array, queries: Array) -> Array:
    """Return the index of each query among the known hashes, or -1."""
    order = np.argsort(known_hashes, kind="stable")
    indices = order[
        np.minimum(np.searchsorted(known_hashes[order], queries), len(known_hashes) - 1)
    ]
    return np.where(known_hashes[indices] == queries, indices, -1)


@register_state(
    "neighbor_index",
    {"points": "rows _", "hashes": "rows"},
    describe_training_data=lambda index: (
        "" if index.hashes is None else "the coordinates and counts of single cells"
    ),
)
class NeighborIndex(NamedTuple):
    """Reference points. Those of single cells have ``hashes``, so that no cell finds itself."""

    points: Array
    hashes: Array | None = None

    def search(self, points: Array, counts: CSR, k: int) -> tuple[Array, Array]:
        """Return the result of `find_nearest_neighbors` for cells with these ``counts``."""
        exclude = None if self.hashes is None else (hash_rows(counts), self.hashes)
        return find_nearest_neighbors(points, self.points, k, exclude, None)


def compute_majority_vote(votes: Array) -> Array:
    """Return the most frequent label in each row of ``votes``; ties go to the first column."""
    support = (votes[:, :, None] == votes[:, None, :]).sum(axis=2)
    return np.asarray(votes[np.arange(len(votes)), support.argmax(axis=1)])
