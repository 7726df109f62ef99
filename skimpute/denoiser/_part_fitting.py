"""Fitting the model of one part, given its genes with evidence of structure."""

from collections.abc import Mapping
from operator import call
from typing import NamedTuple

import numpy as np

from skimpute.denoiser._dispersion import SHAPES, fit_pooled_shapes
from skimpute.denoiser._levels import count_fractions
from skimpute.denoiser._mixture import Mixture, fit_mixture
from skimpute.denoiser._model import PartModel
from skimpute.denoiser._posterior import GeneParameters, MisfitRule, compute_deviances
from skimpute.denoiser._score_test import Evidence
from skimpute.utils import (
    CSR,
    Array,
    Estimator,
    Sample,
    compute_gene_means,
    compute_group_sums,
    compute_row_totals,
    encode_sparse_one_hot,
    map_in_threads,
    predict_centroids,
    safe_divide,
    select_spaced_indices,
    take_columns,
    to_dense,
)

#: A cell is a misfit from this multiple of the median deviance, or of the number of clusters.
_MISFIT_FACTOR = 3
_N_MISFIT_CELLS = 300
#: The cell's total is restored through the structured genes only if they hold this fraction of
#: the molecules. Fewer would be distorted by the noise of all other genes.
_MIN_RESCALED_FRACTION = 0.25
#: A rare gene with a large shape is nearly constant, and such genes correlate through the cell's
#: total. With a shape of at most 30 * sqrt(mean), its own count moves it by 3% or more.
_MAX_SHAPE_PER_SQRT_MEAN = 30
#: A relative variance that the counts cannot tell from none, and that error bars must allow for.
_UNRESOLVED_VARIANCE = 1 / 16


class PooledGenes(NamedTuple):
    """The statistics of each gene, if it has no structure."""

    fractions: Array
    means: Array
    shapes: Array
    molecules: Array


class PartFit(NamedTuple):
    """What is known of one part before the parts are compared."""

    genes: Array
    mixture: Mixture | None
    misfit: MisfitRule | None
    #: The gamma shapes of ``genes``.
    shapes: Array
    #: The histogram of the fractions of ``genes``, from `count_fractions`.
    histogram: Array
    #: Each of ``genes``' held-out gain, in nats per molecule of them all.
    gains: Array
    #: The group of each of the part's cells, and the number of groups.
    groups: Array
    n_groups: int
    #: By cluster, its fraction of the molecules and the expected fraction in each of ``genes``.
    cluster_fractions: Array
    cluster_estimates: Array


def fit_pooled_genes(sample: Sample, clipped: CSR) -> PooledGenes:
    """Return the statistics of ``sample``, whose counts without spikes are ``clipped``."""
    totals, means = compute_row_totals(sample.X), compute_gene_means(clipped, sample.weight)
    return PooledGenes(
        fractions=means / np.mean(totals * sample.weight),
        means=means,
        shapes=fit_pooled_shapes(clipped, totals),
        molecules=means * len(totals),
    )


def fit_part(
    X: CSR,
    sample: Sample,
    genes: Array,
    evidence: Evidence,
    pooled: PooledGenes,
    unfitted_candidates: Mapping[str, Estimator],
    holdout: float,
    rng: np.random.Generator,
) -> PartFit:
    """Return the fit of the structured ``genes`` to a ``sample`` of the part's cells ``X``."""
    if len(genes) < 2:
        return PartFit(
            genes=genes[:0],
            mixture=None,
            misfit=None,
            shapes=np.empty(0),
            histogram=count_fractions(np.empty((0, 0), np.float32), np.empty(0)),
            gains=np.empty(0),
            groups=np.zeros(X.shape[0], np.int64),
            n_groups=1,
            cluster_fractions=np.ones(1),
            cluster_estimates=np.empty((1, 0)),
        )
    mixture, mixing, cells, priors = fit_mixture(
        sample, genes, evidence, unfitted_candidates, holdout, rng
    )
    shapes, totals = pooled.shapes.copy(), compute_row_totals(sample.X)
    shapes[genes] = mixing.shapes
    clusters, groups = predict_centroids(cells.points, mixture.centroids), cells.groups
    if X.shape[0] > len(groups):
        groups = mixture.coarse_groups.predict(mixture.embedding.transform(take_columns(X, genes)))
    members = encode_sparse_one_hot(clusters, len(mixture.centroids)).T.tocsr()
    misfit, histogram, estimates = map_in_threads(
        call,
        [
            lambda: _fit_deviance_thresholds(
                sample.X, clusters, genes, priors, pooled.fractions, shapes
            ),
            lambda: count_fractions(priors, totals),
            lambda: members @ priors,
        ],
    )
    return PartFit(
        genes=genes,
        mixture=mixture,
        misfit=misfit,
        shapes=mixing.shapes,
        histogram=histogram,
        gains=mixing.gains,
        groups=groups,
        n_groups=mixture.coarse_groups.n_groups,
        cluster_fractions=members @ totals / totals.sum(),
        cluster_estimates=estimates / totals.sum(),
    )


def _fit_deviance_thresholds(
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


def build_histogram(fit: PartFit, pooled: PooledGenes) -> Array:
    """Return a part's histogram of all genes; those without structure are constant."""
    histogram = count_fractions(to_dense(pooled.fractions[None]), np.ones(1))
    histogram[:, fit.genes] = safe_divide(fit.histogram, fit.histogram.sum(axis=0))
    return histogram * len(fit.groups)


def estimate_cluster_profiles(fit: PartFit, pooled: PooledGenes) -> Array:
    """Return the expected fraction of a part's molecules in each cluster and gene."""
    profiles = np.outer(fit.cluster_fractions, pooled.fractions)
    profiles[:, fit.genes] = fit.cluster_estimates
    return profiles


def build_part_model(
    fit: PartFit, pooled: PooledGenes, off_levels: Array, first_group: int, first_cluster: int
) -> PartModel:
    """Return the model of all genes."""
    is_structured, means = np.isin(np.arange(len(off_levels)), fit.genes), pooled.means
    shapes = pooled.shapes.copy()
    shapes[fit.genes] = fit.shapes
    limited = np.minimum(shapes, _MAX_SHAPE_PER_SQRT_MEAN * np.sqrt(means)).clip(SHAPES[0])
    parameters = GeneParameters(
        is_structured=to_dense(is_structured),
        shape=to_dense(limited),
        count_weight=to_dense(np.where(means > 0, means / (means + limited), 1)),
        off_level=to_dense(off_levels),
    )
    # The prior's mean is itself estimated, with a relative variance of 1 / molecules.
    variances = 1 / shapes + 1 / np.maximum(pooled.molecules, 1) + _UNRESOLVED_VARIANCE
    return PartModel(
        profile=to_dense(pooled.fractions),
        genes=fit.genes,
        mixture=fit.mixture,
        parameters=[parameters],
        uncertainty_shapes=to_dense(1 / variances)[None],
        rescale=bool(pooled.fractions[fit.genes].sum() >= _MIN_RESCALED_FRACTION),
        first_group=first_group,
        first_cluster=first_cluster,
        misfit=fit.misfit,
    )
