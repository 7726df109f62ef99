"""The stacking denoiser."""

import copy
import sys
import warnings
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, Self

import numpy as np
import scipy.sparse as sp
from sklearn.base import OneToOneFeatureMixin, clone
from sklearn.utils.validation import check_is_fitted

from skimpute.base import BaseCandidate
from skimpute.components.candidates import LinearLowRank, NeighborPool, OwnCounts, PoissonLowRank
from skimpute.core import (
    EMBEDDING,
    MAIN_LAYER,
    BaseCountTransformer,
    ChunkResult,
    Layer,
    Outputs,
    Prediction,
    TrainingData,
)
from skimpute.denoiser._fitting import DenoiserSettings, fit_denoiser
from skimpute.denoiser._model import DenoiserModel
from skimpute.denoiser._uncertainty import (
    DENOISER_LAYERS,
    Posterior,
    compute_corrected_correlation,
    sum_gene_moments,
)
from skimpute.preprocessing import rank_by_vst
from skimpute.utils import (
    CSR,
    Array,
    ChunkedMatrix,
    Estimator,
    Matrix,
    ParameterTypeError,
    Seed,
    add_fields,
    check_fits_memory,
    check_number,
    draw_sample,
    draw_seed,
    make_rng,
    register_state,
    resolve_gene_indices,
    stack_rows,
)

#: The cells in which ``n_top_genes`` ranks the genes.
_MAX_RANKING_CELLS = 6000


class NoGainWarning(UserWarning):
    """The denoiser found no gain over the pooled profile, or cannot measure one."""


def _build_optional_candidates() -> dict[str, Estimator]:
    return {"neighbors": NeighborPool(), "diffusion": PoissonLowRank(n_steps=4)}


@register_state(
    "stacking_denoiser",
    migrations=[add_fields("params", false_discovery_rate=0.01, n_top_genes=None)],
)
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
        ``set_params(name__parameter=...)`` reaches a candidate, and adds ``neighbors`` (a
        `NeighborPool`) or ``diffusion`` (a `PoissonLowRank` with ``n_steps=4``) if it names one.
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
    keep_zeros : bool, default=True
        Return the observed count where a gene with two clear levels is off. ``False`` returns the
        posterior mean there too, which predicts molecules best.
    false_discovery_rate : float, default=0.01
        Genes with a larger q-value get no structure. At 1 every gene gets its best estimate, for
        pictures and features; genes that are only noise then correlate a little.
    n_top_genes : int, default=None
        Return only this many of the most variable genes, after any ``genes``.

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
        The Benjamini-Hochberg q-value of each gene's dependence on cell state.
    weights_ : dict of str to ndarray of shape (n_output_genes,)
        Each candidate's weight for each gene, averaged over the fitted cells.
    verdict_ : str
        The gain in one sentence.
    genes_ : ndarray of shape (n_output_genes,)
        Indices of the output columns in ``X``.
    sample_indices_, labels_ : ndarray of shape (n_sampled_cells,)
        The cells that `fit` learned from, and their coarse groups. A model file has them only if
        it was saved with its training data.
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
    model_: DenoiserModel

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
        keep_zeros: bool = True,
        false_discovery_rate: float = 0.01,
        n_top_genes: int | None = None,
    ) -> None:
        self.genes = genes
        self.candidates = candidates
        self.holdout = holdout
        self.max_cells = max_cells
        self.random_state = random_state
        self.n_jobs = n_jobs
        self.verbose = verbose
        self.target_sum = target_sum
        self.keep_zeros = keep_zeros
        self.false_discovery_rate = false_discovery_rate
        self.n_top_genes = n_top_genes

    @staticmethod
    def default_candidates() -> dict[str, Estimator]:
        """Return new copies of the default candidates, to add your own to."""
        return {"low_rank": PoissonLowRank(), "linear": LinearLowRank(), "own": OwnCounts()}

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        """Return the parameters; with ``deep``, also those of the given candidates."""
        params = dict(super().get_params(deep))
        if deep and isinstance(self.candidates, Mapping):
            for name, candidate in self.candidates.items():
                inner = candidate.get_params() if hasattr(candidate, "get_params") else {}
                params |= {f"{name}__{key}": value for key, value in inner.items()}
        return params

    def set_params(self, **params: Any) -> Self:
        """Set parameters. ``name__parameter`` reaches the candidate of that name.

        Naming ``neighbors`` or ``diffusion`` adds that candidate.
        """
        super().set_params(**{key: value for key, value in params.items() if "__" not in key})
        for key in [key for key in params if "__" in key]:
            name, _, inner = key.partition("__")
            self.candidates = self._resolve_candidates()
            if name in (optional := _build_optional_candidates()) and name not in self.candidates:
                self.candidates = {**self.candidates, name: optional[name]}
            if name not in self.candidates:
                raise ValueError(f"{key}: no candidate {name!r} among {list(self.candidates)}.")
            self.candidates[name].set_params(**{inner: params[key]})
        return self

    def _resolve_candidates(self) -> Mapping[str, Estimator]:
        return self.default_candidates() if self.candidates is None else self.candidates

    def check_parameters(self) -> None:
        """Raise on invalid parameters."""
        super().check_parameters()
        check_number("holdout", self.holdout, 0.01, 0.5, integer=False)
        check_number("target_sum", self.target_sum, 1e-6, integer=False, optional=True)
        check_number("false_discovery_rate", self.false_discovery_rate, 0, 1, integer=False)
        check_number("n_top_genes", self.n_top_genes, 1, optional=True)
        if not isinstance(self.keep_zeros, bool | np.bool_):
            raise ParameterTypeError(f"keep_zeros={self.keep_zeros!r} must be True or False.")
        unfitted_candidates = self._resolve_candidates()
        if not isinstance(unfitted_candidates, Mapping) or {"pooled", "group"} & set(
            unfitted_candidates
        ):
            raise ParameterTypeError(
                f"candidates={unfitted_candidates!r} must be a dict of names to smoothers; "
                "the names 'pooled' and 'group' are taken."
            )
        for name, candidate in unfitted_candidates.items():
            if not (isinstance(candidate, BaseCandidate) or hasattr(candidate, "transform")):
                raise ParameterTypeError(
                    f"candidates[{name!r}]={candidate!r} has no transform method."
                )

    def resolve_genes(self, matrix: ChunkedMatrix, names: Array | None) -> Array | None:
        """Return the indices of ``genes`` and then of the top genes, or ``None`` for all."""
        if self.genes is None and self.n_top_genes is None:
            return None
        named = [] if self.genes is None else self.genes
        genes = resolve_gene_indices("genes", named, matrix.shape[1], names)
        if self.n_top_genes is not None:
            sample = draw_sample(matrix, _MAX_RANKING_CELLS, make_rng(0))
            top = rank_by_vst(sample.X, sample.weight, 1)[: self.n_top_genes]
            genes = np.append(genes, np.setdiff1d(top, genes))
        if len(genes) == 0:
            raise ValueError("genes is empty: name at least one gene, or give None for all.")
        return genes

    def _fit_sample(self, data: TrainingData, rng: np.random.Generator) -> DenoiserModel:
        settings = DenoiserSettings(
            self._resolve_candidates(),
            self.holdout,
            self.max_cells,
            self.keep_zeros,
            self.target_sum,
            self.false_discovery_rate,
        )
        model = fit_denoiser(data, settings, rng)
        if not model.gain > 0:
            warnings.warn(model.verdict, NoGainWarning, stacklevel=4)
        elif self.verbose:
            print(model.verdict, file=sys.stderr)
        return model

    def describe_outputs(self) -> Outputs:
        """Return what the result will be; ``genes`` must hold indices."""
        return Outputs(False, DENOISER_LAYERS, None if self.genes is None else np.array(self.genes))

    def _get_fitted_attributes(self, model: DenoiserModel) -> dict[str, Any]:
        mixture = model.parts[model.largest_part].mixture
        return super()._get_fitted_attributes(model) | {
            "gain_": model.gain,
            "gene_gain_": model.gene_gain[model.genes],
            "gene_qvalues_": model.qvalues[model.genes],
            "weights_": dict(
                zip(model.candidate_names, model.weights[:, model.genes], strict=True)
            ),
            "verdict_": model.verdict,
            "n_parts_": len(model.parts),
            "candidates_": dict(mixture.candidates) if mixture else {},
        }

    def list_parameters(self) -> list[str]:
        """Return every settable parameter name, including those of default candidates."""
        candidates = _build_optional_candidates() | dict(self._resolve_candidates())
        return list(clone(self).set_params(candidates=candidates).get_params())

    def list_ablations(self) -> dict[str, dict[str, Any]]:
        """Return the row labels of `ablate`, each with the parameters that it changes."""
        candidates = self._resolve_candidates()
        return {
            f"no {removed}": {"candidates": {n: c for n, c in candidates.items() if n != removed}}
            for removed in candidates
        }

    def score(self, X: Matrix, y: Any = None, *, batch: Any = None) -> float:
        """Return `skimpute.metrics.held_out_silhouette_scorer` on all genes of the counts ``X``."""
        check_is_fitted(self)
        complete = (
            copy.copy(self)
            .set_params(genes=None)
            .set_model(self.model_.select_genes(None, self.target_sum))
        )
        return BaseCountTransformer.score(complete, X, batch=batch)

    def _predict_layers(self, X: Matrix, batch: Any, *layers: Layer) -> list[Array]:
        shape = (prediction := Prediction(self, X, batch)).matrix.shape[0], len(self.genes_)
        check_fits_memory(*shape, 4 * len(layers))
        outputs = [np.empty(shape, np.float32) for _ in layers]

        def write_chunk(chunk: CSR, rows: slice, result: ChunkResult) -> None:
            for output, layer in zip(outputs, layers, strict=True):
                output[rows] = result.layers[layer]

        list(prediction.map(write_chunk, layers))
        return outputs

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
        return self._predict_layers(X, batch, MAIN_LAYER)[0]

    def predict_detected(self, X: Matrix, *, batch: Any = None) -> CSR:
        """Return whether each cell expresses each gene, as a boolean CSR matrix.

        A gene with two clear levels is on where its estimate is nearer to the upper one and at
        least 0.05 molecules, where it has 5 molecules or more, and where it was counted and most
        similar cells have it. Any other gene is on where it was counted.
        """
        shape = (prediction := Prediction(self, X, batch)).matrix.shape[0], len(self.genes_)
        chunks = prediction.map(
            lambda _, __, result: sp.csr_matrix(result.layers["detected"]), ["detected"]
        )
        return stack_rows(chunks, shape, bool, sparse=True)

    def predict_embedding(self, X: Matrix) -> Array:
        """Return coordinates of the cells for clustering, of shape (n_cells, n_components).

        After a fit with ``batch``, they rest on genes that vary within the batches, which suits
        integration methods such as Harmony.
        """
        return Prediction(self, X).get_annotation(EMBEDDING)

    def predict_std(self, X: Matrix, *, batch: Any = None) -> Array:
        """Return the posterior standard deviation of each value of `transform`."""
        return self._predict_layers(X, batch, "std")[0]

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
        lower, upper = self._predict_layers(X, batch, *quantiles)
        return lower, upper

    def sample_posterior(self, X: Matrix, random_state: Seed = None, *, batch: Any = None) -> Array:
        """Return one posterior draw of each expected count, on the scale of `transform`.

        Unlike the mean, a draw has the variance between cells that the data leave undetermined.
        With one ``random_state``, equal cells get equal draws.
        """
        draw = partial(Posterior.draw_sample, seed=draw_seed(make_rng(random_state)))
        return self._predict_layers(X, batch, draw)[0]

    def estimate_gene_correlation(
        self, X: Matrix, genes: Sequence[int | str], *, batch: Any = None
    ) -> Array:
        """Return the correlation matrix of the true fractions of ``genes`` in the cells ``X``.

        Posterior means vary less than the true values, which inflates their correlations. As in
        SAVER, each gene's mean posterior variance is added to its variance. ``genes`` are names or
        column indices of ``X``, and need not be among the output genes. A gene with fewer than
        10 molecules in ``X`` gets NaN.
        """
        prediction, names = Prediction(self, X, batch), getattr(self, "feature_names_in_", None)
        indices = resolve_gene_indices("genes", genes, self.n_features_in_, names)
        prediction.model = self.model_.select_genes(indices, target_sum=1.0)

        def sum_moments(chunk: CSR, rows: slice, result: ChunkResult) -> Array:
            mean, std = result.layers.values()
            return sum_gene_moments(chunk[:, indices], mean, std, np.diff(chunk.indptr) > 0)

        return compute_corrected_correlation(sum(prediction.map(sum_moments, [MAIN_LAYER, "std"])))

    def get_feature_names_out(self, input_features: Any = None) -> Array:
        """Return the names of the output columns."""
        return np.asarray(super().get_feature_names_out(input_features)[self.genes_])
