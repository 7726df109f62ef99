"""The mixture of a sample's own denoiser and a reference."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from skimpute.imputers._model import EMBEDDING
from skimpute.imputers.batches._factors import BatchFactors, FactorTerm
from skimpute.imputers.reference._alignment import AlignedDenoiser
from skimpute.imputers.reference._comparison import (
    OUTLIER,
    REFERENCE_WEIGHT,
    ReferenceGroups,
    compare_predictions,
)
from skimpute.imputers.stacking._calibration import shrink_ratios
from skimpute.imputers.stacking._fitting import FALSE_DISCOVERY_RATE
from skimpute.imputers.stacking._model import DenoiserModel
from skimpute.imputers.stacking._uncertainty import Posterior, PosteriorModel
from skimpute.preprocessing import clip_spikes_over_prior, thin_counts
from skimpute.utils import (
    CSR,
    Array,
    ChunkedMatrix,
    compute_pooled_profile,
    encode_one_hot,
    sparse_transpose_matmul,
    to_dense,
)

_N_LEVELS = 4
#: The reference's mean weight for a gene from which its evidence is reported for that gene.
_MIN_EVIDENCE_WEIGHT = 0.15
#: The pseudo-molecules that shrink a gene's level in the sample to that in the reference.
_LEVEL_SHAPES = 4.0 ** np.arange(8, -1, -1)
#: The kinds of gene: with evidence of structure in the sample, in the reference only, in neither.
_OWN_EVIDENCE, _REFERENCE_EVIDENCE, _NO_EVIDENCE = range(3)


@dataclass(frozen=True, eq=False, kw_only=True)
class ReferenceMixture(PosteriorModel):
    """Mixes two posteriors, with weights by group of cells and stratum of genes."""

    own: DenoiserModel
    reference: AlignedDenoiser
    groups: ReferenceGroups

    def _mix_annotations(
        self, groups: Array, own: dict[str, Array], reference: dict[str, Array]
    ) -> dict[str, Array]:
        weight = float(self.groups.fractions @ self.groups.mean_weights)
        return own | {
            EMBEDDING: np.hstack(
                [own[EMBEDDING] * (1 - weight) ** 0.5, reference[EMBEDDING] * weight**0.5]
            ),
            OUTLIER: self.groups.is_outlier[groups],
            REFERENCE_WEIGHT: self.groups.mean_weights[groups],
        }

    def _annotate(self, chunk: CSR, batch_codes: Array | None) -> dict[str, Array]:
        return self._mix_annotations(
            self.groups.predict(chunk),
            self.own.annotate_chunk(chunk),
            self.reference.annotate_chunk(chunk),
        )

    def _find_referenced_genes(self) -> Array:
        return np.asarray(self.groups.fractions @ self.groups.weights >= _MIN_EVIDENCE_WEIGHT)

    def iter_posteriors(
        self, X: CSR, batch_codes: Array | None, with_uncertainty: bool
    ) -> Iterator[tuple[Array, Posterior, dict[str, Array]]]:
        own, own_annotations = self.own.predict_posterior(X, batch_codes, with_uncertainty)
        reference, annotations = self.reference.predict_posterior(X, batch_codes, with_uncertainty)
        weights, (mean, shapes) = self.groups.weights[groups := self.groups.predict(X)], own[2:4]
        if with_uncertainty:
            mean = own.mean + weights * (reference.mean - own.mean)
            variance = (
                1 - weights
            ) * own.mean**2 / own.shapes + weights * reference.mean**2 / reference.shapes
            shapes = np.where(variance > 1e-30, mean**2 / np.maximum(variance, 1e-30), own.shapes)
        estimate = own.estimate + weights * (reference.estimate - own.estimate)
        has_own_levels = np.isfinite(own.call_levels) | ~self._find_referenced_genes()
        posterior = Posterior(
            X,
            estimate,
            mean,
            shapes,
            np.where(has_own_levels, own.call_levels, reference.call_levels),
        )
        yield (
            np.arange(X.shape[0]),
            posterior,
            self._mix_annotations(groups, own_annotations, annotations),
        )

    def annotate_genes(self) -> dict[str, Array]:
        qvalues = np.where(
            self._find_referenced_genes(), self.reference.annotate_genes()["qvalue"], np.nan
        )
        return {"qvalue": np.fmin(self.own.qvalues, qvalues)}

    def describe_fit(self) -> dict[str, Any]:
        gain, verdict = self.own.gain + self.groups.gain, self.own.verdict
        if not np.isnan(gain):
            verdict = (
                f"This sample's held-out molecules are predicted {np.expm1(gain / 1000):.1%} "
                f"better than without cell types with the reference, and "
                f"{np.expm1(self.own.gain / 1000):.1%} without it."
            )
        gains = {"gain": np.array([gain]), "gain_without_reference": np.array([self.own.gain])}
        return self.reference.describe_fit() | gains | {"verdict": verdict}


def _calibrate_levels(reference: AlignedDenoiser, X: CSR) -> AlignedDenoiser:
    """Return ``reference`` with each gene's prior scaled towards its level in the counts ``X``.

    Another chemistry changes a gene's level in all cell types alike.
    """
    model, genes = reference.model, reference.alignment.known

    def sum_chunk(chunk: CSR, rows: slice) -> Array:
        counts, expected, _ = model.predict_expected(reference.alignment.complete_rows(chunk))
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
        reference, model=replace(model, batch_factors=BatchFactors(levels, [*terms, term]))
    )


def mix_with_reference(
    reference: AlignedDenoiser,
    fit_own: Callable[[CSR], DenoiserModel],
    own: DenoiserModel,
    X: CSR,
    holdout: float,
    rng: np.random.Generator,
) -> ReferenceMixture:
    """Return the mixture whose weights best predict held-out molecules of the cells ``X``."""
    kept, held_out = thin_counts(X, holdout, rng)
    thinned = fit_own(kept if kept.nnz else X)
    kinds = np.where(
        reference.map_values(reference.model.qvalues, 1) <= FALSE_DISCOVERY_RATE,
        _REFERENCE_EVIDENCE,
        _NO_EVIDENCE,
    )
    kinds[thinned.qvalues <= FALSE_DISCOVERY_RATE] = _OWN_EVIDENCE
    is_known = np.isin(
        np.arange(len(kinds)), reference.alignment.map_genes(reference.alignment.known)
    )
    # The levels hold equal fractions of the molecules, by the mean of both profiles.
    profile = reference.map_values(reference.model.cluster_sums.sum(axis=0), 0)
    profile = profile / profile.sum() + compute_pooled_profile(kept)
    order, levels = np.argsort(profile, kind="stable"), np.empty(len(profile), int)
    levels[order] = np.minimum(np.cumsum(profile[order]) / 2 * _N_LEVELS, _N_LEVELS - 1)
    strata = (1 + kinds * _N_LEVELS + levels) * is_known

    def predict_pair(model: AlignedDenoiser, chunk: CSR) -> tuple[Array, Array]:
        first, second = (
            member.predict_posterior(chunk, None, False)[0].estimate for member in (thinned, model)
        )
        return first, np.where(is_known, second, first)

    def compare_with(model: AlignedDenoiser) -> ReferenceGroups:
        return compare_predictions(
            X,
            kept,
            held_out,
            partial(predict_pair, model),
            strata,
            kinds == _NO_EVIDENCE,
            own.chunk_size,
            rng,
        )

    reference = _calibrate_levels(reference, compare_with(reference).select_inliers(kept))
    groups = compare_with(reference)
    return ReferenceMixture(
        n_features=own.n_features,
        genes=reference.genes if reference.is_subset else own.genes,
        is_subset=reference.is_subset,
        target_sum=reference.target_sum,
        sample_seed=own.sample_seed,
        own=own,
        reference=reference,
        groups=groups,
    )
