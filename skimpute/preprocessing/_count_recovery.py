"""Exact recovery of counts from normalised, log or square-root values."""

from typing import NamedTuple

import numpy as np

from skimpute.preprocessing._count_type import (
    INVERSE_TRANSFORMS,
    is_integer_valued,
    is_log_transformed,
    is_umi_like,
)
from skimpute.utils import CSR, Array, NotCountsError, compile_kernel, replace_data

SCALING = "scaling"
#: A few roundings in float32, which most files have even if their dtype is float64.
_RELATIVE_ERROR = 1e-6
_MAX_DECIMALS = 7
#: The largest count that a cell's smallest value is assumed to be.
_MAX_SMALLEST_COUNT = 12
#: A value shows that it is an integer only if its rounding interval is narrower than this many
#: counts. At least half of a cell's values must.
_MAX_INFORMATIVE_WIDTH = 0.2
#: exp(50) is far beyond any count.
_MAX_EXPONENT = 50


class CountRecovery(NamedTuple):
    """A converter for `ChunkedMatrix` that inverts a transform and each cell's scaling."""

    #: A key of ``INVERSE_TRANSFORMS``, or ``SCALING``.
    transform: str
    #: Whether each cell has a unit of its own; otherwise the unit is 1.
    is_scaled: bool
    #: Half of the last decimal place, if the values were rounded.
    absolute_error: float
    #: The stored columns to leave unchanged, such as antibodies.
    skipped_columns: Array

    def describe(self) -> str:
        """Return the name of the transform, for messages."""
        if self.transform == SCALING:
            return "normalised counts"
        return f"{self.transform} of {'normalised ' * self.is_scaled}counts"

    def recover(self, X: CSR) -> tuple[CSR, Array]:
        """Return the counts, and which rows are integer within rounding."""
        values = X.data.astype(np.float64)
        error = _RELATIVE_ERROR * np.abs(values) + self.absolute_error
        inverse = INVERSE_TRANSFORMS.get(self.transform, np.asarray)
        maximum = _MAX_EXPONENT if self.transform.startswith("log") else np.inf
        lower, upper = (inverse(np.clip(values + sign * error, 0, maximum)) for sign in (-1, 1))
        is_skipped = np.zeros(X.shape[1], bool)
        is_skipped[self.skipped_columns] = True
        entries = np.flatnonzero(~is_skipped.take(X.indices))
        counts, is_recovered = _recover_rows(
            lower[entries] * (1 - _RELATIVE_ERROR),
            upper[entries] * (1 + _RELATIVE_ERROR),
            np.searchsorted(entries, X.indptr),
            self.is_scaled,
        )
        values[entries] = counts
        return replace_data(X, values.astype(X.dtype)), is_recovered

    def __call__(self, chunk: CSR, rows: Array | range) -> CSR:
        counts, is_recovered = self.recover(chunk)
        if not is_recovered.all():
            raise NotCountsError(
                f"The values look like {self.describe()}, but row (cell) "
                f"{rows[int(is_recovered.argmin())]} does not convert back to integers. Give the "
                "raw counts."
            )
        return counts


@compile_kernel(error_model="numpy")
def _fit_unit(lower: Array, upper: Array, low: float, high: float, counts: Array) -> bool:
    """Assign integers to the intervals, while narrowing the unit's interval ``low`` to ``high``.

    Values are visited in order of magnitude, so the unit is precise when large counts are rounded.
    """
    n_informative, floor, ceiling, remaining = 0, 0.0, 8 * high, len(lower)
    while remaining and floor < np.inf:
        for j in range(len(lower)):
            if floor <= upper[j] < ceiling:
                count = max(np.rint((lower[j] + upper[j]) / (low + high)), 1.0)
                low, high = max(low, lower[j] / count), min(high, upper[j] / count)
                if low > high:
                    return False
                counts[j], remaining = count, remaining - 1
                n_informative += upper[j] - lower[j] < _MAX_INFORMATIVE_WIDTH * low
        floor, ceiling = ceiling, 8 * ceiling
    return remaining == 0 and 2 * n_informative >= len(lower)


@compile_kernel(error_model="numpy")
def _recover_rows(
    lower: Array, upper: Array, indptr: Array, is_scaled: bool
) -> tuple[Array, Array]:
    counts, is_recovered = np.zeros(len(lower)), indptr[1:] == indptr[:-1]
    for i in range(len(is_recovered)):
        row = slice(indptr[i], indptr[i + 1])
        for smallest_count in range(1, (_MAX_SMALLEST_COUNT if is_scaled else 1) + 1):
            if is_recovered[i]:
                break
            low, high = 1.0, 1.0
            if is_scaled:
                low, high = lower[row].min() / smallest_count, upper[row].min() / smallest_count
            is_recovered[i] = low > 0 and _fit_unit(lower[row], upper[row], low, high, counts[row])
    return counts, is_recovered


def _estimate_rounding_errors(values: Array) -> list[float]:
    """Return 0, and half of the last decimal place if all values are rounded to one."""
    for decimals in range(_MAX_DECIMALS):
        if np.allclose(np.round(values.astype(np.float64), decimals), values, rtol=2e-7, atol=0):
            return [0, 0.5 * 10.0**-decimals]
    return [0]


def find_count_recovery(X: CSR) -> CountRecovery | None:
    """Return the recovery that makes every row of ``X`` integer, if one is needed and works.

    Plain scaling is undone only for UMI counts, since TPM and scaled read counts are valid input.
    """
    is_integer = is_integer_valued(X.data)
    if X.nnz == 0 or (is_integer and X.data.min() <= 1):
        return None
    for error in _estimate_rounding_errors(X.data):
        for transform in (SCALING, *(() if is_integer else INVERSE_TRANSFORMS)):
            for is_scaled in (False, True):
                recovery = CountRecovery(transform, is_scaled, error, np.zeros(0, int))
                # A few rows rule out most transforms cheaply.
                if (transform == SCALING and not is_scaled) or not recovery.recover(X[:20])[
                    1
                ].all():
                    continue
                counts, is_recovered = recovery.recover(X)
                # If every count were 1, the values would fit any transform.
                if is_recovered.all() and counts.data.max() > 1:
                    return recovery if transform != SCALING or is_umi_like(counts) else None
    return None


def is_transformed(X: CSR) -> bool:
    """Return whether the values are logarithms or square roots, recoverable or not."""
    recovery = find_count_recovery(X)
    return is_log_transformed(X) if recovery is None else recovery.transform != SCALING
