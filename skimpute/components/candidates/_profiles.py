"""Candidates that are a profile: of all cells, of the cell's group, or of the cell itself."""

from typing import Self

import numpy as np

from skimpute.base import BaseCandidate
from skimpute.components.candidates._table import TableCandidate
from skimpute.utils import (
    CSR,
    Array,
    CellFeatures,
    RowTerm,
    compute_group_sums,
    compute_pooled_profile,
    register_state,
    safe_divide,
    scale_rows,
    take_columns,
    to_dense,
)


@register_state("pooled_profile", {"profile_": "_"})
class PooledProfile(TableCandidate):
    """The gene fractions of all cells together."""

    def learn(self, cells: CellFeatures, weight: Array, columns: Array) -> Self:
        self.profile_ = to_dense(compute_pooled_profile(cells.counts, weight)[columns])
        return self

    def build_term(self, cells: CellFeatures) -> RowTerm:
        return RowTerm(self.profile_[None], np.ones((len(cells.totals), 1)))


@register_state("group_profile", {"profiles_": "_ _"})
class GroupProfile(TableCandidate):
    """The gene fractions of the cell's group."""

    def __init__(self, n_groups: int) -> None:
        self.n_groups = n_groups

    def learn(self, cells: CellFeatures, weight: Array, columns: Array) -> Self:
        sums = compute_group_sums(scale_rows(cells.counts, weight), cells.groups, self.n_groups)
        self.profiles_ = to_dense(safe_divide(sums[:, columns], sums.sum(axis=1, keepdims=True)))
        return self

    def build_term(self, cells: CellFeatures) -> RowTerm:
        return RowTerm(self.profiles_, np.ones((len(cells.totals), 1)), cells.groups[:, None])


@register_state("own_counts", {"columns_": "_"})
class OwnCounts(BaseCandidate):
    """A candidate for `StackingDenoiser`: the cell's observed fractions.

    The gamma update gives a count little weight where the prior is tiny. This gets weight where
    such counts tend to repeat, as with bursts or duplicated molecules.

    Examples
    --------
    >>> from skimpute import StackingDenoiser
    >>> StackingDenoiser.default_candidates()["own"]
    OwnCounts()
    """

    def learn(self, cells: CellFeatures, weight: Array, columns: Array) -> Self:
        """Remember the genes to return."""
        self.columns_ = columns
        return self

    def compute_fractions(self, cells: CellFeatures) -> CSR:
        """Return the result of `shares` as CSR."""
        return scale_rows(take_columns(cells.counts, self.columns_), safe_divide(1, cells.totals))

    def shares(self, cells: CellFeatures) -> Array:
        """Return the counts over their totals."""
        return to_dense(self.compute_fractions(cells))
