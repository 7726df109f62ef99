"""Base class of the candidates whose fractions are weighted sums of stored gene profiles."""

from abc import abstractmethod

from skimpute.base import BaseCandidate, CellFeatures
from skimpute.utils import Array, RowTerm


class TableCandidate(BaseCandidate):
    """Gives its fractions as a `RowTerm`, so that a mixture takes one pass over the genes."""

    @abstractmethod
    def build_term(self, cells: CellFeatures) -> RowTerm:
        """Return the unevaluated result of `shares`."""

    def shares(self, cells: CellFeatures) -> Array:
        """Return the estimated fractions, of shape (n_cells, n_genes)."""
        return self.build_term(cells).evaluate()
