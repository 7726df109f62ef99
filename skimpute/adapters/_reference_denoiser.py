"""A reference denoiser on a new sample: alone, or mixed with the sample's own fit."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from operator import attrgetter
from typing import Any

import numpy as np

from skimpute.adapters._alignment import GeneAlignment
from skimpute.adapters._comparison import (
    OUTLIER,
    REFERENCE_WEIGHT,
    ReferenceGroups,
    compare_predictions,
)
from skimpute.batches import BatchFactors, FactorTerm
from skimpute.core import (
    EMBEDDING,
    MAIN_LAYER,
    ChunkResult,
    Diagnostics,
    FittedModel,
    Layer,
    Outputs,
    predict_expected,
)
from skimpute.denoiser import (
    DENOISER_LAYERS,
    DenoiserModel,
    Posterior,
    PosteriorFormat,
    StackingDenoiser,
    needs_uncertainty,
    shrink_ratios,
)
from skimpute.preprocessing import clip_spikes_over_prior, thin_counts
from skimpute.utils import (
    CSR,
    Array,
    ChunkedMatrix,
    compute_pooled_profile,
    encode_one_hot,
    sparse_transpose_matmul,
    to_csr,
    to_dense,
)

_N_LEVELS = 4
#: The reference's mean weight for a gene from which its evidence is reported for that gene.
_MIN_EVIDENCE_WEIGHT = 0.15
#: The pseudo-molecules that shrink a gene's level in the sample to that in the reference.
_LEVEL_SHAPES = 4.0 ** np.arange(8, -1, -1)
#: The kinds of gene: with evidence of structure in the sample, in the reference only, in neither.
_SAMPLE_EVIDENCE, _REFERENCE_EVIDENCE, _NO_EVIDENCE = range(3)
_MEAN, _SHAPES = attrgetter("mean"), attrgetter("shapes")


@dataclass(frozen=True, eq=False, kw_only=True)
class ReferenceDenoiser(FittedModel):
    """The posterior of ``reference``, or its mixture with that of ``sample_model``.

    Both models return all their genes, unscaled. Alone, the reference gives a gene that it lacks
    the posterior of its count.
    """

    reference: DenoiserModel
    alignment: GeneAlignment
    format: PosteriorFormat
    sample_model: DenoiserModel | None = None
    #: The reference's weights in the mixture, by group of cells and gene.
    groups: ReferenceGroups | None = None

    @property
    def outputs(self) -> Outputs:
        return Outputs(False, DENOISER_LAYERS, self.format.columns)

    def _merge_call_levels(self) -> Array:
        missing = np.full(self.n_features, np.inf)
        levels = self.alignment.map_values(self.reference.call_levels, missing)
        if (model := self.sample_model) is None or self.groups is None:
            return levels
        is_own = np.isfinite(model.call_levels) | ~_find_referenced_genes(self.groups)
        return np.where(is_own, model.call_levels, levels)

    @property
    def diagnostics(self) -> Diagnostics:
        qvalues = self.alignment.map_values(
            self.reference.qvalues, np.full(self.n_features, np.nan)
        )
        verdict = "The model was applied unchanged; its gain on these cells was not measured."
        frozen = Diagnostics(
            verdict,
            n_matched_genes=len(self.alignment.matched),
            gene_qvalues=qvalues,
            call_levels=self._merge_call_levels(),
        )
        if (model := self.sample_model) is None or self.groups is None:
            return frozen
        gain, verdict = model.gain + self.groups.gain, model.verdict
        if not np.isnan(gain):
            verdict = (
                f"This sample's held-out molecules are predicted {np.expm1(gain / 1000):.1%} "
                f"better than without cell types with the reference, and "
                f"{np.expm1(model.gain / 1000):.1%} without it."
            )
        qvalues = np.fmin(
            model.qvalues, np.where(_find_referenced_genes(self.groups), qvalues, np.nan)
        )
        return frozen._replace(
            verdict=verdict, gain=gain, gain_without_reference=model.gain, gene_qvalues=qvalues
        )

    def _transform(
        self, chunk: CSR, batch_codes: Array | None, layers: Sequence[Layer]
    ) -> ChunkResult:
        X, reference = to_csr(chunk), self.reference
        fields: list[Layer] = [MAIN_LAYER, *[_MEAN, _SHAPES] * needs_uncertainty(layers)] * bool(
            layers
        )
        # Only the factors of all batches apply to the unknown label.
        unknown = np.full((X.shape[0], len(reference.batch_factors.levels)), -1)
        aligned, annotations = reference.transform_chunk(
            self.alignment.complete_rows(X), unknown if batch_codes is None else batch_codes, fields
        )
        for name, values in aligned.items():
            default = np.maximum(to_dense(X), 1) if name is _SHAPES else to_dense(X)
            aligned[name] = self.alignment.map_values(values, default)
        annotations[OUTLIER] = np.zeros(X.shape[0], bool)
        if (model := self.sample_model) is not None and (groups := self.groups) is not None:
            result, labels = model.transform_chunk(X, batch_codes, fields), groups.predict(X)
            aligned = _mix_posteriors(result.layers, aligned, groups.weights[labels])
            weight = float(groups.fractions @ groups.mean_weights)
            points = (
                result.annotations[EMBEDDING] * (1 - weight) ** 0.5,
                annotations[EMBEDDING] * weight**0.5,
            )
            annotations = result.annotations | {
                EMBEDDING: np.hstack(points),
                OUTLIER: groups.is_outlier[labels],
                REFERENCE_WEIGHT: groups.mean_weights[labels],
            }
        estimate, mean, shapes = (
            aligned.get(name, np.empty(0)) for name in (MAIN_LAYER, _MEAN, _SHAPES)
        )
        posterior = Posterior(X, estimate, mean, shapes, self._merge_call_levels())
        return ChunkResult(self.format.compute_layers(posterior, layers), annotations)


def _find_referenced_genes(groups: ReferenceGroups) -> Array:
    return np.asarray(groups.fractions @ groups.weights >= _MIN_EVIDENCE_WEIGHT)


def _mix_posteriors(
    first: dict[Layer, Any], second: dict[Layer, Any], weights: Array
) -> dict[Layer, Any]:
    """Return the weighted means of two posteriors, with the shapes of their weighted variance."""
    mixed = {name: first[name] + weights * (second[name] - first[name]) for name in first}
    if _SHAPES in mixed:
        variance = (1 - weights) * first[_MEAN] ** 2 / first[_SHAPES]
        variance += weights * second[_MEAN] ** 2 / second[_SHAPES]
        shapes = mixed[_MEAN] ** 2 / np.maximum(variance, 1e-30)
        mixed[_SHAPES] = np.where(variance > 1e-30, shapes, first[_SHAPES])
    return mixed


def _calibrate_levels(frozen: ReferenceDenoiser, X: CSR) -> ReferenceDenoiser:
    """Return ``frozen`` with each gene's prior scaled towards its level in the counts ``X``.

    Another chemistry changes a gene's level in all cell types alike.
    """
    model, genes = frozen.reference, frozen.alignment.expressed_gene_indices

    def sum_chunk(chunk: CSR, rows: slice) -> Array:
        counts, expected, _ = predict_expected(model, frozen.alignment.complete_rows(chunk))
        counts = clip_spikes_over_prior(counts, expected)
        halves = to_dense(encode_one_hot(np.arange(rows.start, rows.stop) % 2, 2))
        return np.array([sparse_transpose_matmul(counts, halves).T, halves.T @ expected])[
            :, :, genes
        ]

    observed, expected = np.sum(
        list(ChunkedMatrix(X).map(sum_chunk, model.chunk_size, None)), axis=0
    )
    # Each half of the cells predicts the other, since a cell's own bursts are not a level.
    predicted = [
        expected[::-1] * (observed + shape) / (expected + shape) + 1e-9 for shape in _LEVEL_SHAPES
    ]
    shape = _LEVEL_SHAPES[
        np.argmax([(observed[::-1] * np.log(values) - values).sum() for values in predicted])
    ]
    factors = to_dense(
        shrink_ratios(observed.sum(axis=0), expected.sum(axis=0) + 1e-9, np.full(len(genes), shape))
    )[None, None]
    levels, terms = model.batch_factors
    term = FactorTerm(0, np.zeros(len(model.get_cluster_coordinates()), int), genes, factors)
    return replace(
        frozen, reference=replace(model, batch_factors=BatchFactors(levels, [*terms, term]))
    )


def mix_with_reference(
    frozen: ReferenceDenoiser,
    sample_model: DenoiserModel,
    fit_sample_model: Callable[[CSR], DenoiserModel],
    X: CSR,
    estimator: StackingDenoiser,
    rng: np.random.Generator,
) -> ReferenceDenoiser:
    """Return the mixture whose weights best predict held-out molecules of the cells ``X``."""
    kept, held_out = thin_counts(X, estimator.holdout, rng)
    thinned, alignment, n_genes = (
        fit_sample_model(kept if kept.nnz else X),
        frozen.alignment,
        X.shape[1],
    )
    has_evidence = (
        alignment.map_values(frozen.reference.qvalues, np.ones(n_genes))
        <= estimator.false_discovery_rate
    )
    kinds = np.where(has_evidence, _REFERENCE_EVIDENCE, _NO_EVIDENCE)
    kinds[thinned.qvalues <= estimator.false_discovery_rate] = _SAMPLE_EVIDENCE
    is_expressed = np.isin(
        np.arange(n_genes), alignment.map_genes(alignment.expressed_gene_indices)
    )
    # The levels hold equal fractions of the molecules, by the mean of both profiles.
    profile = alignment.map_values(
        frozen.reference.training.cluster_profiles.sum(axis=0), np.zeros(n_genes)
    )
    profile = profile / profile.sum() + compute_pooled_profile(kept)
    order, levels = np.argsort(profile, kind="stable"), np.empty(n_genes, int)
    levels[order] = np.minimum(np.cumsum(profile[order]) / 2 * _N_LEVELS, _N_LEVELS - 1)
    strata = (1 + kinds * _N_LEVELS + levels) * is_expressed

    def compare_with(reference: ReferenceDenoiser) -> ReferenceGroups:
        models = thinned, replace(reference, format=PosteriorFormat())

        def predict_pair(chunk: CSR) -> tuple[Any, Array]:
            first, second = (model.transform_chunk(chunk).layers[MAIN_LAYER] for model in models)
            return first, np.where(is_expressed, second, first)

        return compare_predictions(
            X, kept, held_out, predict_pair, strata, kinds == _NO_EVIDENCE, thinned.chunk_size, rng
        )

    calibrated = _calibrate_levels(frozen, compare_with(frozen).select_inliers(kept))
    return replace(
        calibrated,
        genes=sample_model.genes if frozen.format.columns is None else frozen.genes,
        sample_model=sample_model,
        groups=compare_with(calibrated),
    )
