"""The consensus of several clusterings, without a cells x cells matrix."""

import numpy as np
from scipy.cluster.hierarchy import fcluster, linkage
from scipy.spatial.distance import pdist, squareform

from skimpute.utils import (
    Array,
    compute_nested_silhouettes,
    encode_one_hot,
    register_state,
    safe_divide,
)

#: The number of singular values that the CPARI paper's block count uses.
_N_SINGULAR_VALUES = 30
#: Bounds the pairwise distance matrix of the silhouette at 8 MB.
_MAX_SILHOUETTE_CELLS = 1000
#: A cut can override the block count only from this mean silhouette. Cuts of a continuum score
#: up to about 0.35 in several dimensions.
_MIN_OVERRIDE_SILHOUETTE = 0.4
#: It must also exceed the counted cut by this much: several times the standard error of a mean
#: silhouette over 1,000 cells (about 0.01).
_MIN_OVERRIDE_MARGIN = 0.07
#: Cuts within three standard errors of the best are tied, and the coarsest is taken.
_SILHOUETTE_TOLERANCE = 0.03
#: Fraction of the spectrum added to each value, so that its near-zero tail has no large ratio.
_GAP_REGULARIZATION = 0.02


@register_state("consensus", {"patterns": "patterns _", "blocks": "patterns"})
class Consensus:
    """Blocks of cells from ``votes``, which holds one column of labels per clustering.

    The consensus ``C[i, j]`` is the fraction of clusterings that put two cells together. Cells
    with the same votes are alike in it, so all is computed on the distinct rows of votes,
    weighted by their numbers of cells. ``points`` are the coordinates that were clustered.
    """

    def __init__(self, votes: Array, threshold: float, points: Array) -> None:
        self.patterns, pattern, sizes = np.unique(
            votes, axis=0, return_inverse=True, return_counts=True
        )
        agreement = self._count_agreements(self.patterns) / votes.shape[1]
        indicators = np.hstack(
            [encode_one_hot(column, column.max() + 1) for column in self.patterns.T]
        )
        # C = H H' / r has the non-zero eigenvalues of the small H' H / r.
        spectrum = np.linalg.eigvalsh((indicators.T * sizes) @ indicators / votes.shape[1])
        self.singular_values = np.maximum(spectrum[::-1][:_N_SINGULAR_VALUES], 0)
        n_blocks = min(count_blocks(self.singular_values, threshold), len(sizes))
        cuts, heights = _compute_average_linkage(1 - agreement, sizes)
        cuts = cuts[: max(n_blocks, votes.max() + 1)]
        # Coarse resolutions merge groups and fine ones split them, so the count can miss well-
        # separated groups. A cut with a much higher silhouette overrides it.
        # Cells on a coarse resolution's borders form fragments in the tree, which can take the
        # place of real groups. Merges of each resolution's own clusters have no such fragments.
        pattern = pattern.ravel()
        for run, labels in zip(self.patterns.T, votes.T, strict=True):
            cuts += [cut[run] for cut in _merge_centroids(points, labels)]
        rows = slice(None, None, len(points) // _MAX_SILHOUETTE_CELLS + 1)
        labelings = [*(cut[pattern[rows]] for cut in cuts), pattern[rows]]
        scores = compute_nested_silhouettes(squareform(pdist(points[rows])), labelings)[:-1]
        selected = n_blocks - 1
        if scores.max() >= max(_MIN_OVERRIDE_SILHOUETTE, scores[selected] + _MIN_OVERRIDE_MARGIN):
            tied = np.flatnonzero(scores >= scores.max() - _SILHOUETTE_TOLERANCE)
            selected = int(min(tied, key=lambda index: (cuts[index].max(), -scores[index])))
        self.blocks = cuts[selected]
        pairs = (np.outer(sizes, sizes) - np.diag(sizes)).ravel()
        covariance = np.cov(1 - agreement.ravel(), heights.ravel(), aweights=pairs, ddof=0)
        scale = np.sqrt(covariance[0, 0] * covariance[1, 1])
        self.cophenetic_correlation = float(covariance[0, 1] / scale) if scale > 0 else 1.0

    def _count_agreements(self, votes: Array) -> Array:
        return np.asarray((votes[:, None, :] == self.patterns).sum(axis=2))

    def predict(self, votes: Array) -> Array:
        """Return the block of the fitted cells that agree most with each row of votes."""
        distinct, inverse = np.unique(votes, axis=0, return_inverse=True)
        return np.asarray(
            self.blocks[self._count_agreements(distinct).argmax(axis=1)][inverse.ravel()]
        )


def count_blocks(singular_values: Array, threshold: float) -> int:
    """Count the values that hold ``threshold`` of the sum, or those before the largest gap."""
    count = int((singular_values >= threshold * singular_values.sum()).sum())
    if count >= 2 or len(singular_values) < 3:
        return max(count, 1)
    # Coarse resolutions inflate the first values, so gaps are measured as ratios.
    padded = singular_values + _GAP_REGULARIZATION * singular_values.sum()
    return 2 + int(np.argmax(safe_divide(padded[1:-1], padded[2:])))


def _compute_average_linkage(distances: Array, sizes: Array) -> tuple[list[Array], Array]:
    """Return the cuts into 1, 2, ... blocks and the cophenetic distances, for weighted points.

    SciPy's linkage takes no weights.
    """
    distances, sizes = distances.copy(), sizes.astype(float)
    np.fill_diagonal(distances, np.inf)
    member = np.arange(len(sizes))
    cuts, heights = [member.copy()], np.zeros_like(distances)
    for _ in range(len(sizes) - 1):
        a, b = divmod(int(distances.argmin()), len(sizes))
        heights[np.ix_(member == a, member == b)] = distances[a, b]
        merged = (sizes[a] * distances[a] + sizes[b] * distances[b]) / (sizes[a] + sizes[b])
        distances[a] = distances[:, a] = merged
        distances[b] = distances[:, b] = np.inf
        sizes[a] += sizes[b]
        member[member == b] = a
        cuts.append(np.unique(member, return_inverse=True)[1])
    return cuts[::-1], heights + heights.T


def _merge_centroids(points: Array, labels: Array) -> list[Array]:
    """Return maps from ``labels`` to 2, 3, ... blocks, by Ward linkage of their centroids."""
    used = np.unique(labels)
    if len(used) < 2:
        return []
    tree = linkage([points[labels == label].mean(axis=0) for label in used], "ward")
    indices = np.minimum(np.searchsorted(used, np.arange(used[-1] + 1)), len(used) - 1)
    return [(fcluster(tree, k, "maxclust") - 1)[indices] for k in range(2, len(used) + 1)]
