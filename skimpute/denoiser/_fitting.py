"""Fitting the denoiser: the router, the evidence per gene, and one model per part."""

from collections.abc import Mapping
from functools import partial
from operator import call
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy.special import gammaln, xlogy
from scipy.stats import false_discovery_control

from skimpute.core import TrainingData, summarize_training
from skimpute.denoiser._embedding import WithinBatchEmbedding
from skimpute.denoiser._levels import find_gene_levels
from skimpute.denoiser._model import DenoiserModel, PartModel
from skimpute.denoiser._part_fitting import (
    PartFit,
    PooledGenes,
    build_histogram,
    build_part_model,
    estimate_cluster_profiles,
    fit_part,
    fit_pooled_genes,
)
from skimpute.denoiser._router import PartRouter
from skimpute.denoiser._score_test import (
    compute_score_pvalues,
    find_evidence,
)
from skimpute.denoiser._uncertainty import PosteriorFormat
from skimpute.preprocessing import clip_spikes, resolve_count_type
from skimpute.utils import (
    Array,
    ChunkedMatrix,
    Estimator,
    Sample,
    compute_gene_moments,
    compute_pooled_profile,
    compute_row_totals,
    draw_sample,
    draw_seed,
    encode_one_hot,
    hash_rows,
    map_in_threads,
    replace_data,
    safe_divide,
    to_dense,
)

#: One part's factorisations use at most this many cells, or a third of ``max_cells`` if more.
_MAX_PART_CELLS = 6000
#: Identical rows are copies if chance would give a row an equal with less than this probability.
_MAX_COLLISION_PROBABILITY = 1e-4


class DenoiserSettings(NamedTuple):
    """The parameters of `StackingDenoiser` that its fit reads."""

    candidates: Mapping[str, Estimator]
    holdout: float
    max_cells: int
    keep_zeros: bool
    target_sum: float | None
    false_discovery_rate: float


def fit_denoiser(
    data: TrainingData, settings: DenoiserSettings, rng: np.random.Generator
) -> DenoiserModel:
    """Return the model of ``data``."""
    sample, inverse = _merge_repeated_rows(data.sample)
    X, totals = sample.X, compute_row_totals(sample.X)
    router = PartRouter(X, rng)
    labels = router.predict(X)[0]
    members = [np.flatnonzero(labels == part) for part in range(router.n_parts)]
    part_size = max(_MAX_PART_CELLS, settings.max_cells // 3)
    subsamples = [_subsample_part(sample, rows, part_size, rng) for rows in members]
    tasks = [(subsample, rng.spawn(1)[0]) for subsample in subsamples]
    evidence, pooled = map(
        list, zip(*map_in_threads(lambda task: _test_part(*task), tasks), strict=True)
    )
    overall, pvalues = pooled[0], [part.pvalues for part in evidence]
    if router.n_parts > 1:
        overall, design = (
            fit_pooled_genes(sample, clip_spikes(X)),
            encode_one_hot(labels, router.n_parts),
        )
        pvalues.append(compute_score_pvalues(X, totals, design, [router.n_parts]))
    is_detected = compute_gene_moments(X).detected > 0
    qvalues = _adjust_pvalues(np.minimum(len(pvalues) * np.min(pvalues, axis=0), 1), is_detected)
    has_evidence = is_detected & (qvalues <= settings.false_discovery_rate)
    generators = [rng, *rng.spawn(router.n_parts - 1)]

    def fit_structured_genes(part: int) -> PartFit:
        has_structure = _adjust_pvalues(pvalues[part], is_detected) <= settings.false_discovery_rate
        return fit_part(
            X[members[part]] if router.n_parts > 1 else X,
            subsamples[part],
            np.flatnonzero(has_evidence & has_structure),
            evidence[part],
            pooled[part],
            settings.candidates,
            settings.holdout,
            generators[part],
        )

    fits = list(map_in_threads(fit_structured_genes, range(router.n_parts)))
    # A gene without evidence does not differ between the parts either.
    pooled = [PooledGenes(*np.where(has_evidence, statistics, overall)) for statistics in pooled]
    call_levels, off_levels = find_gene_levels(
        list(map(build_histogram, fits, pooled)),
        [float(np.median(totals[rows])) for rows in members],
    )
    groups, n_groups = np.empty(len(labels), np.int64), 0
    parts, profiles = [], np.empty((0, X.shape[1]))
    for rows, fit, statistics, off_level in zip(members, fits, pooled, off_levels, strict=True):
        parts.append(
            build_part_model(
                fit, statistics, off_level * settings.keep_zeros, n_groups, len(profiles)
            )
        )
        profiles = np.vstack(
            [profiles, totals[rows].sum() * estimate_cluster_profiles(fit, statistics)]
        )
        groups[rows], n_groups = n_groups + fit.groups, n_groups + fit.n_groups
    names = ["pooled", "group", *settings.candidates]
    weights, gains, molecules = _summarize_parts(parts, fits, members, sample, len(names))
    if resolve_count_type(data.count_type, data.sample.X) != "umi":
        gains[:] = np.nan
    gain = float(1000 * gains.sum() / molecules.sum())
    return DenoiserModel(
        n_features=X.shape[1],
        genes=np.arange(X.shape[1]) if data.named_genes is None else data.named_genes,
        training=summarize_training(data, groups[inverse], profiles),
        router=router,
        parts=parts,
        largest_part=int(np.argmax([len(fit.groups) * bool(fit.mixture) for fit in fits])),
        qvalues=qvalues,
        call_levels=call_levels,
        candidate_names=names,
        weights=to_dense(weights),
        gain=gain,
        gene_gain=1000 * gains * safe_divide(1, molecules),
        verdict=_format_verdict(gain, int(has_evidence.sum()), int(is_detected.sum())),
        format=PosteriorFormat(data.named_genes, settings.target_sum, draw_seed(rng)),
        embedding=_embed_within_batches(sample, data.strata, rng),
    )


def _embed_within_batches(
    sample: Sample, strata: Array | None, rng: np.random.Generator
) -> WithinBatchEmbedding | None:
    if strata is None or not strata.any():
        return None
    return WithinBatchEmbedding(sample.X, strata[sample.indices], rng)


def _merge_repeated_rows(sample: Sample) -> tuple[Sample, Array]:
    """Return ``sample`` with one row for each set of copies, and each row's index in it.

    Copies share their noise, which would pass for structure. Shallow cells are equal by chance.
    """
    X, keys = sample.X, hash_rows(sample.X)
    if len(np.unique(keys)) == len(keys):
        return sample, np.arange(len(keys))
    log_terms = X.data * np.log(compute_pooled_profile(X))[X.indices] - gammaln(X.data + 1.0)
    log_probability = gammaln(compute_row_totals(X) + 1) + compute_row_totals(
        replace_data(X, log_terms)
    )
    is_common = log_probability + np.log(len(keys)) > np.log(_MAX_COLLISION_PROBABILITY)
    inverse = pd.factorize(np.where(is_common, np.arange(len(keys), dtype=np.uint64), keys))[0]
    rows = np.unique(inverse, return_index=True)[1]
    weight = np.bincount(inverse, sample.weight) / np.bincount(inverse)
    return Sample(X[rows], sample.indices[rows], weight / weight.mean()), inverse


def _subsample_part(
    sample: Sample, rows: Array, max_cells: int, rng: np.random.Generator
) -> Sample:
    X = sample.X if len(rows) == len(sample.indices) else sample.X[rows]
    X, indices, weight = draw_sample(ChunkedMatrix(X), max_cells, rng)
    weight = weight * sample.weight[rows[indices]]
    return Sample(X, rows[indices], weight / weight.mean())


def _adjust_pvalues(pvalues: Array, is_tested: Array) -> Array:
    """Return Benjamini-Hochberg q-values over the tested genes, and 1 for the others."""
    qvalues = np.ones(len(pvalues))
    qvalues[is_tested] = false_discovery_control(pvalues[is_tested])
    return qvalues


def _test_part(sample: Sample, rng: np.random.Generator) -> list[Any]:
    """Return a part's `Evidence` and `PooledGenes`."""
    clipped = clip_spikes(sample.X)
    tasks = [
        partial(find_evidence, sample.X, clipped, rng),
        partial(fit_pooled_genes, sample, clipped),
    ]
    return list(map_in_threads(call, tasks))


def _summarize_parts(
    parts: list[PartModel],
    fits: list[PartFit],
    members: list[Array],
    sample: Sample,
    n_candidates: int,
) -> tuple[Array, Array, Array]:
    """Return each gene's mean candidate weights, its held-out gain in nats, and its molecules."""
    n_genes, totals = sample.X.shape[1], compute_row_totals(sample.X)
    weights, (gains, molecules) = np.zeros((n_candidates, n_genes)), np.zeros((2, n_genes))
    overall = compute_pooled_profile(sample.X, sample.weight)
    for part, fit, rows in zip(parts, fits, members, strict=True):
        cell_weights = sample.weight[rows]
        part_molecules = cell_weights @ totals[rows] * part.profile
        part_weights = np.zeros_like(weights)
        part_weights[0] = 1
        if (mixture := part.mixture) is not None:
            part_weights[:, part.genes] = mixture.weights[0]
            gains[part.genes] += part_molecules[part.genes].sum() * fit.gains
        if len(parts) > 1:
            # The Poisson divergence of the part's profile, times its weight after the update.
            divergence = xlogy(part.profile, part.profile / overall) - part.profile + overall
            shapes = part.parameters[0].shape
            prior_weights = shapes / (shapes + totals[rows].mean() * part.profile)
            gains += divergence * prior_weights**2 * part_molecules.sum()
        weights += part_weights * cell_weights.sum() / sample.weight.sum()
        molecules += part_molecules
    return weights, gains, molecules


def _format_verdict(gain: float, n_structured: int, n_detected: int) -> str:
    if np.isnan(gain):
        return (
            "No gain can be claimed: these values do not look like UMI counts, so splitting "
            "them only rewards copying the input. CPARIImputer suits read counts and TPM."
        )
    if gain > 0:
        others = "; the others were only shrunk towards their mean" * (n_structured < n_detected)
        return (
            f"Held-out molecules are predicted {np.expm1(gain / 1000):.1%} better than "
            f"without cell types. {n_structured:,} genes depend on cell state{others}."
        )
    return (
        "No gain: no smoother predicts held-out molecules better than the pooled "
        "profile, so counts were only shrunk towards it. Use the raw counts."
    )
