"""The update of prior expected counts with a cell's own counts."""

import math
from typing import NamedTuple

import numpy as np
from scipy.special import kl_div

from skimpute.preprocessing import SPIKE_OFFSET, SPIKE_SLOPE
from skimpute.utils import (
    CSR,
    Array,
    add_fields,
    check_sizes,
    compile_kernel,
    compute_row_totals,
    get_row_arrays,
    register_state,
    safe_divide,
    to_dense,
)

_MAX_RECURRENCE_STEPS = 16
#: A cell with these weights on the structured and the other genes, as one of another species has,
#: keeps all its counts.
_FOREIGN_WEIGHTS = (0.93, 0.4)


@register_state(
    "gene_parameters",
    dict.fromkeys(["is_structured", "shape", "count_weight", "off_level"], "genes"),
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


@register_state(
    "misfit_rule",
    {"modules": "_ < modules", "n_modules": "=modules"},
    migrations=[add_fields(exponent=1.0, deviance_per_molecule=0.0)],
)
class MisfitRule(NamedTuple):
    """How a cell that the prior does not fit stays near its own counts."""

    #: The cluster in which each gene is highest. The second half is for genes without structure.
    modules: Array
    n_modules: int
    #: For each result of `compute_deviances`, the value above which the prior of that half of the
    #: genes gets the weight ``(threshold / deviance) ** exponent``, and the counts the rest.
    thresholds: Array
    #: Added to the number of a cell's counts that do not come from the prior. It is negative, since
    #: a few large counts occur in any cell.
    outlier_prior: float = -2.0
    #: Smaller weights on the genes without structure are dropped; they would make those correlate.
    min_unstructured_weight: float = 0.98
    #: A deviance below this much per molecule may be significant, although the prior is nearer to
    #: the truth than the counts are.
    deviance_per_molecule: float = 0.05
    exponent: float = 2.0


@compile_kernel(error_model="numpy", fastmath=True)
def _sum_modules(
    prior: Array,
    counts: tuple[Array, Array, Array],
    shape: Array,
    modules: Array,
    genes_by_module: tuple[Array, Array],
) -> Array:
    data, indices, indptr = counts
    out, weighted = (
        np.zeros((2, len(prior), len(genes_by_module[1]) - 1), np.float32),
        np.empty(prior.shape[1], np.float32),
    )
    order, ends = genes_by_module
    for i in range(len(prior)):
        row, observed, expected = prior[i], out[0, i], out[1, i]
        # These weights give the sums of gamma-Poisson counts the variance of Poisson counts.
        for j in range(len(row)):
            weighted[j] = row[j] * shape[j] / (shape[j] + row[j])
        for module in range(len(expected)):
            total = np.float32(0)
            for k in range(ends[module], ends[module + 1]):
                total += weighted[order[k]]
            expected[module] = total
        for entry in range(np.uint64(indptr[i]), np.uint64(indptr[i + 1])):
            gene = np.uint32(indices[entry])
            clipped = min(data[entry], SPIKE_OFFSET + SPIKE_SLOPE * row[gene])
            observed[modules[gene]] += clipped * shape[gene] / (shape[gene] + row[gene])
    return out


def compute_deviances(
    prior: Array, counts: CSR, shape: Array, modules: Array, n_modules: int
) -> Array:
    """Return each row's Poisson deviances from ``prior`` in the sums by module, as two columns.

    The first is over the structured genes' modules and the total of the others. The second is over
    the modules of those others, given that total.
    """
    check_sizes(prior.shape[1], counts.shape[1], len(shape), len(modules))
    check_sizes(len(prior), counts.shape[0])
    order = np.argsort(modules.astype(np.min_scalar_type(n_modules)), kind="stable")
    ends = np.searchsorted(modules[order], np.arange(n_modules + 1))
    arrays = counts.data, counts.indices, counts.indptr
    sums = _sum_modules(
        prior, arrays, shape, modules, (order.astype(np.uint32), ends.astype(np.uint64))
    )
    structured, others = np.split(sums + np.float32(1e-9), 2, axis=2)
    totals = others.sum(axis=2, keepdims=True)
    overall = kl_div(*structured).sum(axis=1) + kl_div(*totals)[:, 0]
    return 2 * np.column_stack(
        [overall, kl_div(others[0], others[1] * totals[0] / totals[1]).sum(axis=1)]
    )


@compile_kernel(error_model="numpy")
def _compute_probability(x: float, mean: float, shape: float) -> float:
    """Return the negative binomial probability of ``x``, which may be fractional."""
    # The recurrence in x is faster than the gamma functions, which x = 0 does not need.
    ratio, factor = mean / (mean + shape), 1.0
    for _ in range(min(int(x), _MAX_RECURRENCE_STEPS)):
        factor *= ratio * (shape + x - 1) / x
        x -= 1
    log_probability = -shape * math.log1p(mean / shape)
    if x > 0:
        log_probability += (
            math.lgamma(x + shape) - math.lgamma(shape) - math.lgamma(x + 1) + x * math.log(ratio)
        )
    return factor * math.exp(log_probability)


@compile_kernel(error_model="numpy")
def _weigh_outliers(
    row: Array,
    data: Array,
    indices: Array,
    parameters: GeneParameters,
    outlier_prior: float,
    own_weight: Array,
) -> None:
    """Raise ``own_weight`` by the probability that a count does not come from the prior ``row``.

    The alternative is the heavy tail ``1 / (x * (x + 1))``, at a rate that EM fits to the cell.
    """
    genes, ratios, size = np.empty(len(data), np.int64), np.empty(len(data)), 0
    for entry in range(len(data)):
        x, m, a = (
            float(data[entry]),
            row[indices[entry]] + 1e-9,
            float(parameters.shape[indices[entry]]),
        )
        if x > 1 + 2 * m and x > 1.5:
            genes[size], ratios[size] = indices[entry], _compute_probability(x, m, a) * x * (x + 1)
            size += 1
    rate = 1 / (len(data) + 1)
    for _ in range(5):
        n_outliers = outlier_prior
        for k in range(size):
            n_outliers += rate / (rate + ratios[k])
        rate = max(n_outliers, 0.01) / (len(data) + 1)
    for k in range(size):
        probability = rate / (rate + ratios[k])
        # A gene without structure stays an affine function of its ordinary counts.
        if probability > 0.5 or parameters.is_structured[genes[k]]:
            own_weight[genes[k]] += (1 - own_weight[genes[k]]) * probability


@compile_kernel(error_model="numpy", fastmath=True)
def _update_rows(
    prior: Array,
    counts: tuple[Array, Array, Array],
    totals: Array,
    genes: GeneParameters,
    cell_weights: Array,
    outlier_prior: float,
    spike: tuple[float, float],
    rescale: bool,
) -> None:
    data, indices, indptr = counts
    is_structured, shape, count_weight, off_level = genes
    n_genes, zero, half, one = prior.shape[1], np.float32(0), np.float32(0.5), np.float32(1)
    spike_offset, spike_slope = np.float32(spike[0]), np.float32(spike[1])
    x, own_weight = np.zeros(n_genes, np.float32), np.empty(n_genes, np.float32)
    structured_mean, count_weighted_mean = (
        np.empty(n_genes, np.float32),
        np.empty(n_genes, np.float32),
    )
    for i in range(len(prior)):
        row, total, entries = prior[i], totals[i], slice(indptr[i], indptr[i + 1])
        for entry in range(indptr[i], indptr[i + 1]):
            x[indices[entry]] = data[entry]
        structured_weight, unstructured_weight = cell_weights[i, 0], cell_weights[i, 1]
        for j in range(n_genes):
            weight = structured_weight if is_structured[j] else unstructured_weight
            is_on = row[j] * (one - weight) >= off_level[j] * total
            own_weight[j] = weight if is_on else one
        if outlier_prior:
            _weigh_outliers(row, data[entries], indices[entries], genes, outlier_prior, own_weight)
        fixed_sum = structured_sum = count_weighted_sum = prior_sum = residual_sum = zero
        for j in range(n_genes):
            m, model_weight = row[j], one - own_weight[j]
            structured, unstructured = (
                model_weight * is_structured[j],
                model_weight * (one - is_structured[j]),
            )
            clipped = min(x[j], spike_offset + spike_slope * m)
            structured_mean[j] = m * ((shape[j] + x[j]) / (shape[j] + m)) * structured
            count_weighted_mean[j] = structured_mean[j] * (m / (shape[j] + m))
            row[j] = (
                x[j] * (one - structured) + (one - count_weight[j]) * (m - clipped) * unstructured
            )
            structured_sum += structured_mean[j]
            count_weighted_sum += count_weighted_mean[j]
            prior_sum += m * structured
            residual_sum += count_weight[j] * (clipped - m) * unstructured
            fixed_sum += row[j]
        shift, scale = zero, one
        if rescale and count_weighted_sum > 0:
            scale = min(max((total - fixed_sum + residual_sum) / prior_sum, half), np.float32(2))
            shift = ((total - fixed_sum) / scale - structured_sum) / count_weighted_sum
            shift = min(max(shift, -half), half)
            scale = (total - fixed_sum) / (structured_sum + shift * count_weighted_sum)
            scale = min(max(scale, half), np.float32(2))
        for j in range(n_genes):
            row[j] = max(
                row[j] + scale * (structured_mean[j] + shift * count_weighted_mean[j]), zero
            )
            x[j] = zero


def apply_posterior(
    prior: Array,
    counts: CSR,
    genes: GeneParameters,
    *,
    rescale: bool,
    misfit: MisfitRule | None = None,
    spike: tuple[float, float] = (float(SPIKE_OFFSET), float(SPIKE_SLOPE)),
) -> None:
    """Replace ``prior`` by the posterior mean, in place.

    With ``rescale``, the structured genes are scaled so that each row keeps its total. The
    fraction of any other gene is then an affine function of its raw fraction, and tests on it
    behave as on raw counts. The sampling noise of that total goes mostly to the genes whose own
    count has a large weight, since one factor for all would correlate the others.
    """
    check_sizes(prior.shape[1], counts.shape[1], *map(len, genes))
    check_sizes(len(prior), counts.shape[0])
    cell_weights, totals = (
        np.zeros((len(prior), 2), np.float32),
        to_dense(compute_row_totals(counts)),
    )
    if misfit is not None:
        deviances = compute_deviances(prior, counts, genes.shape, misfit.modules, misfit.n_modules)
        noise = safe_divide((misfit.deviance_per_molecule * totals[:, None]) ** 2, deviances)
        ratios = (misfit.thresholds + noise) / np.maximum(deviances, 1e-9)
        cell_weights = to_dense(1 - np.minimum(ratios, 1) ** misfit.exponent)
        is_foreign = (cell_weights >= _FOREIGN_WEIGHTS).all(axis=1)
        cell_weights[:, 1] *= cell_weights[:, 1] >= misfit.min_unstructured_weight
        cell_weights[is_foreign] = 1
        cell_weights[:, 0] = cell_weights.max(axis=1)
    _update_rows(
        prior,
        get_row_arrays(counts),
        totals,
        genes,
        cell_weights,
        misfit.outlier_prior if misfit else 0.0,
        spike,
        rescale,
    )
