"""Fitting the denoiser: the router, the evidence per gene, and one model per part."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy.special import gammaln, xlogy
from scipy.stats import false_discovery_control

from skimpute.imputers._model import describe_sample
from skimpute.imputers.stacking._dispersion import SHAPES, fit_pooled_shapes
from skimpute.imputers.stacking._levels import count_fractions, find_gene_levels
from skimpute.imputers.stacking._model import TissueModel
from skimpute.imputers.stacking._posterior import GeneParameters, MisfitRule, compute_deviances
from skimpute.imputers.stacking._router import TissueRouter
from skimpute.imputers.stacking._score_test import (
    N_FOLDS,
    compute_score_pvalues,
    compute_state_pvalues,
)
from skimpute.imputers.stacking._state_model import StateModel, fit_state_model
from skimpute.preprocessing import clip_spikes
from skimpute.utils import (
    CSR,
    Array,
    ChunkedMatrix,
    Estimator,
    Sample,
    compute_gene_means,
    compute_gene_moments,
    compute_group_sums,
    compute_in_threads,
    compute_pooled_profile,
    compute_row_totals,
    draw_sample,
    encode_one_hot,
    hash_rows,
    predict_centroids,
    replace_data,
    run_concurrently,
    safe_divide,
    select_spaced_indices,
    take_columns,
    to_dense,
)

#: Most genes of real data have structure, so a rate of 0.05 would admit about 4% of null genes.
FALSE_DISCOVERY_RATE = 0.01
#: One part's factorisations use at most this many cells, or a third of ``max_cells`` if more.
_MAX_PART_CELLS = 6000
#: A cell is a misfit from this multiple of the median deviance, or of the number of modules.
_MISFIT_FACTOR = 3
_N_MISFIT_CELLS = 300
#: Identical rows are copies if chance would give a row an equal with less than this probability.
_MAX_COINCIDENCE = 1e-4
#: The cell's total is restored through the structured genes only if they hold this fraction of
#: the molecules. Fewer would be distorted by the noise of all other genes.
_MIN_RESCALED_FRACTION = 0.25
#: A rare gene with a large shape is nearly constant, and such genes correlate through the cell's
#: total. With a shape of at most 20 * sqrt(mean), its own count moves it by 5% or more.
_MAX_SHAPE_PER_SQRT_MEAN = 20


class _PartFit(NamedTuple):
    """What is known of one part before the parts are compared."""

    genes: Array
    state_model: StateModel | None
    #: For each tier, the gamma shapes of ``genes``.
    shapes: Array
    #: The histogram of the fractions of ``genes``, from `count_fractions`.
    histogram: Array
    misfit: MisfitRule | None
    #: Each of ``genes``' held-out gain, in nats per molecule of them all.
    gains: Array


def fit_denoiser(
    sample: Sample,
    templates: Mapping[str, Estimator],
    holdout: float,
    max_cells: int,
    keep_zeros: bool,
    rng: np.random.Generator,
) -> dict[str, Any]:
    """Return the fields of a `DenoiserModel` that are learned from ``sample``."""
    distinct, inverse = _merge_repeated_rows(sample)
    X, totals = distinct.X, compute_row_totals(distinct.X)
    router = TissueRouter(X, rng)
    part_labels = router.predict(X)[0]
    members = [np.flatnonzero(part_labels == part) for part in range(router.n_parts)]
    subsamples = [
        _subsample_part(distinct, rows, max(_MAX_PART_CELLS, max_cells // 3), rng)
        for rows in members
    ]
    generators = [rng.spawn(N_FOLDS) for _ in members]
    results = compute_in_threads(
        lambda task: _test_part(*task), zip(subsamples, generators, strict=True)
    )
    pvalues, pooled = map(list, zip(*results, strict=True))
    overall = pooled[0]
    if router.n_parts > 1:
        design = encode_one_hot(part_labels, router.n_parts)
        overall, between_parts = run_concurrently(
            lambda: _fit_pooled_genes(distinct, clip_spikes(X)),
            lambda: compute_score_pvalues(X, totals, design, [router.n_parts]),
        )
        pvalues.append(between_parts)
    is_detected = compute_gene_moments(X).detected > 0
    qvalues = _adjust_pvalues(np.minimum(len(pvalues) * np.min(pvalues, axis=0), 1), is_detected)
    has_evidence = qvalues <= FALSE_DISCOVERY_RATE

    part_generators = [rng, *rng.spawn(router.n_parts - 1)]

    def fit_part(part: int) -> tuple[_PartFit, Array]:
        has_structure = _adjust_pvalues(pvalues[part], is_detected) <= FALSE_DISCOVERY_RATE
        genes, rows = np.flatnonzero(has_evidence & has_structure), members[part]
        fit, points = _fit_part(
            subsamples[part], genes, pooled[part], templates, holdout, part_generators[part]
        )
        if fit.state_model is not None and len(rows) > len(points):
            points = fit.state_model.embedding.transform(take_columns(X[rows], genes))
        return fit, points

    groups, clusters = np.zeros((2, X.shape[0]), np.int64)
    fits, offsets = [], [(0, 0)]
    for rows, (fit, points) in zip(
        members, compute_in_threads(fit_part, range(router.n_parts)), strict=True
    ):
        groups[rows], clusters[rows], sizes = *offsets[-1], (1, 1)
        if (model := fit.state_model) is not None:
            groups[rows] += model.coarse_groups.predict(points)
            clusters[rows] += predict_centroids(points, model.centroids)
            sizes = model.coarse_groups.n_groups, len(model.centroids)
        fits.append(fit)
        offsets.append((offsets[-1][0] + sizes[0], offsets[-1][1] + sizes[1]))

    statistics = [np.where(has_evidence, part_statistics, overall) for part_statistics in pooled]
    histograms = [
        _build_histogram(fit, part[0], len(rows))
        for fit, part, rows in zip(fits, statistics, members, strict=True)
    ]
    (call_levels, off_levels), sample_fields = run_concurrently(
        lambda: find_gene_levels(histograms),
        lambda: describe_sample(sample, groups[inverse], clusters[inverse]),
    )
    tissues = [
        _build_tissue(fit, part_statistics, off_level * keep_zeros, *offset)
        for fit, part_statistics, off_level, offset in zip(
            fits, statistics, off_levels, offsets, strict=False
        )
    ]
    weights, gains, molecules = _summarize_parts(
        tissues, fits, members, distinct, groups, len(templates) + 2
    )
    return sample_fields | {
        "router": router,
        "tissues": tissues,
        "largest_part": int(
            np.argmax(
                [len(rows) * bool(len(fit.genes)) for rows, fit in zip(members, fits, strict=True)]
            )
        ),
        "qvalues": qvalues,
        "call_levels": call_levels,
        "candidate_names": ["pooled", "group", *templates],
        "weights": to_dense(weights),
        "gain": float(1000 * safe_divide(gains.sum(), molecules.sum())),
        "gene_gain": 1000 * safe_divide(gains, molecules),
    }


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
    is_common = log_probability + np.log(len(keys)) > np.log(_MAX_COINCIDENCE)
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


def _test_part(sample: Sample, generators: list[np.random.Generator]) -> list[Array]:
    """Return the p-values of a part's genes, and the result of `_fit_pooled_genes`."""
    clipped = clip_spikes(sample.X)
    return run_concurrently(
        lambda: compute_state_pvalues(sample.X, clipped, generators),
        lambda: _fit_pooled_genes(sample, clipped),
    )


def _adjust_pvalues(pvalues: Array, is_tested: Array) -> Array:
    """Return Benjamini-Hochberg q-values over the tested genes, and 1 for the others."""
    qvalues = np.ones(len(pvalues))
    qvalues[is_tested] = false_discovery_control(pvalues[is_tested])
    return qvalues


def _fit_part(
    sample: Sample,
    genes: Array,
    pooled: Array,
    templates: Mapping[str, Estimator],
    holdout: float,
    rng: np.random.Generator,
) -> tuple[_PartFit, Array]:
    """Return the fit of a part's structured ``genes``, and the coordinates of its cells."""
    if len(genes) < 2:
        histogram = count_fractions(np.empty((0, 0), np.float32), np.empty(0))
        return _PartFit(genes[:0], None, np.empty((1, 0)), histogram, None, np.empty(0)), np.empty(
            0
        )
    model, mixing, n_held_out, cells, priors = fit_state_model(
        take_columns(sample.X, genes), sample.weight, templates, holdout, rng
    )
    shapes = pooled[2].copy()
    shapes[genes] = mixing.shapes[-1]
    clusters = predict_centroids(cells.points, model.centroids)
    misfit, histogram = run_concurrently(
        lambda: _fit_misfit_rule(sample.X, clusters, genes, priors, pooled[0], shapes),
        lambda: count_fractions(priors, compute_row_totals(sample.X)),
    )
    return _PartFit(
        genes, model, mixing.shapes, histogram, misfit, safe_divide(mixing.gene_gains, n_held_out)
    ), cells.points


def _fit_misfit_rule(
    X: CSR, clusters: Array, genes: Array, priors: Array, profile: Array, shapes: Array
) -> MisfitRule:
    """Return the rule for the counts ``X``, whose structured ``genes`` have ``priors``."""
    sums = compute_group_sums(X, clusters, n_clusters := int(clusters.max()) + 1)
    modules = (
        safe_divide(sums, sums.sum(axis=1, keepdims=True)).argmax(axis=0).astype(np.int32)
        + n_clusters
    )
    modules[genes] -= n_clusters
    rows = select_spaced_indices(len(priors), _N_MISFIT_CELLS)
    expected = np.outer(to_dense(compute_row_totals(X[rows])), to_dense(profile))
    expected[:, genes] = priors[rows]
    deviances = compute_deviances(expected, X[rows], to_dense(shapes), modules, 2 * n_clusters)
    return MisfitRule(
        modules,
        2 * n_clusters,
        to_dense(_MISFIT_FACTOR * np.maximum(np.median(deviances, axis=0), n_clusters)),
    )


def _build_histogram(fit: _PartFit, profile: Array, n_cells: int) -> Array:
    """Return a part's histogram of all genes; those without structure are constant."""
    histogram = count_fractions(to_dense(profile[None]), np.ones(1))
    histogram[:, fit.genes] = safe_divide(fit.histogram, fit.histogram.sum(axis=0))
    return histogram * n_cells


def _fit_pooled_genes(sample: Sample, clipped: CSR) -> Array:
    """Return each gene's fraction, mean count, gamma shape and molecules, without structure."""
    totals, mean = compute_row_totals(sample.X), compute_gene_means(clipped, sample.weight)
    fractions = mean / np.mean(totals * sample.weight)
    return np.array([fractions, mean, fit_pooled_shapes(clipped, totals), mean * len(totals)])


def _build_tissue(
    fit: _PartFit, statistics: Array, off_level: Array, first_group: int, first_cluster: int
) -> TissueModel:
    profile, mean, pooled_shapes, molecules = statistics
    is_structured = np.zeros(len(profile))
    is_structured[fit.genes] = 1
    shapes = np.tile(pooled_shapes, (len(fit.shapes), 1))
    shapes[:, fit.genes] = fit.shapes
    # The prior's mean is itself estimated, with a relative variance of 1 / molecules.
    uncertainty_shapes = 1 / (1 / shapes + 1 / np.maximum(molecules, 1))
    shapes = np.maximum(np.minimum(shapes, _MAX_SHAPE_PER_SQRT_MEAN * np.sqrt(mean)), SHAPES[0])
    parameters = [
        GeneParameters(
            *to_dense(
                np.array(
                    [is_structured, shape, np.where(mean > 0, mean / (mean + shape), 1), off_level]
                )
            )
        )
        for shape in shapes
    ]
    rescale = bool(profile[fit.genes].sum() >= _MIN_RESCALED_FRACTION)
    return TissueModel(
        to_dense(profile),
        fit.genes,
        fit.state_model,
        parameters,
        to_dense(uncertainty_shapes),
        rescale,
        first_group,
        first_cluster,
        fit.misfit,
    )


def _summarize_parts(
    tissues: list[TissueModel],
    fits: list[_PartFit],
    members: list[Array],
    sample: Sample,
    groups: Array,
    n_candidates: int,
) -> tuple[Array, Array, Array]:
    """Return each gene's mean candidate weights, its held-out gain in nats, and its molecules."""
    n_genes, totals = sample.X.shape[1], compute_row_totals(sample.X)
    weights, (gains, molecules) = np.zeros((n_candidates, n_genes)), np.zeros((2, n_genes))
    overall = compute_pooled_profile(sample.X, sample.weight)
    for tissue, fit, rows in zip(tissues, fits, members, strict=True):
        part_molecules = (sample.weight * totals)[rows].sum() * tissue.profile
        part_weights = np.zeros_like(weights)
        part_weights[0] = 1
        if (model := tissue.state_model) is not None:
            tiers = model.tiers[groups[rows] - tissue.first_group]
            tier_fractions = (
                np.bincount(tiers, sample.weight[rows], len(model.weights))
                / sample.weight[rows].sum()
            )
            part_weights[:, tissue.genes] = np.tensordot(tier_fractions, model.weights, 1)
            gains[tissue.genes] += part_molecules[tissue.genes].sum() * fit.gains
        if len(tissues) > 1:
            # The Poisson divergence of the part's profile, times the weight that the update leaves
            # it.
            divergence = xlogy(tissue.profile, tissue.profile / overall) - tissue.profile + overall
            shapes = tissue.parameters[0].shape
            gains += (
                divergence
                * (shapes / (shapes + totals[rows].mean() * tissue.profile)) ** 2
                * part_molecules.sum()
            )
        weights += part_weights * sample.weight[rows].sum() / sample.weight.sum()
        molecules += part_molecules
    return weights, gains, molecules
