"""The test of an attribute of samples for an effect, with the samples as its replicates.

Samples differ, so a test of cells finds an effect of any label that is given to whole samples.
"""

from collections.abc import Iterator

import numpy as np
from scipy.special import digamma, fdtrc, polygamma

from skimpute.batches._labels import BatchLabels, is_nested
from skimpute.batches._sums import LevelSums, Term
from skimpute.utils import Array, encode_one_hot, encode_sparse_one_hot, safe_divide, to_dense

#: The probability that an attribute without an effect gets a term, at most.
_LEVEL = 0.001
#: A gene is tested in a node where the samples have this many of its molecules together.
_MIN_MOLECULES = 50
#: Bins of the level within which genes share a prior variance, and the statistics kept per node.
_N_VARIANCE_BINS, _N_TOP_GENES = 10, 100
#: A column with fewer levels holds others by chance.
_MIN_DONORS = 6


class SampleTest:
    """Tests attributes on ``sums``, whose levels belong to the given ``samples``."""

    def __init__(self, sums: LevelSums, samples: Array) -> None:
        members = encode_sparse_one_hot(samples).T.tocsr()
        observed, expected = (
            (members @ table.reshape(len(table), -1)).reshape(-1, *table.shape[1:])
            for table in (sums.observed, sums.expected)
        )
        expected = expected * to_dense(safe_divide(observed.sum(axis=0), expected.sum(axis=0)))
        #: By node, the samples x genes residuals and expected sums, with the genes by level.
        self._nodes = []
        for node in to_dense(sums.nodes):
            node_expected = node @ expected
            totals = node_expected.sum(axis=0)
            genes = np.argsort(totals, kind="stable")[np.count_nonzero(totals < _MIN_MOLECULES) :]
            if len(genes):
                node_expected = node_expected[:, genes]
                residuals = (node @ observed)[:, genes] - node_expected
                squares = safe_divide(residuals**2, node_expected).sum(axis=0)
                self._nodes.append((residuals, node_expected, squares))

    def has_effect(self, levels: Array) -> bool:
        """Return whether some gene differs between the ``levels`` of the samples, in some node."""
        members = to_dense(encode_one_hot(levels, levels.max() + 1).T)
        pvalues, n_tests = [np.ones(1)], 0
        for residuals, expected, squares in self._nodes:
            sizes = members @ expected.any(axis=1)
            # The effect of a level with one sample is that sample's own.
            is_replicated = sizes > 1
            n_between, n_within = np.count_nonzero(sizes) - 1, np.maximum(sizes - 1, 0).sum()
            if n_between < 1 or n_within < 1:
                continue
            between = (members @ residuals) ** 2 / (members @ expected + np.float32(1e-9))
            variances, degrees = _moderate_variances(
                (squares - between.sum(axis=0)) / n_within, n_within
            )
            statistics = between[is_replicated].sum(axis=0) / n_between / variances
            largest = np.partition(statistics, -min(_N_TOP_GENES, len(statistics)))[-_N_TOP_GENES:]
            pvalues.append(fdtrc(n_between, degrees, largest))
            n_tests += len(statistics)
        ranked = np.sort(np.concatenate(pvalues))
        return bool(n_tests and (ranked * n_tests / np.arange(1, len(ranked) + 1)).min() <= _LEVEL)


def _moderate_variances(variances: Array, degrees: float) -> tuple[Array, float]:
    """Shrink ``variances`` towards those of adjacent genes, and return their degrees of freedom.

    This is the empirical Bayes estimate of limma (Smyth 2004), with a trend.
    """
    logs = np.log(np.maximum(variances, 1e-6))
    bins = np.arange(len(logs)) * min(_N_VARIANCE_BINS, len(logs) // 20 + 1) // len(logs)
    trend = (np.bincount(bins, logs) / np.bincount(bins))[bins]
    excess = max(np.mean((logs - trend) ** 2) - polygamma(1, degrees / 2), 0.02)
    # The inverse of the trigamma function is close to 1 / x + 1 / 2.
    prior_degrees = 2 / excess + 1
    bias = [digamma(d / 2) - np.log(d / 2) for d in (degrees, prior_degrees)]
    weighted = degrees * variances + prior_degrees * np.exp(trend - bias[0] + bias[1])
    return weighted / (degrees + prior_degrees), degrees + prior_degrees


def iter_effective_attributes(
    terms: list[Term], sums: LevelSums, batch: BatchLabels
) -> Iterator[int]:
    """Yield the indices of the ``terms`` that are attributes of these samples with an effect."""
    root = sums.term
    units, tests = [np.arange(root.n_levels)], dict[int, SampleTest]()
    for term_index, term in reversed(list(enumerate(terms))):
        if not term.root == root.column != term.column:
            continue
        levels = np.zeros(root.n_levels, int)
        levels[batch.codes[:, root.column]] = term.level_map[batch.codes[:, term.column]]
        index = max(i for i, unit in enumerate(units) if is_nested(levels, unit))
        if index not in tests:
            tests[index] = SampleTest(sums, units[index])
        unit_levels = np.zeros(units[index].max() + 1, int)
        unit_levels[units[index]] = levels
        if tests[index].has_effect(unit_levels):
            yield term_index
        # The samples of one donor are one replicate for that donor's attributes.
        if term.quantiles is None and term.n_levels >= max(_MIN_DONORS, root.n_levels / 2):
            units.append(levels)
