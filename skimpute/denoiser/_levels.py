"""The off and on levels of a gene, by Otsu's threshold on the square roots of its fractions."""

import numpy as np

from skimpute.utils import (
    MIN_POOLED_CELLS,
    Array,
    check_sizes,
    compile_kernel,
    map_row_slices,
    safe_divide,
    to_dense,
)

#: Histogram bins are quarters of an octave, from a fraction of 2 ** -24 to 1.
_N_BINS, _MANTISSA_SHIFT = 96, 21
_FIRST_BIN = int(np.float32(2.0**-24).view(np.int32)) >> _MANTISSA_SHIFT
_EDGES = ((np.arange(_N_BINS + 1, dtype=np.int32) + _FIRST_BIN) << _MANTISSA_SHIFT).view(np.float32)
_CENTERS = (_EDGES[1:] + _EDGES[:-1]) / 2
#: A gene has two levels if the means on either side of the threshold differ by this factor. It is
#: lower for calls, which leave the values as they are.
_MIN_LEVEL_RATIO, _MIN_CALL_RATIO = 8, 6
#: Such a gene is off below this fraction of its upper level, and below this count in a cell of
#: the median depth.
_OFF_FRACTION, _MAX_OFF_COUNT = 0.1, 0.1
#: The fraction of a part's expected molecules that may lie where their gene is off. Each costs
#: about 3 nats of held-out likelihood.
_MAX_OFF_MOLECULES = 0.008
#: The same for the genes whose upper level lies in another part.
_MAX_CROSS_PART_OFF_FRACTION = 0.0005
_TILE_GENES = 256


@compile_kernel()
def _count_bins(
    expected: Array, inverse_totals: Array, first: int, stop: int, histogram: Array
) -> None:
    fractions = np.empty(_TILE_GENES, np.float32)
    # The leading bits of a positive float are its logarithm.
    bits = fractions.view(np.int32)
    # The bins of a tile of genes stay in the processor's cache.
    for start in range(first, stop, _TILE_GENES):
        tile = histogram[start : min(start + _TILE_GENES, stop)]
        for i in range(len(expected)):
            row, scale = expected[i, start:], inverse_totals[i]
            for j in range(len(tile)):
                fractions[j] = row[j] * scale
            for j in range(len(tile)):
                bits[j] = min(max((bits[j] >> _MANTISSA_SHIFT) - _FIRST_BIN, 0), _N_BINS - 1)
            for j in range(len(tile)):
                tile[j, np.uint32(bits[j])] += np.float32(1)


def count_fractions(expected: Array, totals: Array) -> Array:
    """Return the bins x genes histogram of ``expected`` over the cells' ``totals``."""
    check_sizes(len(expected), len(totals))
    inverse_totals = to_dense(safe_divide(1, totals))
    histogram = np.zeros((expected.shape[1], _N_BINS), np.float32)
    map_row_slices(
        lambda genes: _count_bins(expected, inverse_totals, genes.start, genes.stop, histogram),
        len(histogram),
        expected.size,
    )
    return np.ascontiguousarray(histogram.T)


def find_levels(histogram: Array, min_ratio: float = _MIN_LEVEL_RATIO) -> tuple[Array, Array]:
    """Return each gene's threshold and upper level; infinity and 0 without two levels."""
    sizes, roots, sums = (
        np.cumsum(histogram * (_CENTERS**power)[:, None], axis=0) for power in (0, 0.5, 1)
    )
    separation = (roots * sizes[-1] - roots[-1] * sizes) ** 2 / np.maximum(
        sizes * (sizes[-1] - sizes), 0.5
    )
    best, genes = separation.argmax(axis=0), np.arange(histogram.shape[1])
    lower = safe_divide(sums[best, genes], sizes[best, genes])
    upper = safe_divide(sums[-1] - sums[best, genes], sizes[-1] - sizes[best, genes])
    # A few stray cells would otherwise give two levels to every gene that they have.
    has_levels = (
        (upper >= min_ratio * lower)
        & (lower > 0)
        & (sizes[-1] - sizes[best, genes] >= MIN_POOLED_CELLS)
    )
    # Between well-separated levels all bins tie, so the threshold is midway between their roots.
    threshold = ((np.sqrt(lower) + np.sqrt(upper)) / 2) ** 2
    return np.where(has_levels, threshold, np.inf), upper * has_levels


def find_gene_levels(histograms: list[Array], depths: list[float]) -> tuple[Array, list[Array]]:
    """Return each gene's threshold for calls, and in each part the fraction below which it is off.

    Genes can be off in the order of how few of their molecules that affects, up to
    `_MAX_OFF_MOLECULES`. Without a limit, a tissue would lose every gene that is higher in another.
    """
    overall = np.sum(histograms, axis=0)
    call_levels, overall_upper = find_levels(overall, _MIN_CALL_RATIO)[0], find_levels(overall)[1]
    off_levels = []
    for histogram, depth in zip(histograms, depths, strict=True):
        upper = overall_upper if len(histograms) == 1 else find_levels(histogram)[1]
        level = _OFF_FRACTION * np.where(upper > 0, upper, overall_upper)
        level = np.minimum(level, _MAX_OFF_COUNT / depth)
        # On an edge, since a constant gene's bin is otherwise counted on the wrong side.
        level = np.append(0, _EDGES)[np.searchsorted(_EDGES, level, side="right")]
        affected = _CENTERS @ (histogram * (_CENTERS[:, None] < level))
        order = np.argsort(safe_divide(affected, _CENTERS @ overall), kind="stable")
        for genes, limit in (
            (order[upper[order] > 0], _MAX_OFF_MOLECULES),
            (order[upper[order] == 0], _MAX_CROSS_PART_OFF_FRACTION),
        ):
            level[genes[np.cumsum(affected[genes]) > limit * histogram[:, 0].sum()]] = 0
        off_levels.append(level)
    return to_dense(call_levels), off_levels
