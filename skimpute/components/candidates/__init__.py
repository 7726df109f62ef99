"""Candidates: the estimates of each cell's gene fractions that `StackingDenoiser` mixes."""

from skimpute.components.candidates._linear import LinearLowRank
from skimpute.components.candidates._low_rank import PoissonLowRank
from skimpute.components.candidates._neighbors import NeighborPool
from skimpute.components.candidates._own import OwnCounts
from skimpute.components.candidates._pooled import GroupProfile as GroupProfile
from skimpute.components.candidates._pooled import PooledProfile as PooledProfile
from skimpute.components.candidates._smoother import SmootherCandidate as SmootherCandidate

__all__ = ["LinearLowRank", "NeighborPool", "OwnCounts", "PoissonLowRank"]
