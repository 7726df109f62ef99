"""Zero-inflated negative binomials for all genes at once, fitted to their histograms."""

from typing import NamedTuple, Self

import numpy as np
from scipy.special import digamma, gammaln, xlogy

from skimpute.preprocessing import compute_zero_probability
from skimpute.utils import CSR, Array, compute_gene_moments, safe_divide

_LOG_SIZES = (np.log(1e-4), np.log(1e4))


class _Histogram(NamedTuple):
    """How many cells have each distinct non-zero value of each gene."""

    gene: Array
    value: Array
    cells: Array

    @classmethod
    def from_counts(cls, X: CSR) -> Self:
        bits = np.ascontiguousarray(X.data).view(np.uint32)
        keys, cells = np.unique(X.indices.astype(np.int64) << 32 | bits, return_counts=True)
        return cls(keys >> 32, keys.astype(np.uint32).view(np.float32).astype(float), cells)

    def select_genes(self, mask: Array) -> Self:
        """Keep the genes of a mask, and number them anew."""
        entries = mask[self.gene]
        renumbered = (np.cumsum(mask) - 1)[self.gene[entries]]
        return type(self)(renumbered, self.value[entries], self.cells[entries])

    def sum_by_gene(self, terms: Array) -> Array:
        return np.bincount(self.gene, self.cells * terms)


def fit_zinb(X: CSR, max_rounds: int, tol: float) -> tuple[Array, Array, Array]:
    """Return each gene's inflation, mean and size by EM; NaN if it is not overdispersed."""
    n = X.shape[0]
    detected, observed, variance = compute_gene_moments(X)
    fitted = variance > observed * (1 + 1e-9)
    out = np.full((3, X.shape[1]), np.nan)
    genes = np.flatnonzero(fitted)
    histogram = _Histogram.from_counts(X).select_genes(fitted)
    mean, zeros = observed[genes], n - detected[genes]
    size = mean**2 / (variance[genes] - mean)
    pi = (zeros - n * compute_zero_probability(mean, size)) / (n - zeros)
    pi = np.where((pi > 0) & (pi < 1), pi, zeros / n)
    previous = _compute_log_likelihood(histogram, zeros, n, pi, mean, size) if len(genes) else pi
    for _ in range(max_rounds):
        if len(genes) == 0:
            break
        n_dropouts = zeros * safe_divide(pi, pi + (1 - pi) * compute_zero_probability(mean, size))
        pi, mean = n_dropouts / n, observed[genes] * n / (n - n_dropouts)
        size = _optimize_size(histogram, n - n_dropouts, mean, size)
        out[:, genes] = pi, mean, size
        current = _compute_log_likelihood(histogram, zeros, n, pi, mean, size)
        is_active = np.abs(current - previous) >= tol
        histogram = histogram.select_genes(is_active)
        genes, zeros, pi, mean, size, previous = (
            values[is_active] for values in (genes, zeros, pi, mean, size, current)
        )
    return out[0], out[1], out[2]


def _compute_log_likelihood(
    histogram: _Histogram, zeros: Array, n: int, pi: Array, mean: Array, size: Array
) -> Array:
    """Each gene's log-likelihood, less the terms that no parameter changes."""
    x, gene = histogram.value, histogram.gene
    counts = histogram.sum_by_gene(gammaln(x + size[gene]) - x * np.log1p(size / mean)[gene])
    per_cell_terms = np.log1p(-pi) - gammaln(size) - size * np.log1p(mean / size)
    at_zero = xlogy(zeros, pi + (1 - pi) * compute_zero_probability(mean, size))
    return np.asarray(counts + (n - zeros) * per_cell_terms + at_zero)


def _optimize_size(histogram: _Histogram, cells: Array, mean: Array, size: Array) -> Array:
    """Maximise the likelihood in the size, by damped Newton steps on its logarithm."""

    def compute_gradient(log_size: Array) -> Array:
        r = np.exp(log_size)
        terms = digamma(histogram.value + r[histogram.gene]) - digamma(r)[histogram.gene]
        return np.asarray(r * (histogram.sum_by_gene(terms) - cells * np.log1p(mean / r)))

    log_size = np.clip(np.log(size), *_LOG_SIZES)
    for _ in range(5):
        gradient = compute_gradient(log_size)
        second_derivative = (compute_gradient(log_size + 1e-3) - gradient) / 1e-3
        step = np.where(
            second_derivative < 0, safe_divide(gradient, -second_derivative), np.sign(gradient)
        )
        log_size = np.clip(log_size + np.clip(step, -1, 1), *_LOG_SIZES)
    return np.asarray(np.exp(log_size))
