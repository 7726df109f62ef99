"""Per-gene shapes of the gamma prior, shrunk towards those of similar genes."""

import numpy as np
import scipy.sparse as sp
from scipy.special import xlogy

from skimpute.utils import (
    CSR,
    Array,
    compile_kernel,
    compute_gene_moments,
    replace_data,
    safe_divide,
    to_dense,
)

#: The grid of gamma shapes. A small shape gives the cell's own count a large weight.
SHAPES = (2.0 ** np.arange(-6, 6)).astype(np.float32)
_MAX_LEVELS = 12
#: Quantiles of the variance-to-mean ratio that divide each level; most variable genes are few.
_VARIABILITY_QUANTILES = (0.3, 0.6, 0.8, 0.93)
#: Held-out molecules per level, so that each stratum's weights rest on hundreds of them.
_MOLECULES_PER_LEVEL = 5000
#: Levels are equal in ``mean ** 0.6``, between equal numbers of genes (0) and of molecules (1).
_LEVEL_EXPONENT = 0.6
_N_EM_ROUNDS = 20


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
def _add_log_likelihood(
    prior: Array,
    counts: Array,
    held_out: tuple[Array, Array, Array],
    odds: float,
    shapes: Array,
    out: Array,
) -> None:
    data, indices, indptr = held_out
    for i in range(len(prior)):
        m, x = prior[i], counts[i]
        for s in range(len(shapes)):
            a, total = shapes[s], out[s]
            for j in range(len(m)):
                total[j] -= odds * m[j] * ((a[j] + x[j]) / (a[j] + m[j]))
            for entry in range(indptr[i], indptr[i + 1]):
                j = indices[entry]
                total[j] += data[entry] * np.log(
                    m[j] * ((a[j] + x[j]) / (a[j] + m[j])) + np.float32(1e-9)
                )


def compute_log_likelihood(
    prior: Array, counts: Array, held_out: CSR, odds: float, shapes: Array
) -> Array:
    """Return the Poisson log-likelihood of ``held_out`` after the update, by shape and gene.

    ``shapes`` has one row per alternative, and ``odds`` is the expected ratio of held-out
    molecules to ``counts``.
    """
    shapes = to_dense(np.broadcast_to(shapes, (len(shapes), prior.shape[1])))
    out = np.zeros(shapes.shape, np.float32)
    arrays = (held_out.data, held_out.indices, held_out.indptr)
    _add_log_likelihood(prior, counts, arrays, np.float32(odds), shapes, out)
    return out


def shrink_shapes(log_likelihood: Array, strata: Array) -> Array:
    """Return each gene's shape, from its log-likelihood on the grid `SHAPES`.

    The prior over the grid is fitted by EM, first to all genes and from there to each stratum. With
    a fixed number of rounds, a stratum with little information stays near the overall prior.
    """
    likelihood = np.ascontiguousarray(np.exp(log_likelihood - log_likelihood.max(axis=0)).T + 1e-30)
    prior = np.full((1, len(SHAPES)), 1 / len(SHAPES))
    for labels in (np.zeros_like(strata), strata):
        members = sp.csr_matrix((np.ones(len(labels)), (labels, np.arange(len(labels)))))
        prior, sizes = np.repeat(prior, members.shape[0], axis=0), np.bincount(labels)[:, None]
        for _ in range(_N_EM_ROUNDS):
            gene_prior = prior.take(labels, axis=0)
            evidence = np.einsum("ij,ij->i", likelihood, gene_prior)
            posterior_sums = (
                replace_data(members, 1 / evidence[members.indices]) @ likelihood * prior
            )
            prior = (posterior_sums + 0.1) / (sizes + 0.1 * len(SHAPES))
    return np.asarray(np.exp((likelihood * gene_prior) @ np.log(SHAPES) / evidence))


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
