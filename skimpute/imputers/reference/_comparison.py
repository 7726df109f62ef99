"""The held-out comparison of a reference's predictions with those of a sample's own fit."""

import os
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from skimpute.imputers.stacking._embedding import CompressedEmbedding
from skimpute.utils import (
    CSR,
    Array,
    ChunkedMatrix,
    compute_centroids,
    compute_pooled_profile,
    compute_row_totals,
    draw_seed,
    encode_one_hot,
    find_pools,
    predict_centroids,
    safe_divide,
    to_dense,
)

#: The keys of `ChunkResult.annotations` that describe the reference's use for a cell.
OUTLIER, REFERENCE_WEIGHT = "outlier", "reference_weight"
_MAX_GROUPS, _CELLS_PER_GROUP = 16, 30
_N_COMPONENTS = 24
#: The grid of the reference's weight.
_WEIGHTS = np.linspace(0, 1, 21, dtype=np.float32)
#: Each prediction includes this fraction of the sample's profile, as in the molecule gain.
_PROFILE_FRACTION = 0.01
#: The genes of a group on which the two predictions differ most form a stratum of their own. They
#: are the markers of a cell type that the reference lacks, and otherwise the own fit's noise.
_N_CONTESTED_GENES = 20
#: Added to both predicted sums before they are compared, so that rare genes do not lead.
_CONTEST_PSEUDOCOUNT = 10
#: Below this weight, the reference alone predicts worse than the own fit alone.
_EQUAL_WEIGHT = 0.5
#: Below this weight, the reference adds next to nothing.
MIN_USEFUL_WEIGHT = 0.15

#: Maps a chunk to the dense predictions of the own fit and of the reference, on one scale.
PairPredictor = Callable[[CSR], tuple[Array, Array]]


class ReferenceGroups(NamedTuple):
    """Groups of a sample's cells, and the reference's weight in each."""

    embedding: CompressedEmbedding
    centroids: Array
    #: Shape (n_groups, n_genes).
    weights: Array
    #: The mean of ``weights`` over each group's molecules.
    mean_weights: Array
    #: Whether the reference is worse than the own fit, and of no use on the contested genes.
    is_outlier: Array
    #: The fraction of the cells in each group.
    fractions: Array
    #: What the mixture gains over the own fit, in millinats per held-out molecule.
    gain: float

    def predict(self, X: CSR) -> Array:
        """Return the group of each row of the counts ``X``."""
        return predict_centroids(self.embedding.transform(X), self.centroids)


def compare_predictions(
    X: CSR,
    visible: CSR,
    held_out: CSR,
    predict: PairPredictor,
    strata: Array,
    is_shared: Array,
    chunk_size: int,
    rng: np.random.Generator,
) -> ReferenceGroups:
    """Fit the reference's weight by group of cells and stratum of genes.

    The groups are found in the counts ``X``. ``predict`` sees the rows ``visible``, and is judged
    by their molecules ``held_out``. The genes that ``is_shared`` marks have the same weights in
    all groups, and those of stratum 0 have none.
    """
    embedding = CompressedEmbedding(X, _N_COMPONENTS, rng)
    labels = find_pools(
        embedding.training_points, min(X.shape[0] // _CELLS_PER_GROUP, _MAX_GROUPS), draw_seed(rng)
    )
    centroids = compute_centroids(embedding.training_points, labels)
    groups, shape = (
        predict_centroids(embedding.transform(visible), centroids),
        (len(centroids), len(is_shared)),
    )
    members, profile = to_dense(encode_one_hot(strata, shape[1])), compute_pooled_profile(visible)
    odds = safe_divide(held_out.sum(), visible.sum())

    def score_chunk(chunk: CSR, rows: slice) -> Array:
        """Return the log-likelihood at each weight, then the molecules, by group and stratum."""
        entries, (own, reference) = held_out[rows].tocoo(), predict(chunk)
        totals = compute_row_totals(chunk)
        floor = _PROFILE_FRACTION * totals[entries.row] * profile[entries.col] + 1e-12
        first, second = (
            own[entries.row, entries.col] + floor,
            reference[entries.row, entries.col] + floor,
        )
        excess = (
            odds * encode_one_hot(groups[rows], shape[0]).T @ (reference @ members - own @ members)
        )
        sum_entries = partial(
            np.bincount,
            groups[rows][entries.row] * shape[1] + strata[entries.col],
            minlength=excess.size,
        )
        terms = [
            sum_entries(entries.data * np.log1p(w * (second / first - 1))) - w * excess.ravel()
            for w in _WEIGHTS
        ]
        return np.reshape([*terms, sum_entries(entries.data)], (-1, *shape))

    sums = np.sum(list(ChunkedMatrix(visible).map(score_chunk, chunk_size, None)), axis=0)
    likelihood, molecules = sums[:-1], sums[-1]
    # A stratum with few molecules follows its group: the mean over the strata is its prior.
    evidence = likelihood + likelihood.mean(axis=2, keepdims=True)
    weights = _compute_posterior_mean(evidence)
    mean_weights = np.where(
        molecules.any(axis=1),
        safe_divide((weights * molecules).sum(axis=1), molecules.sum(axis=1)),
        0.5,
    )
    is_outlier = mean_weights < MIN_USEFUL_WEIGHT
    if os.environ.get("DBG"):
        print(
            np.bincount(groups),
            mean_weights.round(2),
            (1000 * likelihood.max(axis=0).sum(axis=1) / molecules.sum(axis=1)).round(1),
        )
    weights[is_outlier] = 0
    # Weights that differed between groups would give such genes differences between them.
    weights[:, is_shared] = _compute_posterior_mean(likelihood[:, :, is_shared].sum(axis=1)) * (
        not is_outlier.all()
    )
    nearest = np.abs(_WEIGHTS[:, None, None] - weights).argmin(axis=0)
    # Each weight was fitted to the same molecules, which gains up to one nat by chance.
    gain = np.take_along_axis(likelihood, nearest[None], axis=0).sum() - np.count_nonzero(
        weights * molecules
    )
    return ReferenceGroups(
        embedding,
        centroids,
        to_dense(weights),
        to_dense(mean_weights * ~is_outlier),
        is_outlier,
        safe_divide(molecules.sum(axis=1), molecules.sum()),
        float(1000 * safe_divide(max(gain, 0), molecules.sum())),
    )


def _compute_posterior_mean(log_likelihood: Array) -> Array:
    posterior = np.exp(log_likelihood - log_likelihood.max(axis=0))
    return np.asarray(np.tensordot(_WEIGHTS, posterior, 1) / posterior.sum(axis=0))
