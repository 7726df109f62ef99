"""Fitting a `DenoiserModel`: partition, evidence per gene, and one model per part."""

from collections.abc import Mapping
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from scipy.special import xlogy
from scipy.stats import false_discovery_control

from skimpute.imputers.stacking._dispersion import SHAPES, fit_pooled_shapes
from skimpute.imputers.stacking._evidence import compute_score_pvalues, compute_state_pvalues
from skimpute.imputers.stacking._model import DenoiserModel, Part
from skimpute.imputers.stacking._partition import Partition
from skimpute.imputers.stacking._posterior import GeneParameters, clip_spikes
from skimpute.imputers.stacking._state_model import StateModel
from skimpute.utils import (
    CSR,
    Array,
    ChunkedMatrix,
    Estimator,
    Sample,
    compute_gene_moments,
    compute_group_sums,
    compute_pooled_profile,
    compute_row_totals,
    draw_sample,
    encode_one_hot,
    predict_centroids,
    safe_divide,
    take_columns,
    to_dense,
)

#: Most genes of real data have structure, so a rate of 0.05 would admit about 4% of null genes.
FALSE_DISCOVERY_RATE = 0.01
#: One part's neighbour search and factorisations use at most this many cells, or a third of
#: ``max_cells`` if that is more.
_MAX_PART_CELLS = 6000
#: A gene is off where its prior is below this fraction of its highest cluster level.
_OFF_FRACTION = 1 / 25
#: ...and below this count at the mean depth. Above it, zeros are mostly sampling noise.
_MAX_OFF_COUNT = 0.15
#: A gene can be off only if some cluster has this mean count. For a rarer gene the cluster levels
#: are too noisy to tell off from on.
_MIN_MARKER_COUNT = 0.25
#: Markers of other parts are off in a part, the rarest first, up to this fraction of its molecules.
#: Without a limit, a tissue would lose every gene that another tissue expresses more highly.
_MAX_FOREIGN_FRACTION = 5e-4
#: Pseudo-cells of the pooled profile per cluster, so that a tiny cluster sets no peak level.
_CLUSTER_PRIOR_CELLS = 10
#: The cell's total is restored through the structured genes only if they hold this fraction of
#: the molecules. Fewer would be distorted by the noise of all other genes.
_MIN_RESCALED_FRACTION = 0.25
#: A rare gene with a large shape is nearly constant, and such genes correlate through the cell's
#: total. With a shape of at most 20 * sqrt(mean), its own count moves it by 5% or more.
_MAX_SHAPE_PER_SQRT_MEAN = 20


class FitResult(NamedTuple):
    """A fitted model, with each gene's q-value and each sampled cell's labels."""

    model: DenoiserModel
    qvalues: Array
    parts: Array
    groups: Array
    clusters: Array


def fit_model(
    sample: Sample,
    templates: Mapping[str, Estimator],
    holdout: float,
    max_cells: int,
    rng: np.random.Generator,
    n_jobs: int | None,
) -> FitResult:
    """Fit the model to ``sample``."""
    X, totals = sample.X, compute_row_totals(sample.X)
    partition = Partition(X, rng)
    part_labels = partition.predict(X)
    members = [np.flatnonzero(part_labels == part) for part in range(partition.n_parts)]
    subsamples = [
        _subsample_part(sample, rows, max(_MAX_PART_CELLS, max_cells // 3), rng) for rows in members
    ]
    clipped = [clip_spikes(subsample.X) for subsample in subsamples]
    pvalues = [
        compute_state_pvalues(s.X, c, rng, n_jobs) for s, c in zip(subsamples, clipped, strict=True)
    ]
    pooled = [_fit_pooled_genes(s, c) for s, c in zip(subsamples, clipped, strict=True)]
    overall = pooled[0]
    if partition.n_parts > 1:
        design = encode_one_hot(part_labels, partition.n_parts)
        overall = _fit_pooled_genes(sample, clip_spikes(X))
        pvalues.append(compute_score_pvalues(X, totals, design, [partition.n_parts]))
    is_detected = compute_gene_moments(X).detected > 0
    qvalues = _adjust_pvalues(np.minimum(len(pvalues) * np.min(pvalues, axis=0), 1), is_detected)
    has_evidence = qvalues <= FALSE_DISCOVERY_RATE

    state_models, part_genes = [], []
    groups, clusters = np.zeros((2, X.shape[0]), np.int64)
    offsets = [(0, 0)]
    for rows, subsample, part_pvalues in zip(members, subsamples, pvalues, strict=False):
        genes = np.flatnonzero(
            has_evidence & (_adjust_pvalues(part_pvalues, is_detected) <= FALSE_DISCOVERY_RATE)
        )
        groups[rows], clusters[rows] = offsets[-1]
        model, sizes = None, (1, 1)
        if len(genes) > 1:
            model = StateModel(
                take_columns(subsample.X, genes), subsample.weight, templates, holdout, rng, n_jobs
            )
            points = model.points
            if len(rows) > len(points):
                points = model.embedding.transform(take_columns(X[rows], genes))
            groups[rows] += model.coarse_groups.predict(points)
            clusters[rows] += predict_centroids(points, model.centroids)
            sizes = model.coarse_groups.n_groups, len(model.centroids)
        state_models.append(model)
        part_genes.append(genes if model else genes[:0])
        offsets.append((offsets[-1][0] + sizes[0], offsets[-1][1] + sizes[1]))

    off_levels = _compute_off_levels(X, clusters, [first_cluster for _, first_cluster in offsets])
    parts = [
        Part(
            *_build_parameters(
                np.where(has_evidence, own, overall), genes, model, off_level * has_evidence
            ),
            *offset,
        )
        for own, genes, model, off_level, offset in zip(
            pooled, part_genes, state_models, off_levels, offsets, strict=False
        )
    ]
    return FitResult(DenoiserModel(partition, parts), qvalues, part_labels, groups, clusters)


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


def _compute_off_levels(X: CSR, clusters: Array, first_clusters: list[int]) -> list[Array]:
    """Return, for each part, the fraction below which each gene is off; 0 if it is never off."""
    all_sums = compute_group_sums(X, clusters, first_clusters[-1])
    all_sizes = np.bincount(clusters, minlength=first_clusters[-1])
    peaks, profiles, limits = [], [], []
    for start, stop in pairwise(first_clusters):
        sums, sizes = all_sums[start:stop], all_sizes[start:stop]
        profiles.append(sums.sum(axis=0) / sums.sum())
        limits.append(_MAX_OFF_COUNT * sizes.sum() / sums.sum())
        sums = sums + _CLUSTER_PRIOR_CELLS * sums.sum(axis=0) / sizes.sum()
        is_marker = (sums / (sizes + _CLUSTER_PRIOR_CELLS)[:, None]).max(
            axis=0
        ) >= _MIN_MARKER_COUNT
        peaks.append((sums / sums.sum(axis=1, keepdims=True)).max(axis=0) * is_marker)
    levels, overall_peak = [], np.max(peaks, axis=0)
    for peak, profile, limit in zip(peaks, profiles, limits, strict=True):
        foreign = np.flatnonzero((profile < _OFF_FRACTION * overall_peak) & (peak < overall_peak))
        foreign = foreign[np.argsort(profile[foreign], kind="stable")]
        foreign = foreign[np.cumsum(profile[foreign]) <= _MAX_FOREIGN_FRACTION]
        level = _OFF_FRACTION * peak
        level[foreign] = _OFF_FRACTION * overall_peak[foreign]
        levels.append(np.minimum(level, limit))
    return levels


def _fit_pooled_genes(sample: Sample, clipped: CSR) -> Array:
    """Return each gene's fraction, mean count, gamma shape and molecules, without structure."""
    totals, mean = compute_row_totals(sample.X), compute_gene_moments(clipped, sample.weight).mean
    fractions = mean / np.mean(totals * sample.weight)
    return np.array([fractions, mean, fit_pooled_shapes(clipped, totals), mean * len(totals)])


def _build_parameters(
    pooled: Array, genes: Array, model: StateModel | None, off_level: Array
) -> tuple[Array, Array, StateModel | None, list[GeneParameters], Array, bool]:
    """Return the leading fields of a `Part`."""
    profile, mean, pooled_shapes, molecules = pooled
    is_structured = np.zeros(len(profile))
    is_structured[genes] = 1
    shapes = np.tile(pooled_shapes, (1 if model is None else len(model.mixing.shapes), 1))
    if model is not None:
        shapes[:, genes] = model.mixing.shapes
    # The prior's mean is itself estimated, with a relative variance of 1 / molecules.
    uncertainty_shapes = 1 / (1 / shapes + 1 / np.maximum(molecules, 1))
    shapes = np.maximum(np.minimum(shapes, _MAX_SHAPE_PER_SQRT_MEAN * np.sqrt(mean)), SHAPES[0])
    parameters = [
        GeneParameters(
            *to_dense(
                [is_structured, shape, np.where(mean > 0, mean / (mean + shape), 1), off_level]
            )
        )
        for shape in shapes
    ]
    rescale = bool(profile[genes].sum() >= _MIN_RESCALED_FRACTION)
    return to_dense(profile), genes, model, parameters, to_dense(uncertainty_shapes), rescale


def summarize_fit(
    result: FitResult, sample: Sample, holdout: float, n_candidates: int
) -> tuple[Array, Array, Array]:
    """Return each gene's mean candidate weights, held-out gain in nats, and held-out molecules."""
    n_genes, totals = sample.X.shape[1], compute_row_totals(sample.X)
    weights, (gains, molecules) = np.zeros((n_candidates, n_genes)), np.zeros((2, n_genes))
    overall = compute_pooled_profile(sample.X, sample.weight)
    for index, part in enumerate(result.model.parts):
        rows = result.parts == index
        part_molecules = holdout * (sample.weight * totals)[rows].sum() * part.profile
        part_weights = np.zeros_like(weights)
        part_weights[0] = 1
        if (model := part.state_model) is not None:
            tiers = model.mixing.tiers[result.groups[rows] - part.first_group]
            tier_fractions = (
                np.bincount(tiers, sample.weight[rows], len(model.mixing.weights))
                / sample.weight[rows].sum()
            )
            part_weights[:, part.genes] = np.tensordot(tier_fractions, model.mixing.weights, 1)
            scale = safe_divide(part_molecules[part.genes].sum(), model.held_out_molecules.sum())
            gains[part.genes] += scale * model.mixing.gene_gains
        if len(result.model.parts) > 1:
            gains += _compute_part_gain(part, overall, totals[rows].mean()) * part_molecules.sum()
        weights += part_weights * sample.weight[rows].sum() / sample.weight.sum()
        molecules += part_molecules
    return weights, gains, molecules


def _compute_part_gain(part: Part, overall: Array, depth: float) -> Array:
    """Return each gene's gain per molecule of a part's profile over the ``overall`` one, in nats.

    It is the Poisson divergence, times the weight that the update leaves to the prior.
    """
    divergence = xlogy(part.profile, part.profile / overall) - part.profile + overall
    shapes = part.parameters[0].shape
    return np.asarray(divergence * (shapes / (shapes + depth * part.profile)) ** 2)
