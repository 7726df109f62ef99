"""Exact nearest-neighbour search whose result does not depend on the chunk size."""

import numpy as np
from sklearn.utils import gen_batches

from skimpute.utils.conversion import to_dense
from skimpute.utils.jit import compile_kernel
from skimpute.utils.parallel import map_in_threads
from skimpute.utils.typing import Array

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
    padding = ((0, 0), (0, -queries.shape[1] % 4))
    queries, reference = np.pad(queries, padding), np.pad(reference, padding)
    queries, transposed, k = to_dense(queries), to_dense(reference.T), min(k, len(reference))

    def search_rows(rows: slice) -> tuple[Array, Array]:
        return _search_neighbors(queries[rows], transposed, reference_hashes, query_hashes[rows], k)

    if n_jobs == 1:
        return search_rows(slice(None))
    results = map_in_threads(search_rows, gen_batches(len(queries), _QUERIES_PER_TASK), n_jobs)
    indices, distances = map(np.vstack, zip(*results, strict=True))
    return indices, distances
