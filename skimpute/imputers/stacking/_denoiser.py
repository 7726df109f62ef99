"""The stacking denoiser."""

import copy
import sys
import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, Self

import numpy as np
from sklearn import config_context
from sklearn.base import OneToOneFeatureMixin, clone

from skimpute.base import BaseCandidate
from skimpute.components.candidates import LinearLowRank, NeighborPool, OwnCounts, PoissonLowRank
from skimpute.imputers._base import (
    LOG_TARGET_SUM,
    BaseCountTransformer,
    ChunkResult,
    CountTransformerTags,
)
from skimpute.imputers.stacking._fitting import FALSE_DISCOVERY_RATE, fit_model, summarize_fit
from skimpute.imputers.stacking._uncertainty import Posterior
from skimpute.preprocessing import log_normalize, resolve_count_type
from skimpute.utils import (
    CSR,
    Array,
    Estimator,
    Matrix,
    ParameterTypeError,
    Sample,
    Seed,
    check_fits_memory,
    check_number,
    compute_row_totals,
    draw_seed,
    make_rng,
    safe_divide,
    scale_rows,
    to_csr,
)

Statistic = Callable[[Posterior], Array]


class NoGainWarning(UserWarning):
    """The denoiser found no gain over the pooled profile, or cannot measure one."""


def _compute_log1p(posterior: Posterior) -> Array:
    return np.asarray(log_normalize(posterior.estimate, LOG_TARGET_SUM))


class StackingDenoiser(OneToOneFeatureMixin, BaseCountTransformer):
    """Estimate expected UMI counts with a mixture of smoothers that held-out molecules choose.

    Takes raw counts and returns a dense matrix of expected counts, with error bars on request.
    Each gene is tested for dependence on cell state. A gene with evidence gets a mixture of the
    candidates as a gamma prior, updated with the cell's own count, and keeps its observed count
    where it is off. Any other gene depends only on its own count and the cell's total.

    Parameters
    ----------
    genes : sequence of int or str, default=None
        Indices or names of the output columns. Their values do not depend on this choice.
    candidates : dict of str to estimator, default=None
        By default `default_candidates`. The pooled profiles of all cells and of the cell's group
        are always added. Any smoother of the imputers will do, such as `BlockAutoencoder`.
        ``set_params(name__parameter=...)`` reaches a candidate.
    holdout : float, default=0.15
        The fraction of molecules held out.
    max_cells : int, default=18000
        The maximum number of cells to learn from. Well-separated parts of a large sample get
        models of their own, each from at most 6,000 cells or a third of ``max_cells``.
    random_state : int, RandomState or None, default=None
    n_jobs : int or None, default=None
        Threads. ``None`` takes as many as BLAS may use, up to 8.
    verbose : bool, default=False
        Show progress and the verdict on standard error.
    target_sum : float, default=None
        Scale each cell so that its total over all genes, not only ``genes``, is this number.

    Attributes
    ----------
    gain_ : float
        How much better held-out molecules are predicted than by the pooled profile updated
        with the cell's own count, in millinats (thousandths of a natural-log unit) per molecule. It
        is 0 if nothing beat that baseline, and NaN for read counts or TPM, where it cannot be
        measured.
    gene_gain_ : ndarray of shape (n_output_genes,)
        The same for each gene; noisy for genes with few molecules.
    gene_qvalues_ : ndarray of shape (n_output_genes,)
        The Benjamini-Hochberg q-value of each gene's dependence on cell state. Genes above 0.01
        get no structure.
    weights_ : dict of str to ndarray of shape (n_output_genes,)
        Each candidate's weight for each gene, averaged over the fitted cells.
    verdict_ : str
        The gain in one sentence.
    genes_ : ndarray of shape (n_output_genes,)
        Indices of the output columns in ``X``.
    sample_indices_, labels_ : ndarray of shape (n_sampled_cells,)
        The cells that `fit` learned from, and their coarse groups.
    n_parts_ : int
        The number of separately modelled parts.
    candidates_ : dict of str to estimator
        The fitted candidates of the largest part, over its genes with evidence.
    batch_levels_ : list of ndarray
        The labels in each column of ``batch``; empty without it.

    Notes
    -----
    A gene that no fitted cell has keeps its observed counts.

    References
    ----------
    Batson, Royer and Webber (2019). Molecular cross-validation for single-cell RNA-seq.

    Examples
    --------
    >>> from skimpute.datasets import make_counts
    >>> X = make_counts(300, 500, 3, setting="umi", depth=1000, random_state=0).counts
    >>> denoiser = StackingDenoiser(genes=[0, 1], random_state=0)
    >>> denoiser.fit_transform(X).shape, denoiser.gain_ > 0
    ((300, 2), True)
    """

    _method_name = "stacking"
    _gene_parameter = "genes"

    def __init__(
        self,
        genes: Sequence[int | str] | None = None,
        *,
        candidates: Mapping[str, Estimator] | None = None,
        holdout: float = 0.15,
        max_cells: int = 18_000,
        random_state: Seed = None,
        n_jobs: int | None = None,
        verbose: bool = False,
        target_sum: float | None = None,
    ) -> None:
        self.genes = genes
        self.candidates = candidates
        self.holdout = holdout
        self.max_cells = max_cells
        self.random_state = random_state
        self.n_jobs = n_jobs
        self.verbose = verbose
        self.target_sum = target_sum

    @staticmethod
    def default_candidates() -> dict[str, Estimator]:
        """Return new copies of the default candidates, to add your own to."""
        return {
            "neighbors": NeighborPool(),
            "low_rank": PoissonLowRank(),
            # Fewer rounds give the same molecule gain here, but a lower clustering ARI.
            "diffusion": PoissonLowRank(n_steps=4),
            "linear": LinearLowRank(),
            "own": OwnCounts(),
        }

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        """Return the parameters; with ``deep``, also those of the given candidates."""
        params = dict(super().get_params(deep))
        if deep and isinstance(self.candidates, Mapping):
            for name, candidate in self.candidates.items():
                inner = candidate.get_params() if hasattr(candidate, "get_params") else {}
                params |= {f"{name}__{key}": value for key, value in inner.items()}
        return params

    def set_params(self, **params: Any) -> Self:
        """Set parameters. ``name__parameter`` reaches the candidate of that name."""
        super().set_params(**{key: value for key, value in params.items() if "__" not in key})
        for key in [key for key in params if "__" in key]:
            name, _, inner = key.partition("__")
            self.candidates = self._resolve_candidates()
            if name not in self.candidates:
                raise ValueError(f"{key}: no candidate {name!r} among {list(self.candidates)}.")
            self.candidates[name].set_params(**{inner: params[key]})
        return self

    def _resolve_candidates(self) -> Mapping[str, Estimator]:
        return self.default_candidates() if self.candidates is None else self.candidates

    def _check_parameters(self) -> None:
        super()._check_parameters()
        check_number("holdout", self.holdout, 0.01, 0.5, integer=False)
        check_number("target_sum", self.target_sum, 1e-6, integer=False, optional=True)
        templates = self._resolve_candidates()
        if not isinstance(templates, Mapping) or {"pooled", "group"} & set(templates):
            raise ParameterTypeError(
                f"candidates={templates!r} must be a dict of names to smoothers; "
                "the names 'pooled' and 'group' are taken."
            )
        for name, template in templates.items():
            if not (isinstance(template, BaseCandidate) or hasattr(template, "transform")):
                raise ParameterTypeError(
                    f"candidates[{name!r}]={template!r} has no transform method."
                )
        self._set_output_genes()

    def _fit_sample(self, sample: Sample, rng: np.random.Generator) -> Array:
        result = fit_model(
            sample, self._resolve_candidates(), self.holdout, self.max_cells, rng, self.n_jobs
        )
        self._model, self._qvalues, self.labels_ = result.model, result.qvalues, result.groups
        self._sample_seed = draw_seed(rng)
        self.gene_qvalues_, self.n_parts_ = result.qvalues[self.genes_], len(result.model.parts)
        state_models = [part.state_model for part in result.model.parts if part.state_model]
        self.candidates_ = (
            max(state_models, key=lambda m: len(m.points)).candidates if state_models else {}
        )
        weights, gains, molecules = summarize_fit(
            result, sample, self.holdout, len(self._resolve_candidates()) + 2
        )
        self.weights_ = dict(
            zip(
                ["pooled", "group", *self._resolve_candidates()],
                weights[:, self.genes_],
                strict=True,
            )
        )
        self.gain_ = float(1000 * safe_divide(gains.sum(), molecules.sum()))
        self.gene_gain_ = 1000 * safe_divide(gains, molecules)[self.genes_]
        self._set_verdict(resolve_count_type(self._count_type, sample.X) == "umi")
        return result.clusters

    def _set_verdict(self, is_umi: bool) -> None:
        if not is_umi:
            self.gain_ = self.gene_gain_[:] = np.nan
            self.verdict_ = (
                "No gain can be claimed: these values do not look like UMI counts, so splitting "
                "them only rewards copying the input. CPARIImputer suits read counts and TPM."
            )
        elif self.gain_ > 0:
            self.verdict_ = (
                f"Held-out molecules are predicted {np.expm1(self.gain_ / 1000):.1%} better than "
                f"without cell types. {(self._qvalues <= FALSE_DISCOVERY_RATE).sum():,} genes "
                "depend on cell state; the others were only shrunk towards their mean."
            )
        else:
            self.verdict_ = (
                "No gain: no smoother predicts held-out molecules better than the pooled "
                "profile, so counts were only shrunk towards it. Use the raw counts."
            )
        if not self.gain_ > 0:
            warnings.warn(self.verdict_, NoGainWarning, stacklevel=5)
        elif self.verbose:
            print(self.verdict_, file=sys.stderr)

    def __sklearn_tags__(self) -> CountTransformerTags:
        tags = super().__sklearn_tags__()
        tags.preserves_observed, tags.extra_layers = False, ("std", "sample", "log1p")
        return tags

    def _list_parameters(self) -> list[str]:
        return list(clone(self).set_params(candidates=self._resolve_candidates()).get_params())

    def _list_ablations(self) -> dict[str, dict[str, Any]]:
        candidates = self._resolve_candidates()
        return {
            f"no {removed}": {"candidates": {n: c for n, c in candidates.items() if n != removed}}
            for removed in candidates
        }

    def _select_output_genes(self, genes: Any) -> Self:
        selected = copy.copy(self)
        selected.genes = genes
        selected._set_output_genes()
        return selected

    def _set_output_genes(self) -> None:
        self.genes_ = (
            np.arange(self.n_features_in_) if self.genes is None else self._resolve_genes("genes")
        )
        if len(self.genes_) == 0:
            raise ValueError("genes is empty: name at least one gene, or give None for all.")

    def _get_output_genes(self) -> Any:
        return self.genes

    def _describe_fit(self) -> dict[str, Any]:
        return {"gain": np.array([self.gain_]), "verdict": self.verdict_}

    def _get_cluster_coordinates(self) -> Array:
        return self._model.get_cluster_coordinates()

    def _annotate_genes(self) -> dict[str, Array]:
        return {"qvalue": self._qvalues}

    def _get_working_width(self) -> int:
        return max(len(self.genes_), 2000)

    def _predict_expected(self, chunk: CSR) -> tuple[CSR, Array, Array]:
        expected, clusters = np.empty(chunk.shape, np.float32), np.empty(chunk.shape[0], np.int64)
        for prior in self._model.iter_priors(chunk):
            expected[prior.rows], clusters[prior.rows] = prior.expected, prior.clusters
        return chunk, expected, clusters

    def _allocate_outputs(self, n_rows: int, n_outputs: int) -> list[Array]:
        return [np.empty((n_rows, len(self.genes_)), np.float32) for _ in range(n_outputs)]

    def _summarize_posterior(
        self,
        chunk: CSR,
        batch_codes: Array | None,
        statistics: Sequence[Statistic],
        target_sum: float | None,
        outputs: list[Array] | None = None,
    ) -> tuple[list[Array], Array]:
        """Return each of the ``statistics`` for the output genes, and the group labels.

        The statistics are written to ``outputs``, if it is given.
        """
        chunk = to_csr(chunk)
        outputs = outputs or self._allocate_outputs(chunk.shape[0], len(statistics))
        groups = np.empty(chunk.shape[0], np.int64)
        with_uncertainty = not set(statistics) <= {Posterior.get_estimate, _compute_log1p}
        for prior in self._model.iter_priors(chunk):
            if batch_codes is not None:
                self._batch_factors.apply(prior.expected, batch_codes[prior.rows], prior.clusters)
            posterior = Posterior(prior, with_uncertainty=with_uncertainty)
            groups[prior.rows] = prior.groups
            for statistic, output in zip(statistics, outputs, strict=True):
                values = statistic(posterior)
                values = values if self.genes is None else values.take(self.genes_, axis=1)
                if target_sum is not None and statistic is not _compute_log1p:
                    values = scale_rows(
                        values, safe_divide(target_sum, compute_row_totals(posterior.estimate))
                    )
                output[prior.rows] = values
        return outputs, np.where(np.diff(chunk.indptr) > 0, groups, -1)

    def _impute_chunk(
        self, chunk: CSR, batch_codes: Array | None, extra_layers: Sequence[str]
    ) -> ChunkResult:
        available: dict[str, Statistic] = {
            "std": Posterior.compute_std,
            "sample": partial(Posterior.draw_sample, seed=self._sample_seed),
            "log1p": _compute_log1p,
        }
        statistics = [Posterior.get_estimate, *(available[name] for name in extra_layers)]
        (values, *extras), groups = self._summarize_posterior(
            chunk, batch_codes, statistics, self.target_sum
        )
        return ChunkResult(values, groups, dict(zip(extra_layers, extras, strict=True)))

    def _predict_statistics(self, X: Matrix, batch: Any, *statistics: Statistic) -> list[Array]:
        matrix, get_codes = self._check_transform_input(X), self._encode_transform_batch(batch, X)
        check_fits_memory(matrix.shape[0], len(self.genes_), 4 * len(statistics))
        outputs = self._allocate_outputs(matrix.shape[0], len(statistics))

        def write_chunk(chunk: CSR, rows: slice) -> None:
            views = [output[rows] for output in outputs]
            with config_context(transform_output="default"):
                self._summarize_posterior(
                    chunk, get_codes(rows), statistics, self.target_sum, views
                )

        list(self._map_chunks(write_chunk, matrix))
        return outputs

    def _label_chunk(self, chunk: CSR) -> Array:
        return np.where(np.diff(chunk.indptr) > 0, self._model.predict_groups(chunk), -1)

    def transform(self, X: Matrix, *, batch: Any = None) -> Array:
        """Estimate each cell's expected counts, from the cell, its batch and the fitted state.

        Parameters
        ----------
        X : array, data frame or sparse matrix of shape (n_cells, n_genes)
            Raw counts.
        batch : array-like of shape (n_cells,) or (n_cells, n_factors), optional
            As in `fit`.

        Returns
        -------
        float32 array of shape (n_cells, n_output_genes)
        """
        return self._predict_statistics(X, batch, Posterior.get_estimate)[0]

    def predict_std(self, X: Matrix, *, batch: Any = None) -> Array:
        """Return the posterior standard deviation of each value of `transform`."""
        return self._predict_statistics(X, batch, Posterior.compute_std)[0]

    def predict_interval(
        self, X: Matrix, coverage: float = 0.9, *, batch: Any = None
    ) -> tuple[Array, Array]:
        """Return the bounds ``(lower, upper)`` of a central interval for each expected count.

        The interval has the posterior probability ``coverage``, and the scale of `transform`.
        """
        check_number("coverage", coverage, 1e-6, 1 - 1e-6, integer=False)
        quantiles = [
            partial(Posterior.compute_quantile, probability=(1 + sign * coverage) / 2)
            for sign in (-1, 1)
        ]
        lower, upper = self._predict_statistics(X, batch, *quantiles)
        return lower, upper

    def sample_posterior(self, X: Matrix, random_state: Seed = None, *, batch: Any = None) -> Array:
        """Return one posterior draw of each expected count, on the scale of `transform`.

        Unlike the mean, a draw has the variance between cells that the data leave undetermined.
        With one ``random_state``, equal cells get equal draws.
        """
        draw = partial(Posterior.draw_sample, seed=draw_seed(make_rng(random_state)))
        return self._predict_statistics(X, batch, draw)[0]

    def estimate_gene_correlation(
        self, X: Matrix, genes: Sequence[int | str], *, batch: Any = None
    ) -> Array:
        """Return the correlation matrix of the true fractions of ``genes`` in the cells ``X``.

        Posterior means vary less than the true values, which inflates their correlations. As in
        SAVER, each gene's mean posterior variance is added to its variance. ``genes`` are names or
        column indices of ``X``, and need not be among the output genes.
        """
        matrix, get_codes = self._check_transform_input(X), self._encode_transform_batch(batch, X)
        restricted = self._select_output_genes(genes)

        def sum_moments(chunk: CSR, rows: slice) -> Array:
            statistics = [Posterior.get_estimate, Posterior.compute_std]
            (mean, std), groups = restricted._summarize_posterior(
                chunk, get_codes(rows), statistics, 1.0
            )
            augmented = np.column_stack([groups >= 0, mean]).astype(float)
            return np.asarray(
                augmented.T @ augmented + np.diag([0, *(std.astype(float) ** 2).sum(axis=0)])
            )

        moments: Any = sum(self._map_chunks(sum_moments, matrix))
        covariance = moments[1:, 1:] - safe_divide(
            np.outer(moments[0, 1:], moments[0, 1:]), moments[0, 0]
        )
        scale = np.sqrt(np.maximum(covariance.diagonal(), 0))
        correlation = safe_divide(covariance, np.outer(scale, scale))
        np.fill_diagonal(correlation, 1)
        return correlation

    def get_feature_names_out(self, input_features: Any = None) -> Array:
        """Return the names of the output columns."""
        return np.asarray(super().get_feature_names_out(input_features)[self.genes_])
