"""The test of one column's levels for effects, by gene and by node of the cluster tree."""

from collections.abc import Callable

import numpy as np
from scipy.special import chdtri, erfc, logit
from scipy.stats import false_discovery_control
from sklearn.utils import gen_batches

from skimpute.batches._sums import LevelSums
from skimpute.utils import Array, compile_kernel, map_in_threads, safe_divide, to_dense

_FALSE_DISCOVERY_RATE = 0.05
#: Added to observed and expected sums, so that a gene absent from a batch has a finite factor.
_PSEUDOCOUNT = 0.1
#: A gene with fewer molecules cannot reach significance between two equal batches.
_MIN_MOLECULES = 10
_N_EM_ROUNDS = 10
#: A node with this many discoveries is no longer penalised for the number of nodes.
_MIN_NODE_DISCOVERIES = 3
#: Entries of levels x nodes x genes that are tested at once.
_STEP_ENTRIES = 2**20


@compile_kernel(error_model="numpy")
def compute_statistics(
    observed: Array,
    expected: Array,
    variance: Array,
    sizes: Array,
    maxima: Array,
    efficiency: Array,
) -> Array:
    """Return twice the exponent of Hoeffding's bound on each sum, by level, node and gene.

    The bound holds for any distribution of the cells' values with this variance, from 0 to
    ``maxima``. For many cells the statistic is chi-squared; a few cannot make it large. It is
    at least ``efficiency`` times the squared z-score.
    """
    out = np.zeros(observed.shape, np.float32)
    for level, node in np.ndindex(sizes.shape):
        n = sizes[level, node]
        for j in range(observed.shape[2] if n else 0):
            excess = float(observed[level, node, j] - expected[level, node, j])
            # One molecule of variance keeps a single count from being significant.
            total_variance = variance[level, node, j] + 1.0
            out[level, node, j] = excess**2 / total_variance
            if out[level, node, j] > 3:
                mean = expected[level, node, j] / n
                bound = max(maxima[node, j] - mean, excess / n) if excess > 0 else mean
                squares = total_variance / n + bound**2
                p = total_variance / n / squares
                q = min(p + abs(excess) / n * bound / squares, 1 - 1e-12)
                divergence = q * np.log(q / p) + (1 - q) * np.log((1 - q) / max(1 - p, 1e-12))
                out[level, node, j] = max(
                    2 * n * divergence, efficiency[level, node] * out[level, node, j]
                )
    return out


def _compute_efficiency(fractions: Array) -> Array:
    """Return the variance of a sum over a random fraction of the cells, over its variance proxy.

    By the inequality of Kearns and Saul, such a sum has Gaussian tails with that proxy, whatever
    the cells' values are. It is tighter than Hoeffding's bound for a level with many of the cells.
    """
    fractions = np.clip(fractions, 1e-9, 0.499)
    return np.asarray(-2 * logit(fractions) * fractions * (1 - fractions) / (1 - 2 * fractions))


def _find_mixed_nodes(sizes: Array, nodes: Array) -> Array:
    """Return, for each cluster, the smallest of the ``nodes`` around it that no level dominates.

    A strong effect splits a cell type into one cluster per level, within which levels cannot be
    compared. A level dominates if its fraction of the cells is nearer to 1 than to its fraction at
    the root.
    """
    in_node = sizes @ nodes.T
    fractions = safe_divide(in_node, in_node.sum(axis=0))
    is_mixed = (fractions <= (1 + fractions[:, :1]) / 2).all(axis=0)
    return to_dense(nodes[np.where(nodes.T & is_mixed, nodes.sum(axis=1), np.inf).argmin(axis=1)])


class LevelTest:
    """Compares the observed with the expected sums of one column.

    If ``relative``, only differences between levels count: the expectations are first scaled to the
    observed sums of all levels. A model can absorb part of an effect, and leave too little of it to
    be significant. So the genes that ``is_unadjusted`` marks are also tested against their
    mean in the clusters that are compared.
    """

    def __init__(self, sums: LevelSums, is_unadjusted: Array, *, relative: bool) -> None:
        self.sums, self.relative, self.is_unadjusted = sums, relative, is_unadjusted & relative
        shape = sums.observed.shape
        self.sizes = np.bincount(sums.entries, minlength=shape[0] * shape[1]).reshape(shape[:2])
        self.pooling_matrix = _find_mixed_nodes(self.sizes, sums.nodes)
        observed, expected = sums.observed.sum(axis=0), sums.expected.sum(axis=0)
        self.pooled = self.pooling_matrix @ (observed if relative else expected)
        self.scale = to_dense(safe_divide(self.pooled, self.pooling_matrix @ expected))
        self.testable = np.flatnonzero(
            np.maximum(observed, expected * self.scale).sum(axis=0) >= _MIN_MOLECULES
        )
        squares = (
            sums.moments[0] - 2 * self.scale * sums.moments[1] + self.scale**2 * sums.moments[2]
        )
        self.cell_variance = to_dense(safe_divide(squares, self.sizes.sum(axis=0)[:, None]))
        self.dispersion = to_dense(np.maximum(safe_divide(squares, expected * self.scale), 1))
        depths = sums.expected.sum(axis=2)
        self.depth_fractions = to_dense(
            safe_divide(depths, self.pooling_matrix @ depths.sum(axis=0))
        )
        n_cells = self.pooling_matrix @ self.sizes.sum(axis=0)[:, None]
        raw_squares = self.pooling_matrix @ sums.moments[0] - safe_divide(self.pooled**2, n_cells)
        self.raw_variance = to_dense(safe_divide(raw_squares, n_cells))
        self.n_free = np.count_nonzero(self.sizes.sum(axis=1)) - relative

    def _sum_nodes(self, genes: Array, nodes: Array) -> tuple[Array, Array, Array, Array]:
        """Return the observed and expected sums, variances and statistics in each of ``nodes``."""
        observed = self.sums.observed.take(genes, axis=2)
        expected = self.sums.expected.take(genes, axis=2) * self.scale[:, genes]
        # The first is the variance under the model, and the second under shuffled labels.
        variance = np.maximum(
            self.dispersion[:, genes] * expected,
            to_dense(self.sizes)[:, :, None] * self.cell_variance[:, genes],
        )
        *sums, statistics = self._test_nodes(genes, nodes, observed, expected, variance)
        if (is_unadjusted := self.is_unadjusted[genes]).any():
            uniform = self.depth_fractions[:, :, None] * self.pooled[:, genes]
            variance = np.maximum(
                uniform, to_dense(self.sizes)[:, :, None] * self.raw_variance[:, genes]
            )
            raw_statistics = self._test_nodes(genes, nodes, observed, uniform, variance)[3]
            statistics = np.maximum(statistics, raw_statistics * is_unadjusted)
        return sums[0], sums[1], sums[2], statistics

    def _test_nodes(
        self, genes: Array, nodes: Array, observed: Array, expected: Array, variance: Array
    ) -> tuple[Array, Array, Array, Array]:
        sizes = self.sizes @ nodes.T
        efficiency = _compute_efficiency(safe_divide(sizes, sizes.sum(axis=0))) * self.relative
        if self.relative:
            # A level that holds most of a cluster's molecules also determines its expectation.
            variance *= np.maximum(1 - expected / (self.pooled[:, genes] + np.float32(1e-9)), 0)
            # The deviation of a majority mirrors that of the others, who bound it correctly.
            sizes = sizes * (2 * sizes <= sizes.sum(axis=0))
        observed, expected, variance = (
            to_dense(nodes) @ array for array in (observed, expected, variance)
        )
        maxima = self.sums.moments[3][:, genes]
        maxima = np.array([maxima[node].max(axis=0, initial=0) for node in nodes])
        return (
            observed,
            expected,
            variance,
            compute_statistics(observed, expected, variance, sizes, maxima, efficiency),
        )

    def _map_genes(self, function: Callable[[Array], Array], genes: Array) -> Array:
        steps = gen_batches(
            len(genes), max(_STEP_ENTRIES // len(self.sizes) // len(self.sums.nodes), 16)
        )
        return np.concatenate(
            list(map_in_threads(function, (genes[step] for step in steps), None)), axis=-1
        )

    def fit_target_factors(self, targets: Array, global_level: float) -> tuple[Array, Array] | None:
        """Like `fit_factors`, with one hypothesis for each row of level and gene in ``targets``."""
        levels, (genes, columns) = targets[:, 0], np.unique(targets[:, 1], return_inverse=True)
        root = self.sums.nodes[:1]
        observed, _, _, statistics = (array[:, 0] for array in self._sum_nodes(genes, root))
        is_discovery = _find_discoveries(
            _compute_pvalues(statistics[levels, columns])[None], global_level
        )[0]
        if not is_discovery.any():
            return None
        is_target = np.zeros(observed.shape, bool)
        is_target[levels[is_discovery], columns[is_discovery]] = True
        # All other levels share one factor, which keeps the gene's total.
        expected = self.sums.expected.take(genes, axis=2).sum(axis=1)
        expected *= safe_divide(observed.sum(axis=0), expected.sum(axis=0))
        observed, expected = (
            np.where(is_target, sums, (sums * ~is_target).sum(axis=0)) + _PSEUDOCOUNT
            for sums in (observed, expected)
        )
        ratios = to_dense(observed / expected)[:, None, is_target.any(axis=0)]
        return genes[is_target.any(axis=0)], ratios.repeat(root.shape[1], axis=1)

    def fit_factors(self, global_level: float) -> tuple[Array, Array] | None:
        """Return the genes with an effect, and their factors by level, cluster and gene.

        There are none unless some q-value is below ``global_level``.
        """
        if self.n_free < 1 or len(self.testable) == 0:
            return None
        nodes = self.sums.nodes
        largest = self._map_genes(
            lambda genes: self._sum_nodes(genes, nodes)[3].max(axis=0), self.testable
        )
        is_discovery = _find_discoveries(
            np.minimum(_compute_pvalues(largest) * self.n_free, 1), global_level
        )
        genes = self.testable[is_discovery.any(axis=0)]
        if len(genes) == 0:
            return None
        # Row k is node k, and row k + len(nodes) the clusters outside it.
        sides = np.vstack([nodes, ~nodes])

        def score_sides(genes: Array) -> Array:
            return np.asarray(self._sum_nodes(genes, sides)[3].sum(axis=0))

        inner, outer = np.split(self._map_genes(score_sides, genes), 2)
        # The clusters outside the node get factors only where these are significant too.
        outer = np.maximum(outer - chdtri(self.n_free, _FALSE_DISCOVERY_RATE), 0)
        best = _select_nodes((inner + outer) / 2)
        values = np.ones((*self.sizes.shape, len(genes)), np.float32)
        for node in np.unique(best):
            columns = np.flatnonzero(best == node)
            observed, _, variance, statistics = self._sum_nodes(
                genes[columns], both := sides[node :: len(nodes)]
            )
            # The test's scale per cluster absorbs part of an effect that shifts cells between
            # clusters. The factors must restore that part too.
            expected = to_dense(both) @ self.sums.expected.take(genes[columns], axis=2)
            if self.relative:
                expected *= safe_divide(observed.sum(axis=0), expected.sum(axis=0))
            ratios = _shrink_ratios(
                observed, expected, variance, statistics, threshold=largest[is_discovery].min()
            )
            ratios[:, 1, outer[node, columns] <= 0] = 1
            values[:, :, columns] = ratios[:, np.where(nodes[node], 0, 1)]
        return genes, values


def _compute_pvalues(statistics: Array) -> Array:
    """Return the chi-squared tail for one degree of freedom; SciPy's chdtrc is 20 times slower."""
    return np.asarray(erfc(np.sqrt(statistics.astype(float) / 2)))


def _find_discoveries(pvalues: Array, global_level: float) -> Array:
    """Apply Benjamini-Hochberg to nodes x genes, and again within each node with effects."""
    if pvalues.min() > global_level:
        return np.zeros(pvalues.shape, bool)
    qvalues = false_discovery_control(pvalues, axis=None).reshape(pvalues.shape)
    is_discovery = (qvalues <= _FALSE_DISCOVERY_RATE) & (qvalues.min() <= global_level)
    has_effects = is_discovery.sum(axis=1) >= _MIN_NODE_DISCOVERIES
    if has_effects.any():
        is_discovery[has_effects] |= (
            false_discovery_control(pvalues[has_effects], axis=1) <= _FALSE_DISCOVERY_RATE
        )
    return np.asarray(is_discovery)


def _select_nodes(log_likelihood: Array) -> Array:
    """Return each gene's most probable node, under a prior over nodes fitted to all genes by EM."""
    likelihood = np.exp(log_likelihood - log_likelihood.max(axis=0))
    prior = np.ones((len(likelihood), 1))
    for _ in range(_N_EM_ROUNDS):
        posterior = prior * likelihood
        prior = (posterior / posterior.sum(axis=0)).sum(axis=1, keepdims=True) + 1 / len(likelihood)
    return np.asarray(posterior.argmax(axis=0))


def _shrink_ratios(
    observed: Array, expected: Array, variance: Array, statistics: Array, *, threshold: float
) -> Array:
    """Return observed over expected sums.

    A level whose statistic is below ``threshold`` is shrunk towards 1 by empirical Bayes, so that
    an effect in one level does not turn the sampling noise of the others into factors.
    """
    excess = np.maximum(((observed - expected) ** 2 - variance).sum(axis=0), 0)
    signal = safe_divide(excess, (expected**2).sum(axis=0)) * expected**2
    weight = np.where(statistics >= threshold, 1, safe_divide(signal, signal + variance))
    return np.asarray(1 + weight * ((observed + _PSEUDOCOUNT) / (expected + _PSEUDOCOUNT) - 1))
