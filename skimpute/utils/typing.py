"""Types that all packages share."""

from typing import Any, Literal, NamedTuple, TypeAlias, cast

import numpy as np
import pandas as pd
import scipy.sparse as sp
from numpy.typing import NDArray
from sklearn.base import BaseEstimator

Array: TypeAlias = NDArray[Any]
#: With sorted indices, no duplicates and no stored zeros.
CSR: TypeAlias = sp.csr_matrix
#: Cells x genes.
Matrix: TypeAlias = Array | sp.spmatrix | sp.sparray | pd.DataFrame
Estimator: TypeAlias = BaseEstimator
#: The value of a component parameter; ``None`` is the default component.
Slot: TypeAlias = BaseEstimator | Literal["passthrough"] | None
Seed: TypeAlias = int | np.random.RandomState | None


class CellFeatures(NamedTuple):
    """Per-cell data that `StackingDenoiser` computes once for all candidates.

    Attributes
    ----------
    counts : float32 CSR matrix of shape (n_cells, n_genes)
    totals : ndarray of shape (n_cells,)
        The row sums of ``counts``.
    points : ndarray of shape (n_cells, n_components)
        Embedding coordinates, with norm below 1.
    groups : ndarray of shape (n_cells,)
        Coarse group labels.
    neighbors : ndarray of shape (n_cells, n_neighbors)
        Row indices of the nearest training cells, nearest first and never the cell itself.
        The index is -1 where there are too few training cells.
    fold_points : ndarray of shape (n_cells, n_folds, n_fold_components), optional
        Coordinates from all genes but those of one fold, which are free of those genes' noise.
    gene_folds : ndarray of shape (n_genes,), optional
        The fold of each column of ``counts``.
    """

    counts: CSR
    totals: Array
    points: Array
    groups: Array
    neighbors: Array
    fold_points: Array | None = None
    gene_folds: Array | None = None

    def take(self, rows: slice | Array) -> "CellFeatures":
        """Return the features of the selected rows."""
        *by_cell, gene_folds = cast(Any, self)
        fields: Any = [*(None if field is None else field[rows] for field in by_cell), gene_folds]
        return CellFeatures(*fields)
