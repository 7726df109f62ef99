"""Summaries of the gamma posterior of each expected count, and the models that have one."""

from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse as sp
from scipy.special import gammaincinv

from skimpute.imputers._model import LOG_TARGET_SUM, MAIN_LAYER, ChunkResult, FittedModel, Outputs
from skimpute.preprocessing import log_normalize
from skimpute.utils import (
    CSR,
    Array,
    compute_row_totals,
    hash_rows,
    mask_zeros,
    safe_divide,
    scale_rows,
    scatter_rows,
    to_csr,
    to_dense,
)

#: The grid of log shapes on which quantiles are interpolated; the inverse gamma function is slow.
_LOG_SHAPES = np.linspace(-8, 14, 2048)
#: Dense entries per chunk, and the fewest genes that a chunk's working arrays are counted for.
_CHUNK_ENTRIES, _MIN_CHUNK_WIDTH = 8 * 10**6, 2000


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

    def get_estimate(self) -> Array:
        """Return ``estimate``."""
        return self.estimate

    def compute_log1p(self) -> Array:
        """Return ``log1p`` of the estimates per 10,000."""
        return np.asarray(log_normalize(self.estimate, LOG_TARGET_SUM))

    def compute_detected(self) -> Array:
        """Return whether each cell expresses each gene."""
        is_detected, genes = (
            ~mask_zeros(self.counts, np.ones(len(self.call_levels), bool)),
            np.flatnonzero(np.isfinite(self.call_levels)),
        )
        is_detected[:, genes] = self.estimate[:, genes] > np.outer(
            compute_row_totals(self.counts), self.call_levels[genes]
        )
        return is_detected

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


Statistic = Callable[[Posterior], Array]
#: The statistics that need no ``mean`` and ``shapes``; only the first depends on ``target_sum``.
_POINT_STATISTICS = (Posterior.get_estimate, Posterior.compute_log1p, Posterior.compute_detected)
DENOISER_LAYERS = ("std", "sample", "log1p", "detected")


@dataclass(frozen=True, eq=False, kw_only=True)
class PosteriorModel(FittedModel):
    """A model whose layers are statistics of a `Posterior`."""

    #: Whether the output has only the columns ``genes``.
    is_subset: bool
    target_sum: float | None
    sample_seed: int

    @abstractmethod
    def iter_posteriors(
        self, X: CSR, batch_codes: Array | None, with_uncertainty: bool
    ) -> Iterator[tuple[Array, Posterior, dict[str, Array]]]:
        """Yield row indices with their posterior and annotations, until ``X`` is covered."""

    @property
    def outputs(self) -> Outputs:
        return Outputs(False, DENOISER_LAYERS, self.genes if self.is_subset else None)

    @property
    def chunk_size(self) -> int:
        return int(np.clip(_CHUNK_ENTRIES // max(self.n_features, _MIN_CHUNK_WIDTH), 32, 1024))

    def allocate_outputs(self, n_rows: int, statistics: Sequence[Statistic]) -> list[Array]:
        """Return an empty array for each of the ``statistics``."""
        shape = n_rows, len(self.genes) if self.is_subset else self.n_features
        return [
            np.empty(shape, bool if s is Posterior.compute_detected else np.float32)
            for s in statistics
        ]

    def summarize(
        self,
        chunk: CSR,
        batch_codes: Array | None,
        statistics: Sequence[Statistic],
        outputs: list[Array],
    ) -> dict[str, Array]:
        """Write each of the ``statistics`` to its output, and return the annotations."""
        annotations: dict[str, Array] = {}
        with_uncertainty = not set(statistics) <= set(_POINT_STATISTICS)
        with self.check_chunk(chunk):
            for rows, posterior, row_annotations in self.iter_posteriors(
                to_csr(chunk), batch_codes, with_uncertainty
            ):
                scatter_rows(annotations, chunk.shape[0], rows, row_annotations)
                for statistic, output in zip(statistics, outputs, strict=True):
                    values = statistic(posterior)
                    values = values.take(self.genes, axis=1) if self.is_subset else values
                    if self.target_sum is not None and statistic not in _POINT_STATISTICS[1:]:
                        values = scale_rows(
                            values,
                            safe_divide(self.target_sum, compute_row_totals(posterior.estimate)),
                        )
                    output[rows] = values
        return annotations

    def _transform(
        self, chunk: CSR, batch_codes: Array | None, extra_layers: Sequence[str]
    ) -> ChunkResult:
        available: dict[str, Statistic] = {
            MAIN_LAYER: Posterior.get_estimate,
            "std": Posterior.compute_std,
            "sample": partial(Posterior.draw_sample, seed=self.sample_seed),
            "log1p": Posterior.compute_log1p,
            "detected": Posterior.compute_detected,
        }
        statistics = {name: available[name] for name in (MAIN_LAYER, *extra_layers)}
        outputs = self.allocate_outputs(chunk.shape[0], list(statistics.values()))
        annotations = self.summarize(chunk, batch_codes, list(statistics.values()), outputs)
        layers = [sp.csr_matrix(output) if output.dtype == bool else output for output in outputs]
        return ChunkResult(dict(zip(statistics, layers, strict=True)), annotations)

    def predict_posterior(
        self, X: CSR, batch_codes: Array | None, with_uncertainty: bool
    ) -> tuple[Posterior, dict[str, Array]]:
        """Return the posterior and the annotations of all rows at once."""
        arrays: dict[str, Array] = {}
        annotations: dict[str, Array] = {}
        for rows, posterior, row_annotations in self.iter_posteriors(
            X, batch_codes, with_uncertainty
        ):
            names = ("estimate", "mean", "shapes") if with_uncertainty else ("estimate",)
            scatter_rows(
                arrays, X.shape[0], rows, {name: getattr(posterior, name) for name in names}
            )
            scatter_rows(annotations, X.shape[0], rows, row_annotations)
        return posterior._replace(counts=X, **arrays), annotations


def sum_gene_moments(mean: Array, std: Array, is_included: Array) -> Array:
    """Return the expected sums of products of a constant and the genes, over the included rows."""
    augmented = np.column_stack([np.ones(len(mean)), mean])[is_included]
    return np.asarray(
        augmented.T @ augmented + np.diag([0, *(std[is_included].astype(float) ** 2).sum(axis=0)])
    )


def compute_corrected_correlation(moments: Any) -> Array:
    """Return the correlation matrix for a sum of results of `sum_gene_moments`."""
    covariance = moments[1:, 1:] - safe_divide(
        np.outer(moments[0, 1:], moments[0, 1:]), moments[0, 0]
    )
    scale = np.sqrt(np.maximum(covariance.diagonal(), 0))
    correlation = safe_divide(covariance, np.outer(scale, scale))
    np.fill_diagonal(correlation, 1)
    return correlation
