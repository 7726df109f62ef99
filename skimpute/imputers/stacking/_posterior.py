"""The update of prior expected counts with a cell's own counts."""

from typing import NamedTuple

import numpy as np

from skimpute.utils import (
    CSR,
    Array,
    compile_kernel,
    compute_gene_moments,
    compute_row_totals,
    replace_data,
    safe_divide,
    scale_entries,
    to_dense,
)


class GeneParameters(NamedTuple):
    """How each gene's prior ``m`` is updated with its count ``x``: float32 arrays by gene."""

    #: 1 for a gene with evidence of structure, which gets ``m * (shape + x) / (shape + m)``.
    is_structured: Array
    shape: Array
    #: Any other gene gets ``(1 - count_weight) * m + count_weight * x``, plus any spike.
    count_weight: Array
    #: Where the prior's fraction of the cell's total is below this, the result is ``x``.
    off_level: Array


#: A count above ``3 + 4 * mean`` has a probability of about 1e-4 under a negative binomial of
#: size 5. The excess is a spike: it is kept as observed, and excluded from the gene's statistics.
SPIKE_OFFSET, SPIKE_SLOPE = np.float32(3), np.float32(4)


def clip_spikes(X: CSR) -> CSR:
    """Return the counts ``X`` without their spikes over the pooled profile."""
    totals, clipped = compute_row_totals(X), X
    ones = replace_data(X, np.ones_like(X.data))
    # The second round uses a profile that the spikes have not raised.
    for _ in range(2):
        profile = to_dense(safe_divide(compute_gene_moments(clipped).mean, totals.mean()))
        clipped = scale_entries(ones, SPIKE_SLOPE * totals, profile)
        clipped.data += SPIKE_OFFSET
        np.minimum(clipped.data, X.data, out=clipped.data)
    return clipped


@compile_kernel(error_model="numpy", fastmath=True)
def _update_rows(
    prior: Array,
    counts: tuple[Array, Array, Array],
    totals: Array,
    genes: GeneParameters,
    rescale: bool,
) -> None:
    data, indices, indptr = counts
    is_structured, shape, count_weight, off_level = genes
    n_genes, zero, one = prior.shape[1], np.float32(0), np.float32(1)
    x, scalable = np.zeros(n_genes, np.float32), np.empty(n_genes, np.float32)
    flexible, half = np.empty(n_genes, np.float32), np.float32(0.5)
    for i in range(len(prior)):
        row, total = prior[i], totals[i]
        for entry in range(indptr[i], indptr[i + 1]):
            x[indices[entry]] = data[entry]
        fixed_sum = scalable_sum = flexible_sum = prior_sum = noise = zero
        for j in range(n_genes):
            m, is_on = row[j], row[j] >= off_level[j] * total
            gamma = m * ((shape[j] + x[j]) / (shape[j] + m)) * is_structured[j]
            clipped = min(x[j], SPIKE_OFFSET + SPIKE_SLOPE * m)
            affine = (x[j] + (one - count_weight[j]) * (m - clipped)) * (one - is_structured[j])
            scalable[j], row[j] = gamma if is_on else zero, affine if is_on else x[j]
            flexible[j] = scalable[j] * (m / (shape[j] + m))
            scalable_sum += scalable[j]
            flexible_sum += flexible[j]
            prior_sum += m * is_structured[j] if is_on else zero
            noise += count_weight[j] * (clipped - m) * (one - is_structured[j]) if is_on else zero
            fixed_sum += row[j]
        shift, scale = zero, one
        if rescale and flexible_sum > 0:
            scale = min(max((total - fixed_sum + noise) / prior_sum, half), np.float32(2))
            shift = ((total - fixed_sum) / scale - scalable_sum) / flexible_sum
            shift = min(max(shift, -half), half)
            scale = (total - fixed_sum) / (scalable_sum + shift * flexible_sum)
            scale = min(max(scale, half), np.float32(2))
        for j in range(n_genes):
            row[j] += scale * (scalable[j] + shift * flexible[j])
            x[j] = zero


def apply_posterior(prior: Array, counts: CSR, genes: GeneParameters, *, rescale: bool) -> None:
    """Replace ``prior`` by the posterior mean, in place.

    With ``rescale``, the structured genes are scaled so that each row keeps its total. The
    fraction of any other gene is then an affine function of its raw fraction, and tests on it
    behave as on raw counts. The noise that the cell's own counts add to the sum is offset by the
    weight of each gene's own count, since one factor for all would correlate the genes that
    have little variation of their own.
    """
    totals = to_dense(compute_row_totals(counts))
    _update_rows(prior, (counts.data, counts.indices, counts.indptr), totals, genes, rescale)
