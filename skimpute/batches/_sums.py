"""The streamed pass that sums observed and expected counts by batch and cell cluster.

A cell's count is clipped at `SPIKE_OFFSET` plus `SPIKE_SLOPE` times its expectation ``m``, and
both are weighted by ``1 / (1 + m / 4)``. That bounds what any one cell adds to a sum.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.cluster.hierarchy import fcluster, linkage

from skimpute.batches._labels import BatchLabels, is_nested, is_numeric_column
from skimpute.preprocessing import SPIKE_OFFSET, SPIKE_SLOPE
from skimpute.utils import (
    CSR,
    Array,
    ChunkedMatrix,
    check_sizes,
    compile_kernel,
    compute_gene_means,
    encode_sparse_one_hot,
    get_available_memory,
    get_row_arrays,
    select_spaced_indices,
    to_dense,
)

#: The most clusters in which batch effects are estimated separately.
_MAX_CLUSTERS = 32
#: The mean number of cells per level and cluster below which clusters are merged.
_MIN_CELLS_PER_ENTRY = 40
#: Bounds levels x clusters of one column, unless it has more levels than this.
_MAX_TABLE_ROWS = 768
#: The same for a column of samples, whose attributes share its sums.
_MAX_SHARED_ROWS = 3072
#: A numeric covariate is tested between halves, which fits a trend, and then for curvature.
_NUMERIC_BINS = (2, 6)
#: The negative binomial size for which the weights are optimal.
_WEIGHT_SIZE = np.float32(4)
#: Two tables of sums, and as many of factors and working copies, in float32.
_BYTES_PER_ENTRY = 16
#: Dask chunks whose sums are in memory at once.
_MAX_PENDING_CHUNKS = 32
_N_PILOT_CELLS = 300

#: Maps a chunk to the modelled genes' counts, their expectations, and cluster labels.
Predictor = Callable[[CSR], tuple[CSR, Array, Array]]


class Term(NamedTuple):
    """A column, at the resolution at which it is tested."""

    column: int
    #: The tested level of each code, and each code's quantile if the column is numeric.
    level_map: Array
    quantiles: Array | None
    #: The finest column within whose levels this one is constant; it may be this one.
    root: int

    @property
    def n_levels(self) -> int:
        """The number of tested levels."""
        return int(self.level_map.max()) + 1


@dataclass
class LevelSums:
    """The sums of one `Term`, by level and by merged cluster."""

    term: Term
    cluster_map: Array
    #: The nodes of the cluster tree by merged label, with the root first.
    nodes: Array
    #: Shape (n_levels, n_merged_clusters, n_genes).
    observed: Array
    expected: Array
    #: Each cell's index in the first two axes, flattened.
    entries: Array
    #: Shape (4, n_merged_clusters, n_genes): the sums of observed squared, observed times expected,
    #: and expected squared, and the largest observed value.
    moments: Array


def _count_clusters(n_cells: int, n_levels: int) -> int:
    limit = min(n_cells // _MIN_CELLS_PER_ENTRY, _MAX_TABLE_ROWS) // n_levels
    return int(np.clip(limit, 1, _MAX_CLUSTERS))


def list_terms(batch: BatchLabels) -> list[Term]:
    """Return the terms of all columns, those with the fewest levels first."""
    terms, finest = [], list[int]()
    for column in sorted(range(len(batch.levels)), key=lambda index: -len(batch.levels[index])):
        levels, codes = batch.levels[column], batch.codes[:, column]
        root = next((other for other in finest if is_nested(codes, batch.codes[:, other])), column)
        if not is_numeric_column(levels):
            finest += [column] * (root == column)
            terms.append(Term(column, np.arange(len(levels)), None, root))
            continue
        sizes = np.bincount(codes, minlength=len(levels))
        quantiles = (np.cumsum(sizes) - sizes / 2) / sizes.sum()
        for n_bins in _NUMERIC_BINS:
            bins = np.minimum(quantiles * n_bins, n_bins - 1).astype(int)
            terms.append(Term(column, np.unique(bins, return_inverse=True)[1], quantiles, root))
    return sorted(terms, key=lambda term: (term.n_levels, term.column))


def _iter_accumulated_terms(terms: list[Term], n_cells: int) -> Iterator[tuple[Term, int]]:
    """Yield the terms that are summed over the cells, with the clusters that they need."""
    for term in (term for term in terms if term.root == term.column):
        attributes = [other for other in terms if other.root == term.column != other.column]
        n_clusters = max(_count_clusters(n_cells, other.n_levels) for other in [term, *attributes])
        yield term, max(min(n_clusters, _MAX_SHARED_ROWS // term.n_levels), 1)


def check_batch_memory(batch: BatchLabels, n_genes: int) -> None:
    """Raise if the sums for ``batch`` would not fit in memory."""
    terms = list(_iter_accumulated_terms(list_terms(batch), len(batch.codes)))
    sizes = [term.n_levels for term, _ in terms]
    n_rows = sum(term.n_levels * n_clusters for term, n_clusters in terms)
    required_bytes = n_rows * n_genes * _BYTES_PER_ENTRY
    if required_bytes > (available_bytes := get_available_memory()):
        raise MemoryError(
            f"The batch factors for {sum(sizes):,} levels and {n_genes:,} genes need "
            f"{required_bytes / 1e9:,.1f} GB, and {available_bytes / 1e9:,.1f} GB of memory are "
            f"free. "
            "Name fewer columns in batch_key."
        )


def _cut_tree(coordinates: Array, n_clusters: int) -> tuple[Array, Array]:
    """Return the merged label of each cluster, and the nodes of the Ward tree above the cut."""
    if min(n_clusters, len(coordinates)) < 2:
        return np.zeros(len(coordinates), int), np.ones((1, 1), bool)
    tree = linkage(coordinates, "ward")
    cuts = [fcluster(tree, k, "maxclust") for k in range(1, min(n_clusters, len(coordinates)) + 1)]
    _, representatives, labels = np.unique(cuts[-1], return_index=True, return_inverse=True)
    nodes = [cut[representatives] == label for cut in cuts for label in np.unique(cut)]
    return labels, np.unique(nodes, axis=0)[::-1]


@compile_kernel(error_model="numpy", fastmath=True)
def _accumulate_rows(
    counts: tuple[Array, Array, Array],
    expected: Array,
    scale: Array,
    entries: Array,
    clusters: Array,
    sums: Array,
    moments: Array,
) -> None:
    data, indices, indptr = counts
    for i in range(len(expected)):
        row, row_sums, squares = expected[i], sums[1, entries[i]], moments[2, clusters[i]]
        for j in range(len(row)):
            m = row[j] * scale[j]
            weighted = m * _WEIGHT_SIZE / (_WEIGHT_SIZE + m)
            row_sums[j] += weighted
            squares[j] += weighted * weighted
        for entry in range(indptr[i], indptr[i + 1]):
            j = indices[entry]
            m = row[j] * scale[j]
            weight = _WEIGHT_SIZE / (_WEIGHT_SIZE + m)
            value = weight * min(data[entry], SPIKE_OFFSET + SPIKE_SLOPE * m)
            sums[0, entries[i], j] += value
            moments[0, clusters[i], j] += value * value
            moments[1, clusters[i], j] += value * weight * m
            moments[3, clusters[i], j] = max(moments[3, clusters[i], j], value)


@compile_kernel()
def _add_to_rows(table: Array, rows: Array, values: Array) -> None:
    for i in range(len(rows)):
        target, source = table[rows[i]], values[i]
        for j in range(len(target)):
            target[j] += source[j]


def estimate_gene_scale(matrix: ChunkedMatrix, predict: Predictor) -> Array:
    """Return each gene's observed over expected counts in a few rows.

    A smoother of log values underestimates counts, and the clipping assumes that they agree.
    """
    counts, expected, _ = predict(
        matrix.take(select_spaced_indices(matrix.shape[0], _N_PILOT_CELLS))
    )
    observed = compute_gene_means(counts) * counts.shape[0]
    return to_dense((observed + 1) / (expected.sum(axis=0) + 1))


def accumulate_level_sums(
    matrix: ChunkedMatrix,
    batch: BatchLabels,
    terms: list[Term],
    predict: Predictor,
    scale: Array,
    coordinates: Array,
    chunk_size: int,
) -> list[LevelSums]:
    """Sum the ``terms`` that are their own root over all rows of ``matrix``.

    The expectations are multiplied by ``scale``, and ``coordinates`` has one point per cluster.
    """
    tables = []
    for term, n_clusters in _iter_accumulated_terms(terms, matrix.shape[0]):
        cluster_map, nodes = _cut_tree(coordinates, n_clusters)
        observed, expected = np.zeros((2, term.n_levels, nodes.shape[1], len(scale)), np.float32)
        entries = term.level_map[batch.codes[:, term.column]] * nodes.shape[1]
        moments = np.zeros((4, *observed.shape[1:]))
        tables.append(LevelSums(term, cluster_map, nodes, observed, expected, entries, moments))
    # The cuts are nested.
    finest = max((table.cluster_map for table in tables), key=np.max)
    representatives = np.unique(finest, return_index=True)[1]
    merged_labels = np.array([table.cluster_map[representatives] for table in tables])
    offsets = np.array([table.entries for table in tables])

    def sum_chunk(chunk: CSR, rows: slice) -> tuple[Array, Array, Array, Array]:
        counts, expected, clusters = predict(chunk)
        check_sizes(counts.shape[1], expected.shape[1], len(scale))
        clusters = finest[clusters]
        entries = offsets[:, rows] + merged_labels[:, clusters]
        used, inverse = np.unique(entries, axis=1, return_inverse=True)
        sums = np.zeros((2, used.shape[1], len(scale)), np.float32)
        moments = np.zeros((4, len(representatives), len(scale)), np.float32)
        _accumulate_rows(
            get_row_arrays(counts), expected, scale, inverse.ravel(), clusters, sums, moments
        )
        return entries, used, sums, moments

    all_entries, total = [], np.zeros((4, len(representatives), len(scale)))
    for entries, used, sums, moments in matrix.map(
        sum_chunk, chunk_size, None, max_pending=_MAX_PENDING_CHUNKS
    ):
        for table, rows in zip(tables, used, strict=True):
            for target, values in zip((table.observed, table.expected), sums, strict=True):
                _add_to_rows(target.reshape(-1, len(scale)), rows.copy(), values)
        all_entries.append(entries)
        total[:3] += moments[:3]
        np.maximum(total[3], moments[3], out=total[3])
    for table, entries, labels in zip(tables, np.hstack(all_entries), merged_labels, strict=True):
        table.entries, table.moments = entries, _merge_moments(total, labels)
    return tables


def _merge_moments(moments: Array, labels: Array) -> Array:
    members = [moments[:, labels == label] for label in range(labels.max() + 1)]
    return np.stack(
        [[*member[:3].sum(axis=1), member[3].max(axis=0)] for member in members], axis=1
    )


def merge_sums(sums: LevelSums, term: Term, batch: BatchLabels, coordinates: Array) -> LevelSums:
    """Return the sums of ``term`` from those of its root, in the clusters that its levels allow."""
    n_levels, n_clusters, n_genes = sums.observed.shape
    n_merged = min(_count_clusters(len(batch.codes), term.n_levels), n_clusters)
    if sums.term is term and n_merged == n_clusters:
        return sums
    cluster_map, nodes = _cut_tree(coordinates, n_merged)
    labels = cluster_map[np.unique(sums.cluster_map, return_index=True)[1]]
    entries = term.level_map[batch.codes[:, term.column]] * nodes.shape[1]
    entries += labels[sums.entries % n_clusters]
    targets = np.zeros(n_levels * n_clusters, int)
    targets[sums.entries] = entries
    members = encode_sparse_one_hot(targets, term.n_levels * nodes.shape[1]).T.tocsr()
    observed, expected = (
        (members @ table.reshape(-1, n_genes)).reshape(term.n_levels, -1, n_genes)
        for table in (sums.observed, sums.expected)
    )
    moments = _merge_moments(sums.moments, labels)
    return LevelSums(term, cluster_map, nodes, observed, expected, entries, moments)
