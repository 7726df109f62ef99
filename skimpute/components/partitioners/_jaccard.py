"""tsImpute's first partition: cells as sets of their highest genes."""

import numpy as np
import scipy.sparse as sp

from skimpute.components.partitioners._landmarks import LANDMARK_FIELDS, LandmarkPartitioner
from skimpute.utils import (
    CSR,
    Array,
    Matrix,
    Seed,
    check_number,
    cluster_ward,
    compile_kernel,
    compute_group_sums,
    register_state,
    safe_divide,
    sample_indices,
    sparse_dense_matmul,
    to_csr,
    to_dense,
)

#: The paper's sets hold 200 of 1,200 to 2,000 genes. On a smaller panel such a set reaches genes
#: with one or two counts, whose rank is noise, and any one smaller set is unstable. There, sets of
#: one gene in each of these numbers are used together.
_GENES_PER_SET_MEMBER = (3, 4, 5, 6, 8, 12, 16, 24)


@compile_kernel()
def _select_top_entries(data: Array, indices: Array, indptr: Array, row_ends: Array) -> Array:
    out = np.empty(row_ends[-1], np.int32)
    for i in range(len(row_ends) - 1):
        values, offset = data[indptr[i] : indptr[i + 1]], row_ends[i]
        size = row_ends[i + 1] - offset
        if size == 0:
            continue
        # Positive floats order as their bits do, so the cut-off can be bisected bit by bit.
        bits, threshold = values.view(np.int32), np.int32(0)
        for bit in range(30, -1, -1):
            candidate, n_above = np.int32(threshold | (1 << bit)), np.int32(0)
            for j in range(len(bits)):
                n_above += np.int32(bits[j] >= candidate)
            if n_above >= size:
                threshold = candidate
        ties = size
        for j in range(len(bits)):
            ties -= bits[j] > threshold
        for j in range(len(bits)):
            if bits[j] > threshold or (bits[j] == threshold and ties > 0):
                ties -= bits[j] == threshold
                out[offset] = indices[indptr[i] + j]
                offset += 1
    return out


def build_top_gene_sets(X: Matrix, size: int) -> CSR:
    """Mark each cell's ``size`` highest non-zero genes; ties go to the earlier gene."""
    X = to_csr(X)
    row_ends = np.concatenate([[0], np.cumsum(np.minimum(np.diff(X.indptr), size))])
    genes = _select_top_entries(np.ascontiguousarray(X.data), X.indices, X.indptr, row_ends)
    return sp.csr_matrix((np.ones(len(genes), np.float32), genes, row_ends), shape=X.shape)


@register_state(
    "jaccard_partitioner",
    LANDMARK_FIELDS | {"silhouettes_": "_", "_set_sizes": "", "_directions": "_ clusters"},
)
class JaccardPartitioner(LandmarkPartitioner):
    """Group cells by which genes are their highest, as dropouts rarely touch those.

    Takes raw counts. Ward linkage on the Jaccard distances between the cells' gene sets is
    cut at the number of groups with the best mean silhouette.

    Parameters
    ----------
    n_top_genes : int, default=200
        The size of each cell's set.
    max_clusters : int, default=20
        The maximum number of groups to try.
    n_landmarks : int, default=1500
        The maximum number of cells to cluster. Others join the group whose mean set is nearest in
        angle.
    random_state : int, RandomState or None, default=None

    Attributes
    ----------
    labels_ : ndarray of shape (n_cells,)
    n_clusters_ : int
    structure_ : float
        The leading eigenvalue over the noise edge; near 1 there is one group.
    silhouettes_ : ndarray
        The mean silhouette for 1, 2, ... groups, if there was structure.

    Notes
    -----
    The paper always makes at least two groups, which invents structure in uniform data.

    References
    ----------
    Zheng et al. (2023). TsImpute: an accurate two-step imputation method for single-cell
    RNA-seq data. Bioinformatics.

    Examples
    --------
    >>> from skimpute.datasets import make_counts
    >>> X = make_counts(200, 600, 3, setting="umi", depth=2000, random_state=0).counts
    >>> JaccardPartitioner(random_state=0).fit(X).n_clusters_
    3
    """

    def __init__(
        self,
        n_top_genes: int = 200,
        *,
        max_clusters: int = 20,
        n_landmarks: int = 1500,
        random_state: Seed = None,
    ) -> None:
        self.n_top_genes = n_top_genes
        self.max_clusters = max_clusters
        self.n_landmarks = n_landmarks
        self.random_state = random_state

    def check_parameters(self) -> None:
        check_number("n_top_genes", self.n_top_genes, 1)
        check_number("max_clusters", self.max_clusters, 1)
        check_number("n_landmarks", self.n_landmarks, 3)

    def _cluster(self, X: CSR, rng: np.random.Generator) -> tuple[Array, Array]:
        landmarks = sample_indices(X.shape[0], self.n_landmarks, rng)
        self._set_sizes = sorted(
            {min(self.n_top_genes, max(X.shape[1] // n, 1)) for n in _GENES_PER_SET_MEMBER}
        )
        if self._set_sizes[-1] == self.n_top_genes:
            self._set_sizes = [self.n_top_genes]
        sets = self._build_sets(X[landmarks])
        members = to_dense(sets[:, np.unique(sets.indices)])
        intersections = (members @ members.T).astype(np.float64)
        sizes = intersections.diagonal()
        distances = 1 - intersections / (sizes[:, None] + sizes - intersections)
        labels, self.silhouettes_ = cluster_ward(distances, self.max_clusters)
        # Exclude each cell's product with itself, which would inflate the norm of small groups.
        sums = compute_group_sums(sets, labels, labels.max() + 1)
        norms = np.sqrt(np.maximum((sums * (sums - 1)).sum(axis=1), 0))
        self._directions = to_dense(safe_divide(sums.T, norms * (np.bincount(labels) > 1)))
        return landmarks, labels

    def _build_sets(self, X: CSR) -> CSR:
        return sp.hstack([build_top_gene_sets(X, size) for size in self._set_sizes], format="csr")

    def _assign(self, X: CSR) -> Array:
        return np.asarray(sparse_dense_matmul(self._build_sets(X), self._directions).argmax(1))
