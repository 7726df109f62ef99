"""Validation and conversion of the arguments of a measure."""

import numpy as np
import scipy.sparse as sp

from skimpute.utils import Array, Matrix


def check_same_shape(*matrices: Matrix) -> list[Array]:
    """Return matrices of one shape as dense float64 arrays."""
    arrays = [
        np.asarray(sp.csr_matrix(X).toarray() if sp.issparse(X) else X, np.float64)
        for X in matrices
    ]
    shapes = [array.shape for array in arrays]
    if len(set(shapes)) > 1 or len(shapes[0]) != 2:
        raise ValueError(f"The matrices must all be cells x genes, of one shape; got {shapes}.")
    return arrays


def standardize_rows(values: Array) -> Array:
    """Centre each row and give it length 1, so that products are correlations (0 if constant)."""
    centred = values - values.mean(axis=1, keepdims=True)
    lengths = np.linalg.norm(centred, axis=1, keepdims=True)
    return np.asarray(centred / np.where(lengths > 1e-9, lengths, np.inf))
