"""Per-gene shapes of the gamma prior, shrunk towards those of similar genes."""

import numpy as np
from scipy.special import xlogy

from skimpute.utils import (
    CSR,
    Array,
    compile_kernel,
    compute_gene_moments,
    encode_sparse_one_hot,
    safe_divide,
    sparse_transpose_matmul,
    take_entries,
)

#: The grid of gamma shapes. A small shape gives the cell's own count a large weight.
SHAPES = (2.0 ** np.arange(-6, 9)).astype(np.float32)
_MAX_LEVELS = 12
#: Quantiles of the variance-to-mean ratio that divide each level; most variable genes are few.
_VARIABILITY_QUANTILES = (0.3, 0.6, 0.8, 0.93)
#: Held-out molecules per level, so that each stratum's weights rest on thousands of them.
_MOLECULES_PER_LEVEL = 30_000
#: Levels are equal in ``mean ** 0.6``, between equal numbers of genes (0) and of molecules (1).
_LEVEL_EXPONENT = 0.6
_N_EM_ROUNDS = 20
_TILE_GENES = 256


def stratify_genes(level: Array, variability: Array | None, n_molecules: float) -> Array:
    """Return consecutive strata by ``level``, and within a level by ``variability``."""
    n_levels = int(np.clip(n_molecules // _MOLECULES_PER_LEVEL, 1, _MAX_LEVELS))
    order = np.argsort(level, kind="stable")
    cumulative = np.cumsum(level[order] ** _LEVEL_EXPONENT)
    levels = np.minimum(safe_divide(cumulative, cumulative[-1]) * n_levels, n_levels - 1).astype(
        int
    )
    strata = np.zeros(len(level), int)
    for index in np.unique(levels):
        genes = order[levels == index]
        strata[genes] = index * (len(_VARIABILITY_QUANTILES) + 1)
        if variability is not None and n_levels > 1:
            strata[genes] += np.digitize(
                variability[genes], np.quantile(variability[genes], _VARIABILITY_QUANTILES)
            )
    return np.unique(strata, return_inverse=True)[1]


@compile_kernel(error_model="numpy", fastmath=True)
def _sum_posterior_means(prior: Array, counts: Array) -> Array:
    out = np.zeros((len(SHAPES), prior.shape[1]), np.float32)
    # The sums of a tile of genes stay in the first-level cache.
    for start in range(0, prior.shape[1], _TILE_GENES):
        genes = slice(start, start + _TILE_GENES)
        for i in range(len(prior)):
            m, x = prior[i, genes], counts[i, genes]
            for s in range(len(SHAPES)):
                a, total = SHAPES[s], out[s, genes]
                for j in range(len(m)):
                    total[j] += m[j] * ((a + x[j]) / (a + m[j]))
    return out


def compute_log_likelihood(prior: Array, counts: Array, held_out: CSR, odds: float) -> Array:
    """Return the Poisson log-likelihood of ``held_out`` after the update, by shape and gene.

    ``odds`` is the expected ratio of held-out molecules to ``counts``.
    """
    m, x, shapes = take_entries(prior, held_out), take_entries(counts, held_out), SHAPES[:, None]
    # NumPy vectorises the logarithm, and numba does not.
    logs = np.log(m * ((shapes + x) / (shapes + m)) + np.float32(1e-9))
    entries = encode_sparse_one_hot(held_out.indices, prior.shape[1], held_out.data)
    expected = _sum_posterior_means(prior, counts)
    return np.asarray(sparse_transpose_matmul(entries, logs.T).T - np.float32(odds) * expected)


@compile_kernel(error_model="numpy", fastmath=True)
def _fit_shape_priors(likelihood: Array, labels: Array, prior: Array) -> Array:
    """Return each label's prior over the grid, by EM from ``prior``."""
    for _ in range(_N_EM_ROUNDS):
        previous, prior = prior, np.zeros_like(prior)
        for gene in range(len(labels)):
            label, evidence = labels[gene], 0.0
            for s in range(len(SHAPES)):
                evidence += likelihood[gene, s] * previous[label, s]
            for s in range(len(SHAPES)):
                prior[label, s] += likelihood[gene, s] * previous[label, s] / evidence
        for row in prior:
            row += 0.1
            row /= row.sum()
    return prior


def shrink_shapes(log_likelihood: Array, strata: Array) -> Array:
    """Return each gene's shape, from its log-likelihood on the grid `SHAPES`.

    The prior over the grid is fitted by EM, first to all genes and from there to each stratum. With
    a fixed number of rounds, a stratum with little information stays near the overall prior.
    """
    likelihood = np.ascontiguousarray(np.exp(log_likelihood - log_likelihood.max(axis=0)).T + 1e-30)
    prior = np.full(len(SHAPES), 1 / len(SHAPES))
    for labels in (np.zeros_like(strata), strata):
        prior = _fit_shape_priors(likelihood, labels, np.tile(prior, (labels.max() + 1, 1)))
    posterior = likelihood * prior[strata]
    return np.asarray(np.exp(posterior @ np.log(SHAPES) / posterior.sum(axis=1)))


def fit_pooled_shapes(X: CSR, totals: Array) -> Array:
    """Return each gene's shape when its expected count is proportional to ``totals``.

    The number of pairs of molecules within a cell has the expectation ``(1 + 1 / shape)`` times
    that of Poisson counts. It is treated as quasi-Poisson.
    """
    _, mean, variance = compute_gene_moments(X)
    n_cells, fractions = X.shape[0], safe_divide(mean, totals.mean())
    pairs = np.maximum((n_cells - 1) * variance + n_cells * (mean**2 - mean), 0) / 2
    # Squaring an estimated fraction inflates it by its own variance.
    squares = fractions**2 * np.maximum(1 - safe_divide(1, n_cells * mean), 0)
    expected = squares * (totals**2).sum() / 2 * (1 + 1 / SHAPES[:, None]) + 1e-12
    relative_variance = 1 + 3 * safe_divide(mean, SHAPES[:, None])
    log_likelihood = (
        pairs * np.log(expected) - expected - xlogy(pairs, pairs) + pairs
    ) / relative_variance
    return shrink_shapes(log_likelihood, stratify_genes(mean, None, totals.sum()))
