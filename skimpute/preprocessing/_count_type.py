"""The one place that tells UMI counts, read counts and transformed values apart."""

from collections.abc import Callable

import numpy as np

from skimpute.utils import (
    CSR,
    Array,
    compute_gene_means,
    compute_gene_moments,
    compute_row_totals,
    replace_data,
    safe_divide,
    select_top_indices,
    to_dense,
)

COUNT_TYPES = ("auto", "umi", "reads")
#: log2 of a million: no log-normalised value is larger.
_MAX_LOG_VALUE = 20
#: The inverse of each common transform of counts, by its name in messages.
INVERSE_TRANSFORMS: dict[str, Callable[[Array], Array]] = {
    "log1p": np.expm1,
    "log2(x + 1)": lambda values: np.expm1(values * np.log(2)),
    "log10(x + 1)": lambda values: np.expm1(values * np.log(10)),
    "square root": np.square,
}
#: Cell totals that vary by less than this fraction were normalised.
_MAX_NORMALIZED_VARIATION = 0.02
#: Counts have a variance of at least their mean, slightly less after ambient RNA is subtracted.
_MIN_COUNT_FANO_FACTOR = 0.7
_N_TOP_GENES = 10
#: How far the variance of a standardised gene can be from 1 in a sample of the rows.
_MAX_VARIANCE_ERROR = 0.25
#: The largest fraction of the entries of a count matrix that can lie between 0 and 0.5.
_MAX_SMALL_ENTRIES = 0.2
#: Counts up to this are "low". Ones alone are too few in marker genes, which are off or high.
_MAX_LOW_COUNT = 3
#: UMI counts have a low-count ratio near 1, and 0.6 or more for marker genes. Amplification spreads
#: a molecule over many reads, which leaves read counts and TPM at about 0.4 or less.
_MIN_UMI_LOW_COUNT_RATIO = 0.55


def is_integer_valued(values: Array) -> bool:
    """Return whether all values are integers."""
    return values.dtype.kind in "iub" or bool((values == np.rint(values)).all())


def _has_constant_totals(X: CSR, values: Array) -> bool:
    totals = compute_row_totals(replace_data(X, values))[np.diff(X.indptr) > 0]
    return len(totals) > 2 and bool(totals.std() < _MAX_NORMALIZED_VARIATION * totals.mean())


def is_log_transformed(X: CSR) -> bool:
    """Return whether the values look like logarithms or square roots rather than counts.

    They do if inverting a transform gives every cell the same total, or if they are small
    fractions without the variance or the mode at 1 that counts have.
    """
    if X.nnz == 0 or np.mean(np.rint(X.data) != X.data) < 0.5:
        return False
    values, is_small = X.data.astype(np.float64), X.data.max() <= _MAX_LOG_VALUE
    if _has_constant_totals(X, values) and not is_small:
        return False
    inverses = INVERSE_TRANSFORMS.values() if is_small else [np.square]
    if any(_has_constant_totals(X, inverse(values)) for inverse in inverses):
        return True
    _, mean, variance = compute_gene_moments(X)
    top = select_top_indices(mean, _N_TOP_GENES)
    is_count_like = (
        np.median(variance[top] / mean[top]) >= _MIN_COUNT_FANO_FACTOR and np.median(values) <= 2
    )
    return bool(is_small and not is_count_like)


def is_standardized(X: CSR) -> bool:
    """Return whether each gene was divided by its standard deviation, without centring."""
    if X.shape[0] < _N_TOP_GENES or is_integer_valued(X.data):
        return False
    detected, _, variance = compute_gene_moments(X)
    top = select_top_indices(detected, max(int(np.count_nonzero(detected)) // 10, _N_TOP_GENES))
    return bool(np.mean(np.abs(variance[top] - 1) < _MAX_VARIANCE_ERROR) > 0.9)


def is_smoothed(X: CSR) -> bool:
    """Return whether many entries of the detected genes are fractions of a molecule.

    Counts, corrected or not, keep their zeros. A denoiser's expected counts do not.
    """
    n_small = compute_row_totals(replace_data(X, to_dense(X.data < 0.5)))[np.diff(X.indptr) > 0]
    fractions = n_small / (_MAX_SMALL_ENTRIES * np.count_nonzero(X.getnnz(axis=0)))
    # Only one batch may be denoised.
    return bool(X.nnz and (fractions.mean() > 1 or np.quantile(fractions, 0.9) > 1.5))


def compute_low_count_ratio(X: CSR) -> float:
    """Return the number of counts from 1 to 3, over that of a geometric law with as many zeros.

    Unlike the plain fraction of low counts, this does not depend on the genes' levels, so it holds
    for selected genes and panels. It is the median over genes, each weighted by its expected
    number. Fractions count as the nearest integer.
    """
    n_detected, n_high = (
        compute_gene_means(replace_data(X, to_dense(X.data >= bound + 0.5))) * X.shape[0]
        for bound in (0, _MAX_LOW_COUNT)
    )
    detection_rate = n_detected / (np.count_nonzero(np.diff(X.indptr)) + 1)
    expected = n_detected * (1 - detection_rate**_MAX_LOW_COUNT)
    if not expected.any():
        return 0.0
    return float(
        np.quantile(
            safe_divide(n_detected - n_high, expected), 0.5, weights=expected, method="inverted_cdf"
        )
    )


def is_umi_like(X: CSR) -> bool:
    """Return whether the values look like counts of independent molecules."""
    return compute_low_count_ratio(X) >= _MIN_UMI_LOW_COUNT_RATIO


def resolve_count_type(count_type: str, X: CSR, batches: Array | None = None) -> str:
    """Return ``count_type``, or for ``"auto"`` that of ``X``: ``"umi"`` only if every batch is."""
    if count_type not in COUNT_TYPES:
        raise ValueError(f"count_type={count_type!r} is not valid: choose from {COUNT_TYPES}.")
    if count_type != "auto":
        return count_type
    parts = [X] if batches is None else [X[batches == batch] for batch in np.unique(batches)]
    return "umi" if X.nnz and all(is_umi_like(part) for part in parts if part.nnz) else "reads"
