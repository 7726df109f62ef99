"""A Poisson low-rank model: each cell is a mixture of a few gene factors."""

from functools import partial
from typing import Self

import numpy as np
from scipy.spatial.distance import cdist
from sklearn.utils import gen_batches

from skimpute.base import BaseCandidate
from skimpute.components.candidates._metacells import (
    KERNEL_PRECISION,
    find_metacells,
    weigh_metacells,
)
from skimpute.utils import (
    Array,
    CellFeatures,
    Seed,
    Width,
    add_scaled,
    allocate_rows,
    check_number,
    check_sizes,
    combine_rows,
    compile_kernel,
    compute_centroids,
    compute_pooled_profile,
    dot_rows,
    draw_seed,
    find_pools,
    get_row_arrays,
    get_width,
    load_row,
    make_rng,
    map_in_threads,
    matmul_by_row,
    pad_rows,
    register_state,
    safe_divide,
    store_row,
    to_dense,
)

#: Pseudo-molecules of the pooled profile per factor, which regularise its rare genes.
_FACTOR_PRIOR = 500.0
#: An EM round is split into this many tasks, whatever the thread count, so that sums are equal.
_N_EM_TASKS, _MIN_TASK_ROWS = 4, 500
#: The metacells that one step of the diffusion reaches.
_N_STEP_METACELLS = 3


@compile_kernel(error_model="numpy")
def _run_em_round(
    X: tuple[Array, Array, Array],
    loadings: Array,
    factors: Array,
    cell_numerator: Array,
    gene_numerator: Array,
    width: Width,
) -> None:
    """Run one E-step, and accumulate both numerators; an empty ``gene_numerator`` is skipped."""
    data, indices, indptr = X
    for i in range(len(loadings)):
        loading, total = load_row(loadings, i, width), load_row(cell_numerator, i, width)
        for entry in range(np.uint64(indptr[i]), np.uint64(indptr[i + 1])):
            gene = indices[entry]
            factor = load_row(factors, gene, width)
            ratio = data[entry] / (dot_rows(loading, factor) + np.float32(1e-30))
            total = add_scaled(total, factor, ratio)
            if len(gene_numerator):
                previous = load_row(gene_numerator, gene, width)
                store_row(gene_numerator, gene, add_scaled(previous, loading, ratio))
        store_row(cell_numerator, i, total)


@register_state(
    "poisson_low_rank",
    {
        "programmes_": "_ factors",
        "_centroids": "factors _",
        "_output_factors": "factors _",
        "_diffused": "_ factors",
    }
    | dict.fromkeys(
        [
            "_index",
            "_precision",
            "_n_metacells",
            "_loading_precision",
            "_loading_prior",
            "_n_transform_rounds",
        ],
        "",
    ),
    describe_training_data=lambda model: "the loadings of metacells" * hasattr(model, "_diffused"),
)
class PoissonLowRank(BaseCandidate):
    """A candidate for `StackingDenoiser`: a non-negative factorisation under Poisson noise.

    Factors start at k-means centroids of the cells and are refined by EM. A cell's mixture of
    them is found from its own counts.

    Parameters
    ----------
    n_components : int, default=32
    n_rounds : int, default=10
    n_steps : int, default=0
        Above 0, a cell takes the mean loadings of its 12 nearest metacells instead. A metacell is a
        cluster of at least 10 fitted cells, whose loadings are first averaged over ``n_steps - 1``
        steps between them and their nearest metacells. That smooths within a cell type. Such a
        model is saved only with ``include_training_data``.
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

    #: Pseudo-molecules per cell, distributed as its initial loadings.
    _loading_prior = 3.0
    #: Decay of the initial loadings with squared distance in the embedding, whose radius is 1.
    _loading_precision = 8.0
    _n_transform_rounds = 3
    _n_metacells, _precision = 12, KERNEL_PRECISION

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

    def learn(self, cells: CellFeatures, weight: Array, columns: Array) -> Self:
        """Fit the factors, or refine them if they have been fitted before."""
        check_number("n_components", self.n_components, 1)
        check_number("n_rounds", self.n_rounds, 1)
        check_number("n_steps", self.n_steps, 0)
        self._centroids, self.programmes_, self._loadings = self._factorize(cells, weight)
        self._output_factors = to_dense(self.programmes_[columns].T)
        if self.n_steps:
            labels, self._index = find_metacells(cells)
            self._diffused = compute_centroids(self._loadings, labels)
            neighbors, weights = self._weigh_metacells(cells, _N_STEP_METACELLS)
            for _ in range(self.n_steps - 1):
                loadings = combine_rows(self._diffused, neighbors, weights)
                self._diffused = compute_centroids(loadings, labels)
        return self

    def _initialize_loadings(self, points: Array, centroids: Array) -> Array:
        squares = cdist(points, centroids, "sqeuclidean")
        squares -= squares.min(axis=1, keepdims=True)
        kernel = np.exp(-self._loading_precision * squares) + 0.01
        return to_dense(kernel / kernel.sum(axis=1, keepdims=True))

    def _update_loadings(
        self,
        X: tuple[Array, Array, Array],
        loadings: Array,
        initial: Array,
        factors: Array,
        gene_numerator: Array,
    ) -> Array:
        """Return the loadings after one round; ``factors`` and ``gene_numerator`` are padded."""
        numerator = allocate_rows(*loadings.shape)
        width = get_width(factors, numerator, gene_numerator)
        _run_em_round(X, pad_rows(loadings), factors, numerator, gene_numerator, width)
        molecules = numerator[:, : loadings.shape[1]] * loadings
        molecules += np.float32(self._loading_prior) * initial
        return to_dense(safe_divide(molecules, molecules.sum(axis=1, keepdims=True)))

    def _factorize(self, cells: CellFeatures, weight: Array) -> tuple[Array, Array, Array]:
        """Return the centroids, factors and loadings, starting from any earlier ones."""
        pooled = compute_pooled_profile(cells.counts, weight)[:, None]
        is_refit = (
            hasattr(self, "_loadings")
            and (len(self._loadings), len(self.programmes_)) == cells.counts.shape
        )
        if is_refit:
            centroids, factors, loadings = self._centroids, self.programmes_, self._loadings
            initial = self._initialize_loadings(cells.points, centroids)
        else:
            seed = draw_seed(make_rng(self.random_state))
            labels = find_pools(cells.points, self.n_components, seed)
            centroids = compute_centroids(cells.points, labels)
            factors = to_dense(np.repeat(pooled, len(centroids), axis=1))
            loadings = initial = self._initialize_loadings(cells.points, centroids)
        slices = list(
            gen_batches(len(initial), max(-(-len(initial) // _N_EM_TASKS), _MIN_TASK_ROWS))
        )

        def update_rows(padded_factors: Array, rows: slice) -> tuple[Array, Array]:
            numerator, arrays = allocate_rows(*factors.shape), get_row_arrays(cells.counts, rows)
            updated = self._update_loadings(
                arrays, loadings[rows], initial[rows], padded_factors, numerator
            )
            return updated, numerator[:, : factors.shape[1]]

        for _ in range(max(self.n_rounds // 5, 1) if is_refit else self.n_rounds):
            results = map_in_threads(partial(update_rows, pad_rows(factors)), slices)
            parts, numerators = zip(*results, strict=True)
            molecules = factors * sum(numerators) + to_dense(_FACTOR_PRIOR * pooled)
            loadings, factors = np.vstack(parts), molecules / molecules.sum(axis=0)
        return centroids, factors, loadings

    def _weigh_metacells(self, cells: CellFeatures, n_metacells: int) -> tuple[Array, Array]:
        neighbors, weights = weigh_metacells(self._index, cells, n_metacells, self._precision)
        return neighbors, safe_divide(weights, weights.sum(axis=1, keepdims=True))

    def shares(self, cells: CellFeatures) -> Array:
        """Return the gene fractions of each cell's mixture of factors."""
        if self.n_steps:
            neighbors, weights = self._weigh_metacells(cells, self._n_metacells)
            loadings = combine_rows(self._diffused, neighbors, weights)
            return matmul_by_row(loadings, self._output_factors)
        check_sizes(cells.counts.shape[1], len(self.programmes_))
        loadings = initial = self._initialize_loadings(cells.points, self._centroids)
        arrays, factors = get_row_arrays(cells.counts), pad_rows(self.programmes_)
        for _ in range(self._n_transform_rounds):
            loadings = self._update_loadings(arrays, loadings, initial, factors, factors[:0])
        return matmul_by_row(loadings, self._output_factors)
