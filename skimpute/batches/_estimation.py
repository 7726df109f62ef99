"""Estimation of batch factors: one term per column, applied where the raw counts support it."""

import numpy as np
from scipy.interpolate import make_interp_spline

from skimpute.batches._factors import BatchFactors, FactorTerm
from skimpute.batches._labels import BatchLabels
from skimpute.batches._sums import LevelSums, Predictor, accumulate_level_sums, estimate_gene_scale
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
    chunk_size: int,
    *,
    relative: bool = True,
) -> BatchFactors:
    """Compare each level's counts with those from ``predict``, in one pass over all rows.

    Columns are fitted in turn, the one with the fewest levels first. If ``relative``, only
    differences between levels count; otherwise differences from the expected counts do.
    """
    scale = (
        estimate_gene_scale(matrix, predict)
        if relative
        else np.ones(predict(matrix.take(np.arange(1)))[0].shape[1], np.float32)
    )
    tables = accumulate_level_sums(matrix, batch, predict, scale, coordinates, chunk_size)
    totals, terms, active = matrix.summarize().totals, [], tables
    for _ in range(_N_ROUNDS):
        tested, active = active, []
        for table in tested:
            result = LevelTest(table, relative=relative).fit_factors(_GLOBAL_LEVEL / len(tables))
            if result is None:
                continue
            active.append(table)
            genes, values = result
            by_code = (
                values
                if table.quantiles is None
                else _interpolate_bins(table, table.quantiles, values)
            )
            _update_expected(tables, table, genes, by_code, batch.codes[:, table.column], totals)
            padded = np.pad(by_code, ((0, 1), (0, 0), (0, 0)), constant_values=1)
            terms.append(FactorTerm(table.column, table.cluster_map, genes, to_dense(padded)))
    return BatchFactors(batch.levels, terms)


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
    rates = rates[source.level_map].reshape(-1, len(genes))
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
