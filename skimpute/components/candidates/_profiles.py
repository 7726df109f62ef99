"""Candidates that are a profile: of all cells, of the cell's group, or of the cell itself."""

from typing import Self

import numpy as np

from skimpute.base import BaseCandidate
from skimpute.utils import (
    Array,
    CellFeatures,
    compute_group_sums,
    compute_pooled_profile,
    perturb_sums,
    register_state,
    safe_divide,
    scale_rows,
    take_columns,
    to_dense,
)


@register_state("pooled_profile", {"profile_": "_"})
class PooledProfile(BaseCandidate):
    """The gene fractions of all cells together."""

    def learn(self, cells: CellFeatures, weight: Array, columns: Array) -> Self:
        self.profile_ = to_dense(compute_pooled_profile(cells.counts, weight)[columns])
        return self

    def shares(self, cells: CellFeatures) -> Array:
        return np.broadcast_to(self.profile_, (len(cells.totals), len(self.profile_)))


@register_state("group_profile", {"profiles_": "_ _"})
class GroupProfile(BaseCandidate):
    """The gene fractions of the cell's group."""

    def __init__(self, n_groups: int) -> None:
        self.n_groups = n_groups

    def learn(self, cells: CellFeatures, weight: Array, columns: Array) -> Self:
        sums = compute_group_sums(scale_rows(cells.counts, weight), cells.groups, self.n_groups)
        sums = perturb_sums(sums)
        self.profiles_ = to_dense(safe_divide(sums[:, columns], sums.sum(axis=1, keepdims=True)))
        return self

    def shares(self, cells: CellFeatures) -> Array:
        return np.asarray(self.profiles_[cells.groups])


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

    def shares(self, cells: CellFeatures) -> Array:
        """Return the counts over their totals."""
        counts = take_columns(cells.counts, self.columns_)
        return to_dense(scale_rows(counts, safe_divide(1, cells.totals)))
