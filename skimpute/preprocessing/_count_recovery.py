"""Exact recovery of counts from normalised, log or square-root values."""

from collections.abc import Iterator
from itertools import product
from typing import NamedTuple

import numpy as np

from skimpute.preprocessing._count_type import (
    INVERSE_TRANSFORMS,
    is_integer_valued,
    is_log_transformed,
    is_umi_like,
)
from skimpute.utils import (
    CSR,
    Array,
    NotCountsError,
    check_values,
    compile_kernel,
    reduce_rows,
    replace_data,
    select_spaced_indices,
    take_columns,
)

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
#: More reads than any cell has. A wrong exponential gives such totals.
_MAX_TOTAL = 1e9

#: An integer row of this many values, from 1 to at least this maximum, is raw counts. As base-2
#: logarithms or square roots, it would have counts of 1 and 7 or 9, but none of 2.
_MIN_RAW_VALUES, _MIN_RAW_MAXIMUM = 5, 3
#: A row with fewer values fits some transform by chance.
_MIN_EVIDENT_VALUES = 10
_N_TRIED_ROWS = 17
#: A smaller fraction of rows that are scaled integers says nothing about the others.
_MIN_SCALED_ROWS = 0.1


class Inversion(NamedTuple):
    """The inverse of one transform, and of each cell's scaling."""

    #: A key of ``INVERSE_TRANSFORMS``, or ``SCALING``.
    transform: str
    #: Whether each cell has a unit of its own; otherwise the unit is 1.
    is_scaled: bool
    #: Half of the last decimal place, if the values were rounded.
    absolute_error: float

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
        counts, is_recovered = _recover_rows(
            lower * (1 - _RELATIVE_ERROR),
            upper * (1 + _RELATIVE_ERROR),
            X.indptr.astype(np.int64),
            self.is_scaled,
        )
        is_recovered &= reduce_rows(np.add, X, counts) <= _MAX_TOTAL
        # Values beyond any logarithm were clipped, and would all pass for counts of 1.
        is_recovered &= reduce_rows(np.maximum, X, values) < maximum
        return replace_data(
            X, np.where(np.repeat(is_recovered, np.diff(X.indptr)), counts, X.data).astype(X.dtype)
        ), is_recovered


class CountRecovery(NamedTuple):
    """A converter for `ChunkedMatrix` that returns each row as counts, whatever its transform.

    Without ``inversions`` it guards a matrix whose inspected rows were all raw counts.
    """

    inversions: tuple[Inversion, ...] = ()
    #: Whether rows of raw counts were seen beside the others, as after a concatenation.
    is_mixed: bool = True
    #: The stored columns that are genes; others, such as antibodies, are left unchanged.
    columns: Array | None = None

    def describe(self) -> str:
        """Return the names of the transforms, for messages."""
        names = " and ".join(dict.fromkeys(inversion.describe() for inversion in self.inversions))
        return f"{names} in some cells" if names and self.is_mixed else names

    def recover(self, X: CSR) -> tuple[CSR, Array]:
        """Return the counts, and which rows are integer within rounding."""
        is_recovered = find_integer_rows(X) if self.is_mixed else _find_raw_rows(X)
        for inversion in self.inversions:
            if is_recovered.all():
                break
            counts, is_inverted = inversion.recover(X[~is_recovered])
            values = X.data.copy()
            values[np.repeat(~is_recovered, np.diff(X.indptr))] = counts.data
            X, is_recovered[~is_recovered] = replace_data(X, values), is_inverted
        return X, is_recovered

    def __call__(self, chunk: CSR, rows: Array | range) -> CSR:
        if not self.inversions and is_integer_valued(chunk.data):
            return chunk
        genes = chunk if self.columns is None else take_columns(chunk, np.sort(self.columns))
        check_values(genes, rows)
        recovery = self if self.inversions else find_count_recovery(genes) or self
        counts, is_recovered = recovery.recover(genes)
        if not is_recovered.all() and (self.inversions or is_log_transformed(genes[~is_recovered])):
            raise NotCountsError(
                f"The values look like {self.describe() or 'counts'}, but row (cell) "
                f"{rows[int(is_recovered.argmin())]} does not convert back to integers. Give the "
                f"raw counts."
            )
        if self.columns is None:
            return counts
        values = chunk.data.copy()
        values[np.isin(chunk.indices, self.columns)] = counts.data
        return replace_data(chunk, values)


def find_integer_rows(X: CSR) -> Array:
    """Return which rows hold only integers."""
    return ~reduce_rows(np.logical_or, X, X.data != np.rint(X.data))


def _find_raw_rows(X: CSR) -> Array:
    lowest, highest = (reduce_rows(function, X, X.data) for function in (np.minimum, np.maximum))
    return np.asarray(
        find_integer_rows(X)
        & (lowest == 1)
        & (highest >= _MIN_RAW_MAXIMUM)
        & (np.diff(X.indptr) >= _MIN_RAW_VALUES)
    )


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


def _find_inversion(X: CSR) -> Inversion | None:
    """Return the inversion that makes every row of ``X`` integer."""
    transforms = (SCALING, *(() if is_integer_valued(X.data) else INVERSE_TRANSFORMS))
    for error, transform, is_scaled in product(
        _estimate_rounding_errors(X.data), transforms, (False, True)
    ):
        inversion = Inversion(transform, is_scaled, error)
        # A few rows rule out most transforms cheaply.
        if (transform != SCALING or is_scaled) and inversion.recover(X[:20])[1].all():
            counts, is_recovered = inversion.recover(X)
            # If every count were 1, the values would fit any transform.
            if is_recovered.all() and counts.data.max() > 1:
                return inversion
    return None


def _iter_row_inversions(X: CSR) -> Iterator[Inversion]:
    """Yield the inversions of a few single rows."""
    rows = np.flatnonzero(np.diff(X.indptr) >= _MIN_EVIDENT_VALUES)
    for row in rows[select_spaced_indices(len(rows), _N_TRIED_ROWS)]:
        if (inversion := _find_inversion(X[[row]])) and inversion.recover(X[[row]])[
            0
        ].data.max() >= _MIN_RAW_MAXIMUM:
            yield inversion


def find_count_recovery(X: CSR) -> CountRecovery | None:
    """Return the recovery of the rows of ``X`` that need one, or ``None`` if it recovers none.

    Samples that were concatenated may each have a transform of their own, or none. Plain scaling is
    undone only for UMI counts, since TPM and scaled read counts are valid input.
    """
    if X.nnz == 0 or (X.data.min() <= 1 and is_integer_valued(X.data)):
        return None
    is_mixed = bool(_find_raw_rows(X).any())
    remaining = X[~find_integer_rows(X)] if is_mixed else X
    inversions = [inversion] if remaining.nnz and (inversion := _find_inversion(remaining)) else []
    if not inversions:
        inversions = sorted(
            set(_iter_row_inversions(remaining)),
            key=lambda i: (i.transform != SCALING, -i.recover(remaining)[1].sum(), i),
        )
    elif inversions[0].transform == "square root":
        # Scaled counts also pass for the square roots of scaled counts.
        scalings = {i for i in _iter_row_inversions(remaining) if i.transform == SCALING}
        inversions = [*sorted(scalings), *inversions]
    if not inversions:
        return None
    recovery = CountRecovery(tuple(inversions), is_mixed)
    if all(inversion.transform == SCALING for inversion in inversions):
        counts, is_recovered = recovery.recover(X)
        is_umi = is_recovered.mean() > _MIN_SCALED_ROWS and is_umi_like(counts[is_recovered])
        return recovery if is_umi else None
    return recovery


def is_transformed(X: CSR) -> bool:
    """Return whether the values are logarithms or square roots, recoverable or not."""
    if (recovery := find_count_recovery(X)) is None:
        return is_log_transformed(X)
    return any(inversion.transform != SCALING for inversion in recovery.inversions)
