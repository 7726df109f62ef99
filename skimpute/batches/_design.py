"""The role of each column of a study's table of cells.

The structure of the table decides first, then the counts, and a name where those leave it open.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from skimpute.batches._evidence import CountEvidence
from skimpute.batches._labels import MAX_FLOAT_CATEGORIES, is_nested
from skimpute.batches._names import (
    ANNOTATION,
    LIBRARY,
    QUANTITY,
    SAMPLE,
    UNKNOWN,
    VARIABLE,
    classify_name,
)
from skimpute.utils import CSR, Array, log_decision

SAMPLE_ROLE, ATTRIBUTE_ROLE = "sample", "attribute of a sample"
TREATMENT_ROLE, DERIVED_ROLE, UNUSED_ROLE = (
    "treatment of single cells",
    "derived from the counts",
    "unused",
)
BARCODE_SUFFIX = "barcode suffix"
MISSING_LABEL = "(missing)"
#: A column needs this mean number of cells per value; a per-cell identifier has 1.
_MIN_CELLS_PER_LEVEL = 5
#: Integers under an unknown name are codes only if they have at most this many values, or no gaps.
_MAX_INTEGER_CODES = 50


class Column(NamedTuple):
    """One column of a `StudyDesign`."""

    name: str
    values: pd.Series
    #: The levels in the order of their appearance; a missing value is a level.
    codes: Array
    #: From `classify_name`.
    kind: int
    role: str = UNUSED_ROLE
    reason: str = ""
    #: Whether it gets batch factors.
    is_batch: bool = False

    @property
    def n_levels(self) -> int:
        """The number of distinct values."""
        return int(self.codes.max()) + 1

    @property
    def is_categorical(self) -> bool:
        """Whether the values are labels, each of several cells, and not measurements."""
        values, n_levels = self.values, self.n_levels
        if not 1 < n_levels <= len(values) // _MIN_CELLS_PER_LEVEL or is_quantity(
            values, self.kind
        ):
            return False
        if values.dtype.kind not in "iuf" or self.kind < ANNOTATION:
            return True
        return bool(n_levels <= _MAX_INTEGER_CODES or values.max() <= n_levels)


def is_quantity(values: pd.Series, kind: int) -> bool:
    """Return whether a column is a numeric covariate, and not a set of numbered levels."""
    return bool(
        values.dtype.kind in "iuf"
        and values.nunique() > MAX_FLOAT_CATEGORIES
        and (kind == QUANTITY or (values.dropna() % 1).any())
    )


def to_batch_column(values: pd.Series) -> Any:
    """Return floats for a numeric covariate, or else labels; missing values are filled."""
    if is_quantity(values, classify_name(values.name)):
        return values.astype(float).fillna(values.median()).to_numpy()
    codes, levels = pd.factorize(values)
    labels, categories = pd.factorize(np.array([*map(str, levels), MISSING_LABEL], object))
    return pd.Categorical.from_codes(labels[codes], categories)


class StudyDesign:
    """The columns of ``obs`` and the samples in the cells' names, each with its role.

    Parameters
    ----------
    obs : DataFrame
    barcode_batches : ndarray
        What each cell's name has besides its barcode.
    sample_cells : callable
        As in `CountEvidence`.
    declared : str, optional
        A column that the user has named as a variable of the design.
    hidden : str, optional
        A column that the batches must not reveal, since it judges their result.
    """

    def __init__(
        self,
        obs: pd.DataFrame,
        barcode_batches: Array,
        sample_cells: Callable[[], tuple[CSR, Array]],
        declared: str | None = None,
        hidden: str | None = None,
    ) -> None:
        self._evidence = CountEvidence(sample_cells)
        self.columns = {column.name: column for column in encode_columns(obs, barcode_batches)}
        if declared in self.columns and self.columns[declared].kind >= ANNOTATION:
            self.columns[declared] = self.columns[declared]._replace(kind=VARIABLE)
        self._categorical = [column for column in self.columns.values() if column.is_categorical]
        decided: list[Column] = []
        # A column is decided after all those that divide it further.
        for column in sorted(self.columns.values(), key=_rank_column):
            finer = [other for other in decided if is_nested(column.codes, other.codes)]
            role, reason = self._decide_role(column, finer)
            is_batch = role in (SAMPLE_ROLE, ATTRIBUTE_ROLE, TREATMENT_ROLE)
            column = column._replace(role=role, reason=reason, is_batch=is_batch)
            if is_batch and column.is_categorical:
                decided.append(column)
                if same := [other.name for other in finer if other.n_levels == column.n_levels]:
                    column = column._replace(
                        reason=f"has the same groups as {same[0]!r}", is_batch=False
                    )
            if column.is_batch and hidden and _are_related(column, self.columns[hidden]):
                column = column._replace(
                    reason=f"would reveal the labels {hidden!r}", is_batch=False
                )
            self.columns[column.name] = column

    def _decide_role(self, column: Column, finer: list[Column]) -> tuple[str, str]:
        """Return a role and its reason; ``column`` is constant within the ``finer`` columns."""
        if column.n_levels == 1:
            return UNUSED_ROLE, "has one value, or values that cannot be compared"
        if samples := [other.name for other in finer if other.role == SAMPLE_ROLE]:
            role = SAMPLE_ROLE if column.kind <= SAMPLE else ATTRIBUTE_ROLE
            return role, f"is the same for all cells of each {samples[-1]!r}"
        if finer and column.kind > LIBRARY:
            return TREATMENT_ROLE, f"is the same for all cells of each {finer[-1].name!r}"
        if column.kind < ANNOTATION and is_quantity(column.values, column.kind):
            return TREATMENT_ROLE, "is named as a quantity of the design, such as a dose or an age"
        if not column.is_categorical:
            role = DERIVED_ROLE if column.kind == ANNOTATION else UNUSED_ROLE
            return role, f"is a measurement or a name of each cell, with {column.n_levels:,} values"
        coarser = [
            other
            for other in self._categorical
            if other.n_levels < column.n_levels and is_nested(other.codes, column.codes)
        ]
        named = [other.name for other in coarser if other.kind < ANNOTATION]
        has_annotation = any(other.kind == ANNOTATION for other in (column, *coarser))
        if named and column.kind == UNKNOWN and not has_annotation:
            return (
                SAMPLE_ROLE,
                f"divides the cells into samples, each with one value of {named[0]!r}",
            )
        if source := self._evidence.find_threshold(column.codes):
            return DERIVED_ROLE, f"is a threshold on {source}"
        if column.kind <= LIBRARY:
            return SAMPLE_ROLE, "is named as a donor, a sample or a library"
        if column.kind < ANNOTATION:
            return TREATMENT_ROLE, "is named as a variable of the design"
        if self._evidence.is_predictable(column.codes):
            return DERIVED_ROLE, "can be predicted from the counts, as cell types and clusters can"
        role = SAMPLE_ROLE if named else TREATMENT_ROLE
        return role, "is not predicted by the counts, so smoothing would erase its effects"

    def get_batches(self) -> pd.DataFrame:
        """Return the columns that get batch factors, as from `to_batch_column`."""
        return pd.DataFrame(
            {c.name: to_batch_column(c.values) for c in self.columns.values() if c.is_batch}
        )

    def list_skipped(self) -> dict[str, str]:
        """Return the reason for each categorical column that gets no batch factors."""
        return {
            c.name: c.reason for c in self.columns.values() if c.is_categorical and not c.is_batch
        }

    def log_roles(self) -> None:
        """Log the columns by role, in one line."""
        names: dict[str, list[str]] = {}
        for column in self.columns.values():
            if column.is_batch or (column.is_categorical and column.role == DERIVED_ROLE):
                names.setdefault(column.role, []).append(repr(column.name))
        if names:
            roles = "; ".join(f"{role}: {', '.join(columns)}" for role, columns in names.items())
            log_decision(
                f"Design: {roles}. Differences are kept for all but derived columns; --batch-key "
                "(in Python, batch_key=) overrides this."
            )


def encode_columns(obs: pd.DataFrame, barcode_batches: Array) -> Iterator[Column]:
    """Yield the columns of ``obs`` without roles, and the barcode suffix if it varies."""
    for name, values in obs.items():
        try:
            codes = pd.factorize(values, use_na_sentinel=False)[0]
        except TypeError:
            codes = np.zeros(len(values), int)
        yield Column(str(name), values, codes, classify_name(name))
    if (codes := pd.factorize(barcode_batches)[0]).any():
        yield Column(BARCODE_SUFFIX, pd.Series(barcode_batches, obs.index), codes, LIBRARY)


def _rank_column(column: Column) -> tuple[bool, int, int]:
    """Sort the finest columns first; of equal ones, those that can name samples come first."""
    kind = LIBRARY if column.kind == UNKNOWN else column.kind
    return (
        not column.is_categorical,
        -column.n_levels,
        UNKNOWN if column.name == BARCODE_SUFFIX else kind,
    )


def _are_related(first: Column, second: Column) -> bool:
    return is_nested(first.codes, second.codes) or is_nested(second.codes, first.codes)
