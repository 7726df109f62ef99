"""The replicates and the technical batches of a comparison between two arms of a study."""

from collections.abc import Collection

import numpy as np
import pandas as pd

from skimpute.batches._design import ATTRIBUTE_ROLE, DERIVED_ROLE, SAMPLE_ROLE, Column, StudyDesign
from skimpute.batches._labels import is_nested
from skimpute.batches._names import ANNOTATION, DONOR, LIBRARY, SAMPLE, UNKNOWN, mentions_library
from skimpute.utils import Array

#: The fewest replicates that each arm needs.
MIN_REPLICATES = 2
#: A column of an unknown name with fewer levels is more likely a property, such as sex.
_MIN_UNNAMED_LEVELS = 3
#: A batch is balanced if its fraction of the two arms' samples differs by no more than this.
_MAX_IMBALANCE = 0.1


def _count_per_arm(column: Column, arms: Array) -> list[int]:
    return [len(np.unique(column.codes[arms == arm])) for arm in (0, 1)]


def _is_within(inner: Column, outer: Column, arms: Array) -> bool:
    """Return whether each level of ``inner`` has, within an arm, one level of ``outer``."""
    rows = arms >= 0
    return is_nested(outer.codes[rows], 2 * inner.codes[rows] + arms[rows])


def select_replicate(
    design: StudyDesign, arms: Array, excluded: Collection[str | None]
) -> tuple[Column | None, str]:
    """Return the column of biological units, or else ``None`` and the reason.

    ``arms`` is 0 or 1 for a compared cell, and otherwise -1. Several possible columns are an error.
    """
    units = [
        column
        for column in design.columns.values()
        if column.name not in excluded
        and column.is_categorical
        and (
            column.kind <= LIBRARY
            or (column.kind == UNKNOWN and column.n_levels >= _MIN_UNNAMED_LEVELS)
        )
    ]
    units.sort(key=lambda column: (column.kind, column.n_levels))
    reason = ""
    for single in [c for c in units if max(_count_per_arm(c, arms)) < MIN_REPLICATES]:
        units = [c for c in units if c is not single]
        # Libraries of one sample are no replicates, but a pooled sample can hold several donors.
        if single.kind <= SAMPLE:
            reason = reason or f" ({single.name!r} has one value in each arm)"
            units = [
                c for c in units if c.kind == DONOR or (single.kind == SAMPLE and c.kind != LIBRARY)
            ]
    unnamed = [column for column in units if column.kind == UNKNOWN]
    # A column that only merges the levels of another is an attribute, or a cell type.
    candidates = [c for c in unnamed if c.role != DERIVED_ROLE] or unnamed * (
        len(units) == len(unnamed)
    )
    if units and units[0].kind <= SAMPLE:
        sample = units[0]
        coarser = [
            c for c in candidates if c.n_levels < sample.n_levels and _is_within(sample, c, arms)
        ]
        pairs = [c for c in coarser if _is_within(c, sample, arms)]
        candidates = [sample, *(c for c in coarser if _could_be_donors(c, arms))]
        candidates = [sample] if sample.kind == DONOR else pairs[:1] or candidates
    else:
        finest = [
            c
            for c in candidates
            if not any(o.n_levels > c.n_levels and is_nested(c.codes, o.codes) for o in candidates)
        ]
        samples = [column for column in finest if column.role in (SAMPLE_ROLE, ATTRIBUTE_ROLE)]
        candidates = (
            list({c.codes.tobytes(): c for c in (samples or finest)[::-1]}.values()) or units[:1]
        )
    if len(candidates) > 1:
        raise ValueError(
            f"The replicates could be any of {[column.name for column in candidates]}. Name the "
            "column of donors or animals in replicate=, or give replicate=None to test cells."
        )
    return next(iter(candidates), None), reason


def _could_be_donors(column: Column, arms: Array) -> bool:
    """Return whether each arm has several levels of ``column``, and the arms share none."""
    sizes = _count_per_arm(column, arms)
    return min(sizes) >= MIN_REPLICATES and sum(sizes) == len(np.unique(column.codes[arms >= 0]))


def list_technical_batches(design: StudyDesign, replicates: Array, arms: Array) -> list[Column]:
    """Return the library columns that several ``replicates`` share, and the arms do not equally."""
    rows, batches = arms >= 0, []
    for column in design.columns.values():
        if not (
            mentions_library(column.name) and column.is_categorical and column.kind != ANNOTATION
        ):
            continue
        if is_nested(replicates[rows], column.codes[rows]):
            continue
        fractions = pd.crosstab(
            [arms[rows], replicates[rows]], column.codes[rows], normalize="index"
        )
        if np.ptp(fractions.groupby(level=0).mean().to_numpy(), axis=0).max() > _MAX_IMBALANCE:
            batches.append(column)
    return batches
