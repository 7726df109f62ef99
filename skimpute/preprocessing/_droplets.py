"""Detection of empty droplets from the distribution of row totals."""

import numpy as np
import pandas as pd
from scipy.ndimage import gaussian_filter1d

from skimpute.utils import Array

#: Fewer barcodes than this do not define a mode of the histogram.
_MIN_BARCODES = 10
#: Cells hold most molecules, so the barcode at this quantile of the molecules is a cell.
_CELL_MOLECULE_QUANTILE = 0.75
#: Histogram of log10(total / cell depth): from 1/316 to 3.2 times the depth, 20 bins a decade.
_LOG_BIN_EDGES = np.linspace(-2.5, 0.5, 61)
#: Kernel width in bins (0.1 decades), below the spread of log depth within a population.
_SMOOTHING_BINS = 2
#: Bins searched for the valley: from 1/100 to 0.4 of the cell depth.
_VALLEY_BINS = slice(10, 42)
#: A valley has at most this fraction of the density of the cell mode.
_MAX_VALLEY_DENSITY = 0.5
#: Bins within this relative density of the minimum belong to the same valley.
_VALLEY_TOLERANCE = 0.01
#: Droplet protocols load far fewer cells than droplets, so empty ones are a clear majority.
_MIN_DROPLET_FRACTION = 0.6
#: Twice the tenfold range of depths that Cell Ranger's "ordmag" rule allows among cells.
_MIN_DEPTH_RATIO = 20


def find_droplets(totals: Array) -> Array:
    """Return a mask of the empty droplets; all False unless the matrix is unfiltered.

    The matrix is unfiltered if the histogram of ``totals`` has a valley below the cell depth,
    most barcodes lie below the valley, and they are 20 times shallower than the others. Only
    ratios are used, so a shallow filtered matrix keeps all its cells.
    """
    no_droplets = np.zeros(len(totals), bool)
    sorted_totals = np.sort(totals[totals > 0])
    if len(sorted_totals) < _MIN_BARCODES:
        return no_droplets
    cumulative = np.cumsum(sorted_totals)
    cell_depth = sorted_totals[
        np.searchsorted(cumulative, _CELL_MOLECULE_QUANTILE * cumulative[-1])
    ]
    # Integer totals are jittered, or the gaps between 1, 2 and 3 would be valleys.
    jitter = np.random.default_rng(0).uniform(-0.5, 0.5, len(sorted_totals)) * (sorted_totals >= 1)
    histogram, _ = np.histogram(np.log10((sorted_totals + jitter) / cell_depth), _LOG_BIN_EDGES)
    density = gaussian_filter1d(histogram.astype(float), _SMOOTHING_BINS)
    peak_above = np.maximum.accumulate(density[::-1])[::-1]
    relative_density = (density / np.maximum(peak_above, 1e-9))[_VALLEY_BINS]
    valley_bins = np.flatnonzero(relative_density <= relative_density.min() + _VALLEY_TOLERANCE)
    valley = _VALLEY_BINS.start + int(np.median(valley_bins))
    is_shallow = totals < cell_depth * 10 ** _LOG_BIN_EDGES[valley]
    is_unfiltered = (
        relative_density.min() <= _MAX_VALLEY_DENSITY
        and is_shallow.mean() >= _MIN_DROPLET_FRACTION
        and (~is_shallow).sum() >= _MIN_BARCODES
        and _MIN_DEPTH_RATIO * np.median(totals[is_shallow]) < np.median(totals[~is_shallow])
    )
    return is_shallow if is_unfiltered else no_droplets


def find_droplets_by_batch(totals: Array, batches: Array) -> Array:
    """Apply `find_droplets` to each batch, since batches can differ in depth by any factor."""
    is_droplet = np.zeros(len(totals), bool)
    for rows in pd.Series(totals).groupby(batches).indices.values():
        is_droplet[rows] = find_droplets(totals[rows])
    return is_droplet
