"""Base class of detectors for which every zero of a flagged gene is a dropout."""

from typing import Self

from skimpute.base import BaseDetector
from skimpute.utils import CSR, Array, Matrix, check_input, mask_zeros, to_csr

#: The stored fields of every such detector.
GENE_MASK_FIELDS = {"n_features_in_": "=genes", "dropout_genes_": "genes"}


class GeneMaskDetector(BaseDetector):
    """Flags the genes of one group of cells whose zeros are dropouts."""

    def _flag_genes(self, X: CSR) -> Array:
        raise NotImplementedError

    def fit(self, X: Matrix, y: None = None) -> Self:
        """Learn from one group's raw counts ``X``; ``y`` is ignored."""
        self.check_parameters()
        self.dropout_genes_ = self._flag_genes(to_csr(check_input(self, X, reset=True)))
        return self

    def transform(self, X: Matrix) -> Array:
        """Return the dense boolean mask of the dropouts in the raw counts ``X``."""
        return mask_zeros(to_csr(check_input(self, X, reset=False)), self.dropout_genes_)
