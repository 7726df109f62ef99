"""Zeros and spikes beyond negative binomial sampling."""

import numpy as np

from skimpute.utils import (
    CSR,
    Array,
    compute_gene_means,
    compute_gene_moments,
    compute_row_totals,
    replace_data,
    safe_divide,
    scale_entries,
    select_top_indices,
    take_entries,
    to_dense,
)


def compute_zero_probability(mean: Array, size: Array) -> Array:
    """Return the probability that a negative binomial is zero."""
    return np.asarray(np.exp(-size * np.log1p(mean / size)))


def estimate_excess_zero_rate(X: CSR) -> float:
    """Return the fraction of entries that dropped out, judged on the best expressed genes.

    Each gene gets the negative binomial that matches the mean and variance of its non-zero
    counts, and the zeros beyond that distribution's are its excess. The median over the
    highest genes (a tenth, at most 100) ignores markers, whose zeros come from other cell types.
    """
    detected, mean, variance = compute_gene_moments(X)
    genes = select_top_indices(
        mean * (detected >= 3), int(np.clip(np.count_nonzero(detected) // 10, 10, 100))
    )
    if len(genes) == 0:
        return 0.0
    mean, detection_rate = mean[genes], detected[genes] / X.shape[0]
    factorial_moment = variance[genes] + mean**2 - mean
    retention_rate = np.ones(len(genes))
    for _ in range(50):
        size = 1 / np.maximum(factorial_moment * retention_rate / mean**2 - 1, 1e-6)
        retention_rate = np.minimum(
            detection_rate / (1 - compute_zero_probability(mean / retention_rate, size)), 1
        )
    # Where the distribution has many zeros of its own, an excess cannot be told from a skew.
    return float(
        np.median(
            (1 - retention_rate) * (compute_zero_probability(mean / retention_rate, size) < 0.25)
        )
    )


#: A count above ``3 + 4 * mean`` has a probability of about 1e-4 under a negative binomial of
#: size 5. The excess is a spike: it is kept as observed, and excluded from the gene's statistics.
SPIKE_OFFSET, SPIKE_SLOPE = np.float32(3), np.float32(4)


def clip_spikes_over_prior(X: CSR, prior: Array) -> CSR:
    """Return the counts ``X`` without their spikes over the expected counts ``prior``."""
    return replace_data(X, np.minimum(X.data, SPIKE_OFFSET + SPIKE_SLOPE * take_entries(prior, X)))


def clip_spikes(X: CSR) -> CSR:
    """Return the counts ``X`` without their spikes over the pooled profile."""
    totals, clipped = compute_row_totals(X), X
    ones = replace_data(X, np.ones_like(X.data))
    # The second round uses a profile that the spikes have not raised.
    for _ in range(2):
        profile = to_dense(safe_divide(compute_gene_means(clipped), totals.mean()))
        clipped = scale_entries(ones, SPIKE_SLOPE * totals, profile)
        clipped.data += SPIKE_OFFSET
        np.minimum(clipped.data, X.data, out=clipped.data)
    return clipped
