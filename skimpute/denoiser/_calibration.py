"""Local calibration: where a cluster's raw counts contradict the mixture, the counts win."""

from typing import NamedTuple

import numpy as np
from scipy.special import expit, gammaln, logit, xlogy

from skimpute.preprocessing import clip_spikes_over_prior
from skimpute.utils import (
    Array,
    CellFeatures,
    combine_rows,
    compute_centroids,
    compute_group_sums,
    draw_seed,
    encode_sparse_one_hot,
    find_pools,
    map_in_threads,
    map_row_slices,
    perturb_sums,
    predict_centroids,
    register_state,
    select_spaced_indices,
    to_dense,
)

#: The mean cluster size of each clustering. Their average has no sharp borders.
_CLUSTER_SIZES = (80, 40, 56)
#: The grid of negative binomial shapes for a cluster's sum, around its expectation.
_SHAPES = 2.0 ** np.arange(-2, 11)
#: Bin edges, in log2, of a cluster's level over the gene's peak, and of the peak over the mean.
_LEVEL_EDGES, _CONTRAST_EDGES = (-4, -3, -2, -1), (1, 2, 3)
#: The (cluster, gene) pairs per stratum on which its shape is fitted.
_MAX_STRATUM_PAIRS = 1500
#: The prior probability and the shape of a pair with a large residual. A stratum's own shape
#: follows its many ordinary pairs, and would correct such a pair only in part.
_MISFIT_PROBABILITY, _MISFIT_SHAPE = 0.01, 1.0


@register_state("local_calibration", {"centroids": "_ components", "factors": "_ _"})
class LocalCalibration(NamedTuple):
    """Several clusterings, and a factor for each of their clusters and each gene."""

    centroids: list[Array]
    factors: Array

    def predict(self, points: Array) -> Array:
        """Return each cell's factors: the mean over its clusters."""
        offsets = np.cumsum([0, *map(len, self.centroids)])[:-1]
        rows = np.column_stack([predict_centroids(points, c) for c in self.centroids]) + offsets
        return combine_rows(self.factors, rows, np.full(rows.shape, 1 / len(offsets)))


def find_clusterings(points: Array, min_clusters: int, rng: np.random.Generator) -> list[Array]:
    """Return the centroids of each clustering; the first defines the model's clusters."""

    def find_clusters(task: tuple[int, int]) -> Array:
        return compute_centroids(
            points, find_pools(points, max(len(points) // task[0], min_clusters), task[1])
        )

    return list(map_in_threads(find_clusters, [(size, draw_seed(rng)) for size in _CLUSTER_SIZES]))


def fit_calibration(centroids: list[Array], cells: CellFeatures, priors: Array) -> LocalCalibration:
    """Return the factors ``(observed + shape) / (expected + shape)`` for the cells' ``priors``."""

    # A stray cell's large count would otherwise raise its whole cluster.
    counts = clip_spikes_over_prior(cells.counts, priors)

    def sum_clusters(cluster_centroids: Array) -> tuple[Array, Array]:
        labels, n_clusters = (
            predict_centroids(cells.points, cluster_centroids),
            len(cluster_centroids),
        )
        expected = encode_sparse_one_hot(labels, n_clusters).T.tocsr() @ priors
        return to_dense(compute_group_sums(counts, labels, n_clusters)), expected

    observed, expected = map(np.vstack, zip(*map_in_threads(sum_clusters, centroids), strict=True))
    expected += np.float32(1e-9)
    fractions = expected / expected.sum(axis=1, keepdims=True)
    peak = fractions.max(axis=0)
    contrast = peak * expected.sum() / expected.sum(axis=0)
    strata = np.digitize(np.log2(contrast), _CONTRAST_EDGES).astype(np.uint8)
    for edge in _LEVEL_EDGES:
        strata = strata + (fractions > peak * 2.0**edge) * np.uint8(len(_CONTRAST_EDGES) + 1)

    def fit_stratum(stratum: int) -> float:
        pairs = np.flatnonzero(strata == stratum)
        pairs = pairs[select_spaced_indices(len(pairs), _MAX_STRATUM_PAIRS)]
        return fit_sum_shape(observed.take(pairs), expected.take(pairs))

    shapes = to_dense(np.array(list(map_in_threads(fit_stratum, range(int(strata.max()) + 1)))))
    factors = map_row_slices(
        lambda rows: shrink_ratios(
            perturb_sums(observed[rows]), expected[rows], shapes.take(strata[rows])
        ),
        len(observed),
        observed.size,
        cost=4,
    )
    return LocalCalibration(centroids, np.vstack(factors))


def shrink_ratios(observed: Array, expected: Array, shapes: Array) -> Array:
    """Return the posterior mean of each ratio, under its gamma prior or else that of a misfit."""
    ratios = (observed + shapes) / (expected + shapes)
    is_far = (observed - expected) ** 2 > 4 * (expected + 1)
    observed, expected = observed[is_far], expected[is_far]
    misfit, regular = (
        _compute_log_evidence(observed, expected, shape)
        for shape in (_MISFIT_SHAPE, shapes[is_far].astype(float))
    )
    probability = expit(misfit - regular + logit(_MISFIT_PROBABILITY))
    ratios[is_far] += probability * (
        (observed + _MISFIT_SHAPE) / (expected + _MISFIT_SHAPE) - ratios[is_far]
    )
    return np.asarray(ratios)


def _compute_log_evidence(observed: Array, expected: Array, shapes: Array | float) -> Array:
    """Return the terms of the negative binomial log-likelihood that depend on ``shapes``."""
    observed, expected = observed.astype(float), expected.astype(float)
    return np.asarray(
        gammaln(observed + shapes)
        - gammaln(shapes)
        + xlogy(shapes, shapes)
        - (observed + shapes) * np.log(expected + shapes)
    )


def fit_sum_shape(observed: Array, expected: Array) -> float:
    """Return the shape of maximum negative binomial likelihood, on a grid."""
    return float(
        _SHAPES[_compute_log_evidence(observed, expected, _SHAPES[:, None]).sum(axis=1).argmax()]
    )
