"""The bounded sample of cells that every ``fit`` learns from."""

from functools import partial
from typing import NamedTuple

import numpy as np
import pandas as pd

from skimpute.utils.chunking import ChunkedMatrix
from skimpute.utils.clustering import find_centroids
from skimpute.utils.conversion import to_csr
from skimpute.utils.embedding import PearsonEmbedding
from skimpute.utils.extmath import safe_divide
from skimpute.utils.neighbors import find_nearest_neighbors
from skimpute.utils.random import draw_seed
from skimpute.utils.sparsefuncs import (
    compute_gene_moments,
    compute_row_totals,
    to_fractions,
)
from skimpute.utils.typing import CSR, Array

#: The fraction of the sample that is drawn uniformly; the rest goes to small strata.
_UNIFORM_FRACTION = 0.75
_MAX_STRATA = 64
_MAX_PILOT_CELLS = 4500


class Sample(NamedTuple):
    """Sampled counts, their row numbers, and weights of mean 1 that undo the sampling."""

    X: CSR
    indices: Array
    weight: Array


def draw_sample(
    matrix: ChunkedMatrix,
    max_cells: int,
    rng: np.random.Generator,
    min_depth: float = 0.0,
    batches: Array | None = None,
) -> Sample:
    """Return all non-empty cells, or ``max_cells`` of them with rare cell types oversampled.

    A uniform pilot sample defines strata. Every cell is put in one, and small strata are
    sampled more densely. Each cell has one random priority, so neither the chunk size nor
    the presence of empty cells changes the choice. Cells with less than ``min_depth`` times
    the median total of their batch are left out.
    """
    totals = matrix.summarize().totals
    if not totals.any():
        raise ValueError("X holds no counts: every entry is zero, so there is nothing to learn.")
    batches = np.zeros(len(totals), int) if batches is None else batches
    medians = pd.Series(totals).where(totals > 0).groupby(batches).transform("median")
    eligible = np.flatnonzero(totals > min_depth * medians.to_numpy())
    rng = np.random.default_rng(draw_seed(rng))
    if len(eligible) <= max_cells:
        return Sample(matrix.take(eligible), eligible, np.ones(len(eligible)))

    permutation = rng.permutation(eligible)
    n_uniform = max(int(_UNIFORM_FRACTION * max_cells), 1)
    strata = _stratify(
        matrix,
        matrix.take(np.sort(permutation[: min(n_uniform, _MAX_PILOT_CELLS)])),
        permutation,
        rng,
    )
    sizes = np.bincount(strata)
    quotas = _allocate_quotas(sizes, n_uniform, max_cells)
    by_stratum = np.argsort(strata, kind="stable")
    rank = np.arange(len(permutation)) - np.repeat(np.cumsum(sizes) - sizes, sizes)
    selected = by_stratum[rank < np.repeat(quotas, sizes)]
    selected = selected[np.argsort(permutation[selected])]
    weight = safe_divide(sizes, np.bincount(strata[selected], minlength=len(sizes)))[
        strata[selected]
    ]
    return Sample(matrix.take(permutation[selected]), permutation[selected], weight / weight.mean())


def _stratify(matrix: ChunkedMatrix, pilot: CSR, indices: Array, rng: np.random.Generator) -> Array:
    """Give each of ``indices`` the nearest pilot centroid, or a stratum for unusual cells."""
    embedding = PearsonEmbedding(pilot, 48, draw_seed(rng), n_genes=2000)
    points = embedding.transform(pilot)
    centroids = find_centroids(points, min(_MAX_STRATA, max(len(points) // 20, 1)), draw_seed(rng))
    n_centroids = len(centroids)
    _, mean, variance = compute_gene_moments(to_fractions(pilot))
    upper_bounds = (mean + 8 * np.sqrt(variance)).astype(np.float32)
    assign = partial(_assign_strata, embedding, centroids, upper_bounds)
    strata, novelty = np.hstack(list(matrix.map(assign, n_jobs=None)))[:, indices]
    # A cell type too rare to affect the pilot embedding still has counts far above the pilot's
    # range.
    is_large_stratum = np.bincount(strata)[strata] > len(indices) / (2 * n_centroids)
    for tier, level in enumerate(np.quantile(novelty[is_large_stratum], [0.99, 0.999])):
        strata[is_large_stratum & (novelty > level)] = n_centroids + tier
    return strata


def _assign_strata(
    embedding: PearsonEmbedding, centroids: Array, upper_bounds: Array, chunk: CSR, _: slice
) -> Array:
    chunk = to_csr(chunk)
    centroid = find_nearest_neighbors(embedding.transform(chunk), centroids, 1)[0][:, 0]
    entries = np.flatnonzero(chunk.data > 1)
    cell = np.repeat(np.arange(chunk.shape[0]), np.diff(np.searchsorted(entries, chunk.indptr)))
    is_extreme = (
        chunk.data[entries] - 1
        > upper_bounds[chunk.indices[entries]] * compute_row_totals(chunk)[cell]
    )
    return np.stack([centroid, np.bincount(cell[is_extreme], minlength=chunk.shape[0])])


def _allocate_quotas(sizes: Array, n_uniform: int, budget: int) -> Array:
    """Allocate ``n_uniform`` proportionally, and the rest of ``budget`` to the smallest strata."""
    quotas = sizes * n_uniform // sizes.sum()
    # Each further cell goes to the stratum with the lowest quota that has cells left.
    strata = np.repeat(np.arange(len(sizes)), np.minimum(sizes - quotas, budget))
    levels = quotas[strata] + np.arange(len(strata)) - np.searchsorted(strata, strata)
    extra = strata[np.argsort(levels, kind="stable")[: budget - quotas.sum()]]
    return np.asarray(quotas + np.bincount(extra, minlength=len(sizes)))


def sample_unbiased_mask(weight: Array, rng: np.random.Generator) -> Array:
    """Return a mask that subsamples a group's oversampled cells to their true fraction.

    A group that has only oversampled cells keeps all of them.
    """
    return rng.random(len(weight)) * np.quantile(weight, 0.75) <= weight


def sample_indices(n_items: int, max_size: int, rng: np.random.Generator) -> Array:
    """Return the sorted indices of all ``n_items`` items, or of ``max_size`` random ones."""
    return np.sort(rng.permutation(n_items)[:max_size])


def select_spaced_indices(n_items: int, max_size: int) -> Array:
    """Return at most ``max_size`` evenly spaced indices."""
    return np.unique(np.linspace(0, n_items - 1, min(max_size, n_items)).round().astype(int))
