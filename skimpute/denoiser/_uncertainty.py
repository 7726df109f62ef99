"""Summaries of the gamma posterior of each expected count."""

from collections.abc import Sequence
from functools import partial
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np
from scipy.special import gammaincinv

from skimpute.core import LOG_TARGET_SUM, MAIN_LAYER, Layer
from skimpute.preprocessing import log_normalize
from skimpute.utils import (
    CSR,
    Array,
    compute_row_totals,
    hash_rows,
    register_state,
    safe_divide,
    scale_rows,
    to_dense,
)

#: The grid of log shapes on which quantiles are interpolated; the inverse gamma function is slow.
_LOG_SHAPES = np.linspace(-8, 14, 2048)
#: A cell without a count is on only from this estimate: 20 such cells would count one molecule.
_MIN_UNCOUNTED_ESTIMATE = 0.05
#: From this estimate, most similar cells count the gene.
_MAJORITY_ESTIMATE = np.log(2)
#: Ambient RNA rarely gives a cell this many molecules of a gene.
_CERTAIN_COUNT = 5
#: With fewer molecules in the cells, a correlation would come from the prior alone.
_MIN_CORRELATED_MOLECULES = 10


class Posterior(NamedTuple):
    """The posterior of some rows, over all genes."""

    counts: CSR
    #: The output of ``transform``, which is the observed count where a gene is off.
    estimate: Array
    #: The mean without that rule, and the gamma shape. They are empty unless they were requested.
    mean: Array
    shapes: Array
    #: The fraction from which each gene is expressed; infinite for a gene without two levels.
    call_levels: Array

    def compute_log1p(self) -> Array:
        """Return ``log1p`` of the estimates per 10,000."""
        return np.asarray(log_normalize(self.estimate, LOG_TARGET_SUM))

    def compute_detected(self) -> Array:
        """Return whether each cell expresses each gene."""
        counts, totals = self.counts.tocoo(), to_dense(compute_row_totals(self.counts))
        has_levels = np.isfinite(self.call_levels)
        levels = np.outer(totals, np.where(has_levels, self.call_levels, 0))
        is_high = (self.estimate > levels) & has_levels
        is_detected = is_high & (self.estimate >= _MIN_UNCOUNTED_ESTIMATE)
        estimates = self.estimate[counts.row, counts.col]
        # An estimate that equals the count is that of a gene that is off.
        is_common = (estimates >= _MAJORITY_ESTIMATE) & (estimates != counts.data)
        is_detected[counts.row, counts.col] |= (counts.data > 0) & (
            is_high[counts.row, counts.col]
            | ~has_levels[counts.col]
            | is_common
            | (counts.data >= _CERTAIN_COUNT)
        )
        return np.asarray(is_detected)

    def compute_std(self) -> Array:
        """Return the standard deviation of each entry."""
        return np.asarray(self.mean / np.sqrt(self.shapes))

    def compute_quantile(self, probability: float) -> Array:
        """Return one quantile of each entry, extended to include the count of an off gene."""
        ratios = to_dense(gammaincinv(np.exp(_LOG_SHAPES), probability) / np.exp(_LOG_SHAPES))
        steps = (np.log(self.shapes) - _LOG_SHAPES[0].item()) / (
            _LOG_SHAPES[1] - _LOG_SHAPES[0]
        ).item()
        steps = np.clip(steps, 0, len(ratios) - 2)
        lower = steps.astype(np.int32)
        quantiles = self.mean * (ratios[lower] + np.diff(ratios)[lower] * (steps - np.floor(steps)))
        extend = np.minimum if probability < 0.5 else np.maximum
        return np.where(
            self.estimate == to_dense(self.counts), extend(quantiles, self.estimate), quantiles
        )

    def draw_sample(self, seed: int) -> Array:
        """Return one draw of each entry; an off gene keeps its observed count.

        Each row's generator is seeded by its content, so the chunk size does not matter.
        """
        counts, draws = to_dense(self.counts), np.empty_like(self.estimate)
        for row, row_hash in enumerate(hash_rows(self.counts)):
            generator = np.random.default_rng([seed, int(row_hash)])
            generator.standard_gamma(self.shapes[row], dtype=np.float32, out=draws[row])
        return np.where(self.estimate == counts, counts, self.estimate * draws / self.shapes)


#: The layers that need no ``mean`` and ``shapes``.
_POINT_LAYERS = (MAIN_LAYER, "log1p", "detected")
DENOISER_LAYERS = ("std", "sample", "log1p", "detected")


def needs_uncertainty(layers: Sequence[Layer]) -> bool:
    """Return whether any of ``layers`` reads the ``mean`` or the ``shapes`` of a `Posterior`."""
    return not set(layers) <= set(_POINT_LAYERS)


@register_state("posterior_format", {"columns": "_"})
class PosteriorFormat(NamedTuple):
    """How a `Posterior` becomes the layers of a result."""

    #: The output columns, or ``None`` for all genes.
    columns: Array | None = None
    target_sum: float | None = None
    sample_seed: int = 0

    def compute_layers(self, posterior: Posterior, layers: Sequence[Layer]) -> dict[Layer, Array]:
        """Return dense ``layers``. All but ``log1p`` and ``detected`` follow ``target_sum``."""
        statistics: dict[Layer, Any] = {
            MAIN_LAYER: attrgetter("estimate"),
            "std": Posterior.compute_std,
            "sample": partial(Posterior.draw_sample, seed=self.sample_seed),
            "log1p": Posterior.compute_log1p,
            "detected": Posterior.compute_detected,
        }
        results = {}
        for layer in layers:
            values = statistics.get(layer, layer)(posterior)
            values = values if self.columns is None else values.take(self.columns, axis=1)
            if self.target_sum is not None and layer not in ("log1p", "detected"):
                totals = compute_row_totals(posterior.estimate)
                values = scale_rows(values, safe_divide(self.target_sum, totals))
            results[layer] = values
        return results


def sum_gene_moments(counts: CSR, mean: Any, std: Any, is_included: Array) -> Array:
    """Return the included rows' expected sums of products of a constant and the genes.

    A last row has the genes' observed molecules.
    """
    augmented = np.column_stack([np.ones(len(mean)), mean])[is_included]
    variances = np.diag([0, *(std[is_included].astype(float) ** 2).sum(axis=0)])
    return np.vstack([augmented.T @ augmented + variances, [0, *(is_included @ counts)]])


def compute_corrected_correlation(moments: Any) -> Array:
    """Return the correlation matrix for a sum of results of `sum_gene_moments`."""
    moments, is_rare = moments[:-1], moments[-1, 1:] < _MIN_CORRELATED_MOLECULES
    covariance = moments[1:, 1:] - safe_divide(
        np.outer(moments[0, 1:], moments[0, 1:]), moments[0, 0]
    )
    scale = np.sqrt(np.maximum(covariance.diagonal(), 0))
    correlation = safe_divide(covariance, np.outer(scale, scale))
    np.fill_diagonal(correlation, 1)
    correlation[is_rare] = correlation[:, is_rare] = np.nan
    return correlation
