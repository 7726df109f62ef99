"""The weighted sum of the candidates' fractions, for some cells."""

from collections.abc import Callable, Iterable, Sequence

import numpy as np
import scipy.sparse as sp

from skimpute.base import BaseCandidate, CellFeatures
from skimpute.components.candidates import OwnCounts, TableCandidate
from skimpute.utils import (
    Array,
    Matrix,
    RowProduct,
    RowTerm,
    call_candidate,
    scale_entries,
    slice_rows,
    to_dense,
)

#: Dense entries whose working arrays fit in the processor's cache, and the fewest rows worth a
#: call.
_STEP_ENTRIES, _MIN_STEP_ROWS = 2**21, 16

#: A candidate's fractions: a term, or a function that returns them for a slice of the cells.
Shares = RowTerm | Callable[[slice], Matrix]


def get_step_size(n_genes: int) -> int:
    """Return the number of rows to process at once."""
    return max(_STEP_ENTRIES // max(n_genes, 1), _MIN_STEP_ROWS)


def prepare_shares(candidate: BaseCandidate, cells: CellFeatures) -> Shares:
    """Return a candidate's fractions, without computing a cells x genes array yet."""
    # A subclass may have replaced ``shares``.
    method = type(candidate).shares
    if isinstance(candidate, TableCandidate) and method is TableCandidate.shares:
        return candidate.build_term(cells)
    if isinstance(candidate, OwnCounts) and method is OwnCounts.shares:
        fractions = candidate.compute_fractions(cells)
        return lambda rows: slice_rows(fractions, rows)
    return lambda rows: call_candidate(candidate, cells.take(rows), cells.counts.shape[1])


class Mixture:
    """The cells' totals times the candidates' fractions, weighted per gene, times ``factors``."""

    def __init__(
        self,
        shares: Iterable[tuple[Shares, Array]],
        totals: Array,
        factors: Sequence[RowTerm] = (),
    ) -> None:
        shares = list(shares)
        terms = [term._replace(scale=w) for term, w in shares if isinstance(term, RowTerm)]
        self._functions = [(function, w) for function, w in shares if callable(function)]
        self._product = RowProduct([*terms, *factors], totals)

    def predict(self, rows: slice = slice(None)) -> Array:
        """Return the expected counts of some of the cells."""
        initial = None
        for function, weight in self._functions:
            values = function(rows)
            if sp.issparse(values):
                values = to_dense(scale_entries(values, np.ones(values.shape[0]), weight))
            else:
                values = values * weight
            initial = values if initial is None else np.add(initial, values, out=initial)
        return self._product.evaluate(rows, initial)
