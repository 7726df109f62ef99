"""Estimation of batch factors: one term per column, applied where the raw counts support it."""

from collections.abc import Iterable, Mapping
from functools import cache

import numpy as np
from scipy.interpolate import make_interp_spline

from skimpute.batches._attributes import iter_effective_attributes
from skimpute.batches._factors import BatchFactors, FactorTerm
from skimpute.batches._labels import BatchLabels
from skimpute.batches._sums import (
    LevelSums,
    Predictor,
    accumulate_level_sums,
    estimate_gene_scale,
    list_terms,
    merge_sums,
)
from skimpute.batches._targets import find_targets
from skimpute.batches._tests import LevelTest
from skimpute.utils import (
    Array,
    ChunkedMatrix,
    encode_sparse_one_hot,
    sparse_dense_matmul,
    to_dense,
)

#: The probability that columns of random labels get any factor, at most.
_GLOBAL_LEVEL = 0.01
#: Each round gives a gene one set of clusters with factors of its own, in each column.
_N_ROUNDS = 3


def estimate_batch_factors(
    matrix: ChunkedMatrix,
    batch: BatchLabels,
    predict: Predictor,
    coordinates: Array,
    gene_indices: Mapping[str, int],
    chunk_size: int,
    *,
    relative: bool = True,
) -> BatchFactors:
    """Compare each level's counts with those from ``predict``, in one pass over all rows.

    First each level is tested in the genes that it is named after, by ``gene_indices``. Then the
    columns are fitted in turn, the one with the fewest levels first. Attributes of samples come
    last, and only if they explain what the samples' own factors leave. If ``relative``, only
    differences between levels count; otherwise differences from the expected counts do.
    """
    scale = estimate_gene_scale(matrix, predict)
    scale = scale if relative else np.ones_like(scale)
    terms = list_terms(batch)
    shared = accumulate_level_sums(matrix, batch, terms, predict, scale, coordinates, chunk_size)

    totals, factors, tables = matrix.summarize().totals, [], list(shared)
    level, is_unadjusted = _GLOBAL_LEVEL / len(shared), np.ones(len(scale), bool)

    @cache
    def get_sums(index: int) -> LevelSums:
        roots = [sums for sums in shared if sums.term.column == terms[index].root]
        root = next((sums for sums in roots if sums.term is terms[index]), roots[0])
        if (sums := merge_sums(root, terms[index], batch, coordinates)) is not root:
            tables.append(sums)
        return sums

    def add_factors(table: LevelSums, result: tuple[Array, Array] | None) -> bool:
        if result is None:
            return False
        (genes, values), (column, _, quantiles, _) = result, table.term
        is_unadjusted[genes] = False
        by_code = values if quantiles is None else _interpolate_bins(table, quantiles, values)
        _update_expected(tables, table, genes, by_code, batch.codes[:, column], totals)
        padded = np.pad(by_code, ((0, 1), (0, 0), (0, 0)), constant_values=1)
        factors.append(FactorTerm(column, table.cluster_map, genes, to_dense(padded)))
        return True

    def fit_terms(indices: Iterable[int]) -> None:
        active = list(map(get_sums, indices))
        for _ in range(_N_ROUNDS):
            active = [
                table
                for table in active
                if add_factors(
                    table, LevelTest(table, is_unadjusted, relative=relative).fit_factors(level)
                )
            ]

    for index, term in enumerate(terms if relative else ()):
        if term.quantiles is None and len(
            targets := find_targets(batch.levels[term.column], gene_indices)
        ):
            test = LevelTest(get_sums(index), is_unadjusted, relative=True)
            add_factors(test.sums, test.fit_target_factors(targets, level))
    fit_terms(index for index, term in enumerate(terms) if term.root == term.column)
    fit_terms(
        sorted(index for sums in shared for index in iter_effective_attributes(terms, sums, batch))
    )
    return BatchFactors(batch.levels, factors)


def _interpolate_bins(table: LevelSums, quantiles: Array, values: Array) -> Array:
    """Return the factors of each quantile, log-linear between the middles of the tested bins."""
    sizes = np.bincount(table.entries // values.shape[1], minlength=len(values))
    middles = ((np.cumsum(sizes) - sizes / 2) / sizes.sum())[sizes > 0]
    # Beyond the outer middles the line is extended, by at most twofold.
    logs = np.log(values[sizes > 0])
    line = make_interp_spline(middles, logs, k=1)(quantiles)
    return to_dense(
        np.exp(np.clip(line, logs.min(axis=0) - np.log(2), logs.max(axis=0) + np.log(2)))
    )


def _update_expected(
    tables: list[LevelSums],
    source: LevelSums,
    genes: Array,
    values: Array,
    codes: Array,
    totals: Array,
) -> None:
    """Multiply each table's expected sums by the mean of the factors ``values`` over their cells.

    Within a level and cluster of ``source``, a cell's expectation is taken to follow its total.
    """
    n_clusters = values.shape[1]
    n_entries = len(source.expected) * n_clusters
    rates = source.expected.take(genes, axis=2) / to_dense(
        np.bincount(source.entries, totals, n_entries) + 1e-9
    ).reshape(-1, n_clusters, 1)
    rates = rates[source.term.level_map].reshape(-1, len(genes))
    cells = encode_sparse_one_hot(
        codes * n_clusters + source.entries % n_clusters, len(rates), to_dense(totals)
    )
    scaled = rates * values.reshape(rates.shape)
    for table in tables:
        shape = table.expected.shape[:2]
        overlap = (encode_sparse_one_hot(table.entries, shape[0] * shape[1]).T @ cells).tocsr()
        before, after = (
            sparse_dense_matmul(overlap, array) + np.float32(1e-20) for array in (rates, scaled)
        )
        table.expected[:, :, genes] *= (after / before).reshape(*shape, -1)
