"""A Poisson low-rank model: each cell is a mixture of a few gene factors."""

from collections.abc import Sequence
from functools import partial
from typing import Self

import numpy as np
import scipy.sparse as sp
from scipy.spatial.distance import cdist
from sklearn.utils import gen_batches

from skimpute.base import BaseCandidate, CellFeatures
from skimpute.utils import (
    VECTOR_SIZE,
    Array,
    Seed,
    add_scaled_row,
    allocate_rows,
    check_number,
    compile_kernel,
    compute_pooled_profile,
    dot_rows,
    draw_seed,
    find_centroids,
    make_rng,
    map_in_threads,
    pad_rows,
    safe_divide,
    sparse_dense_matmul,
    to_dense,
)

#: Pseudo-molecules of the pooled profile per factor, which regularise its rare genes.
_FACTOR_PRIOR = 500.0
#: Pseudo-molecules per cell, distributed as its initial loadings.
_LOADING_PRIOR = 3.0
_TRANSFORM_ROUNDS = 3
#: An EM round is split into this many tasks, whatever the thread count, so that sums are equal.
_N_EM_TASKS, _MIN_TASK_ROWS = 4, 500
#: Decay of the initial loadings with squared distance in the embedding, whose radius is 1.
_KERNEL_PRECISION = 8.0


@compile_kernel(error_model="numpy")
def _run_em_round(
    X: tuple[Array, Array, Array],
    loadings: Array,
    factors: Array,
    cell_numerator: Array,
    gene_numerator: Array,
    vectors: tuple[int, ...],
) -> None:
    """Run one E-step, and accumulate both numerators; an empty ``gene_numerator`` is skipped.

    ``vectors`` has one item per vector of a row. Its length is part of its type, so the compiler
    knows the width and unrolls the row operations, which saves a quarter of the time.
    """
    data, indices, indptr = X
    width = VECTOR_SIZE * len(vectors)
    if (
        not width
        == loadings.shape[1]
        == factors.shape[1]
        == cell_numerator.shape[1]
        == gene_numerator.shape[1]
    ):
        raise ValueError("The matrices must have the padded width of vectors.")

    for i in range(len(loadings)):
        for entry in range(np.uint64(indptr[i]), np.uint64(indptr[i + 1])):
            gene = indices[entry]
            ratio = data[entry] / (dot_rows(loadings, i, factors, gene) + np.float32(1e-30))
            add_scaled_row(cell_numerator, i, factors, gene, ratio)
            if len(gene_numerator):
                add_scaled_row(gene_numerator, gene, loadings, i, ratio)


def _initialize_loadings(points: Array, centroids: Array) -> Array:
    squares = cdist(points, centroids, "sqeuclidean")
    kernel = np.exp(-_KERNEL_PRECISION * (squares - squares.min(axis=1, keepdims=True))) + 0.01
    return to_dense(kernel / kernel.sum(axis=1, keepdims=True))


def _update_loadings(
    X: tuple[Array, Array, Array],
    loadings: Array,
    initial: Array,
    factors: Array,
    gene_numerator: Array,
) -> Array:
    """Return the loadings after one round; ``factors`` and ``gene_numerator`` are padded."""
    numerator = allocate_rows(*loadings.shape)
    vectors = (0,) * (factors.shape[1] // VECTOR_SIZE)
    _run_em_round(X, pad_rows(loadings), factors, numerator, gene_numerator, vectors)
    molecules = numerator[:, : loadings.shape[1]] * loadings + np.float32(_LOADING_PRIOR) * initial
    return to_dense(safe_divide(molecules, molecules.sum(axis=1, keepdims=True)))


class PoissonLowRank(BaseCandidate):
    """A candidate for `StackingDenoiser`: a non-negative factorisation under Poisson noise.

    Factors start at k-means centroids of the cells and are refined by EM. A cell's mixture of
    them is found from its own counts. Candidates with equal ``n_components`` and ``n_rounds`` share
    one factorisation.

    Parameters
    ----------
    n_components : int, default=32
    n_rounds : int, default=10
    n_steps : int, default=0
        Above 0, a cell takes the loadings of other cells instead, averaged over a walk of so many
        steps on the 15-neighbour graph. That smooths within a cell type and preserves its
        boundaries.
    random_state : int, RandomState or None, default=None

    Attributes
    ----------
    programmes_ : ndarray of shape (n_genes, n_components)
        Each column sums to 1.

    Examples
    --------
    >>> from skimpute import StackingDenoiser
    >>> StackingDenoiser().set_params(low_rank__n_components=8).candidates["low_rank"]
    PoissonLowRank(n_components=8)
    """

    def __init__(
        self,
        n_components: int = 32,
        *,
        n_rounds: int = 10,
        n_steps: int = 0,
        random_state: Seed = None,
    ) -> None:
        self.n_components = n_components
        self.n_rounds = n_rounds
        self.n_steps = n_steps
        self.random_state = random_state

    @property
    def n_neighbors(self) -> int:  # type: ignore[override]
        """How many of each cell's neighbours the candidate reads."""
        return 15 if self.n_steps else 0

    def learn(self, cells: CellFeatures, weight: Array, columns: Array) -> Self:
        """Fit the factors, or refine them if they have been fitted before."""
        self._learn_after([], cells, weight, columns)
        return self

    def _learn_after(
        self, learned: Sequence[BaseCandidate], cells: CellFeatures, weight: Array, columns: Array
    ) -> None:
        check_number("n_components", self.n_components, 1)
        check_number("n_rounds", self.n_rounds, 1)
        check_number("n_steps", self.n_steps, 0)
        sizes = self.n_components, self.n_rounds
        equal = [
            c
            for c in learned
            if type(c) is PoissonLowRank and (c.n_components, c.n_rounds) == sizes
        ]
        self._centroids, self.programmes_, self._loadings = (
            equal[0]._get_factorization() if equal else self._factorize(cells, weight)
        )
        self._output_factors = to_dense(self.programmes_[columns].T)
        self._diffused = self._loadings
        for _ in range(self.n_steps - 1):
            self._diffused = self._average_neighbors(cells)

    def _get_factorization(self) -> tuple[Array, Array, Array]:
        return self._centroids, self.programmes_, self._loadings

    def _factorize(self, cells: CellFeatures, weight: Array) -> tuple[Array, Array, Array]:
        """Return the centroids, factors and loadings, starting from any earlier ones."""
        pooled = compute_pooled_profile(cells.counts, weight)[:, None]
        is_refit = hasattr(self, "programmes_")
        if is_refit:
            centroids, factors, loadings = self._get_factorization()
            initial = _initialize_loadings(cells.points, centroids)
        else:
            centroids = find_centroids(
                cells.points, self.n_components, draw_seed(make_rng(self.random_state))
            )
            factors = to_dense(np.repeat(pooled, len(centroids), axis=1))
            loadings = initial = _initialize_loadings(cells.points, centroids)
        slices = list(
            gen_batches(len(initial), max(-(-len(initial) // _N_EM_TASKS), _MIN_TASK_ROWS))
        )

        def update_rows(padded_factors: Array, rows: slice) -> tuple[Array, Array]:
            numerator, X = allocate_rows(*factors.shape), cells.counts
            arrays = X.data, X.indices, X.indptr[rows.start : rows.stop + 1]
            updated = _update_loadings(
                arrays, loadings[rows], initial[rows], padded_factors, numerator
            )
            return updated, numerator[:, : factors.shape[1]]

        for _ in range(max(self.n_rounds // 5, 1) if is_refit else self.n_rounds):
            results = map_in_threads(
                partial(update_rows, pad_rows(factors)), slices, None, _N_EM_TASKS
            )
            parts, numerators = zip(*results, strict=True)
            molecules = factors * sum(numerators) + to_dense(_FACTOR_PRIOR * pooled)
            loadings, factors = np.vstack(parts), molecules / molecules.sum(axis=0)
        return centroids, factors, loadings

    def _average_neighbors(self, cells: CellFeatures) -> Array:
        neighbors = cells.neighbors[:, : self.n_neighbors]
        is_valid = neighbors >= 0
        indptr = np.concatenate([[0], np.cumsum(sizes := is_valid.sum(axis=1))])
        weights = np.repeat(to_dense(safe_divide(1, sizes)), sizes)
        graph = sp.csr_matrix(
            (weights, neighbors[is_valid], indptr), (len(sizes), len(self._diffused))
        )
        return to_dense(sparse_dense_matmul(graph, self._diffused))

    def shares(self, cells: CellFeatures) -> Array:
        """Return the gene fractions of each cell's mixture of factors."""
        if self.n_steps:
            return np.asarray(self._average_neighbors(cells) @ self._output_factors)
        cell_loadings = initial = _initialize_loadings(cells.points, self._centroids)
        arrays = cells.counts.data, cells.counts.indices, cells.counts.indptr
        factors = pad_rows(self.programmes_)
        for _ in range(_TRANSFORM_ROUNDS):
            cell_loadings = _update_loadings(arrays, cell_loadings, initial, factors, factors[:0])
        return np.asarray(cell_loadings @ self._output_factors)
