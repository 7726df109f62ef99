"""The components that ``"passthrough"`` resolves to."""

from typing import Self

import numpy as np

from skimpute.base import BaseSmoother
from skimpute.components.detectors._gene_mask import GENE_MASK_FIELDS, GeneMaskDetector
from skimpute.components.partitioners._landmarks import LANDMARK_FIELDS, LandmarkPartitioner
from skimpute.utils import CSR, Array, Matrix, Seed, register_state


@register_state("passthrough_partitioner", LANDMARK_FIELDS)
class PassthroughPartitioner(LandmarkPartitioner):
    """Puts all cells in one group."""

    def __init__(self, random_state: Seed = None) -> None:
        self.random_state = random_state

    def _test_structure(self, X: CSR, result: tuple[float, float] | None) -> bool:
        return False


@register_state("passthrough_detector", GENE_MASK_FIELDS)
class PassthroughDetector(GeneMaskDetector):
    """Calls every zero a dropout, and gives no first values."""

    def _flag_genes(self, X: CSR) -> Array:
        return np.ones(X.shape[1], bool)


@register_state("passthrough_smoother", {"n_features_in_": ""})
class PassthroughSmoother(BaseSmoother):
    """Returns its input."""

    def fit(self, X: Matrix, y: None = None) -> Self:
        """Learn nothing."""
        self.n_features_in_ = X.shape[1]
        return self

    def transform(self, X: Array) -> Array:
        """Return ``X``."""
        return X
