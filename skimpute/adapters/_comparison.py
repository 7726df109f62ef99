"""The held-out comparison of a reference's predictions with those of a sample's own fit."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from skimpute.denoiser import CompressedEmbedding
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
    select_top_indices,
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
_N_DIVERGENT_GENES = 20
#: Added to both predicted sums before they are compared, so that rare genes do not lead.
_DIVERGENCE_PSEUDOCOUNT = 10
#: A group is an outlier if the own fit has over twice the reference's weight, on the average of
#: all genes and the divergent genes. Either alone also marks cells of known types.
_OUTLIER_WEIGHT = 1 / 3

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
    #: The mean of the reference's weights for all genes together and for the divergent genes.
    scores: Array
    #: The fraction of the cells in each group.
    fractions: Array
    #: What the mixture gains over the own fit, in millinats per held-out molecule.
    gain: float

    def predict(self, X: CSR) -> Array:
        """Return the group of each row of the counts ``X``."""
        return predict_centroids(self.embedding.transform(X), self.centroids)

    @property
    def is_outlier(self) -> Array:
        """Whether the reference is of no use for each group."""
        return np.asarray(self.scores < _OUTLIER_WEIGHT)

    def select_inliers(self, X: CSR) -> CSR:
        """Return the half of the rows that the reference suits best.

        They give the sample's level of each gene, which a cell type that the reference lacks
        distorts.
        """
        scores = self.scores[self.predict(X)]
        return X[scores >= np.median(scores)]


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
    groups, profile = (
        predict_centroids(embedding.transform(visible), centroids),
        compute_pooled_profile(visible),
    )

    def predict_chunk(chunk: CSR, rows: slice) -> tuple[Array, Array]:
        """Return both predictions at the held-out entries, and their sums by group."""
        entries, pair = held_out[rows].tocoo(), predict(chunk)
        floor = _PROFILE_FRACTION * compute_row_totals(chunk)[entries.row] * profile[entries.col]
        members = to_dense(encode_one_hot(groups[rows], len(centroids)).T)
        return np.array(
            [values[entries.row, entries.col] + floor + 1e-12 for values in pair]
        ), np.array([members @ values for values in pair])

    values, sums = [], np.zeros((2, len(centroids), X.shape[1]))
    for chunk_values, chunk_sums in ChunkedMatrix(visible).map(predict_chunk, chunk_size, None):
        values.append(chunk_values)
        sums += chunk_sums
    own, reference = np.hstack(values)
    differences = np.abs(np.diff(np.log(sums + _DIVERGENCE_PSEUDOCOUNT), axis=0))[0] * (
        ~is_shared & (strata > 0)
    )
    # The last stratum holds the divergent genes.
    shape = len(centroids), strata.max() + 2
    gene_strata = np.tile(strata, (shape[0], 1))
    for group, difference in enumerate(differences):
        gene_strata[group, select_top_indices(difference, _N_DIVERGENT_GENES)] = shape[1] - 1
    indices = gene_strata + shape[1] * np.arange(shape[0])[:, None]

    entries = held_out.tocoo()
    sum_entries = partial(
        np.bincount, indices[groups[entries.row], entries.col], minlength=shape[0] * shape[1]
    )
    molecules = sum_entries(entries.data).reshape(shape)
    # Each group's held-out molecules are shared among its genes, whatever their number.
    odds = safe_divide(molecules.sum(axis=1), sums[0].sum(axis=1))[:, None]
    excess = np.bincount(indices.ravel(), (odds * (sums[1] - sums[0])).ravel(), molecules.size)
    likelihood = np.reshape(
        [
            sum_entries(entries.data * np.log1p(w * (reference / own - 1))) - w * excess
            for w in _WEIGHTS
        ],
        (-1, *shape),
    )
    # A stratum with few molecules follows its group: the mean over the strata is its prior.
    weights = _compute_posterior_mean(
        likelihood + likelihood[:, :, :-1].mean(axis=2, keepdims=True)
    )
    weights[:, -1] = _compute_posterior_mean(likelihood[:, :, -1])
    overall = _compute_posterior_mean(likelihood.sum(axis=2))
    scores = (overall + weights[:, -1]) / 2
    # Weights that differed between groups would give such genes differences between them.
    shared = np.unique(strata[is_shared])
    weights[:, shared], weights[:, 0] = (
        _compute_posterior_mean(likelihood[:, :, shared].sum(axis=1)),
        0,
    )
    nearest = np.abs(_WEIGHTS[:, None, None] - weights).argmin(axis=0)
    # Each weight was fitted to the same molecules, which gains up to one nat by chance.
    gain = np.take_along_axis(likelihood, nearest[None], axis=0).sum() - np.count_nonzero(
        weights * molecules
    )
    gene_weights = to_dense(weights.take(indices))
    return ReferenceGroups(
        embedding,
        centroids,
        gene_weights,
        to_dense(safe_divide((gene_weights * sums[0]).sum(axis=1), sums[0].sum(axis=1))),
        scores,
        np.bincount(groups, minlength=shape[0]) / len(groups),
        float(1000 * safe_divide(max(gain, 0), molecules.sum())),
    )


def _compute_posterior_mean(log_likelihood: Array) -> Array:
    posterior = np.exp(log_likelihood - log_likelihood.max(axis=0))
    return np.asarray(np.tensordot(_WEIGHTS, posterior, 1) / posterior.sum(axis=0))
