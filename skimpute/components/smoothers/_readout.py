"""The linear readout of the genes that `BlockAutoencoder`'s network is not trained on."""

import numpy as np

from skimpute.utils import (
    CSR,
    Array,
    compute_gene_means,
    replace_data,
    safe_divide,
    sparse_transpose_matmul,
    take_entries,
    to_dense,
    transpose_matmul,
)


def fit_readout(features: Array, values: CSR, means: Array, weight: Array | None) -> Array:
    """Return slopes, and in the last row intercepts, of ``values - means`` on the features.

    Each gene's slopes are shrunk by the fraction of their fit that chance would give. Entry
    weights enter through each gene's mean weight, which lets all genes share one solve.
    """
    feature_mean = features.mean(axis=0)
    basis, singular, axes = np.linalg.svd(features - feature_mean, full_matrices=False)
    damping = singular**2 / (singular**2 + 0.01 * singular[0] ** 2 + 1e-6)

    # The weighted residuals are a sparse matrix less ``means * weight``, and are never formed.
    weighted, weight_loadings, weight_squares = values, basis.sum(axis=0)[:, None], 1.0
    squares = values.data * (values.data - 2 * means.take(values.indices))
    if weight is not None:
        entry_weight = take_entries(weight, values)
        weighted = replace_data(values, values.data * entry_weight)
        squares *= entry_weight**2
        weight_loadings = transpose_matmul(weight, to_dense(basis)).T
        weight_squares = np.einsum("ij,ij->j", weight, weight) / len(weight)
    loadings = sparse_transpose_matmul(weighted, basis).T - weight_loadings * means
    noise = np.maximum(
        compute_gene_means(replace_data(values, squares)) + weight_squares * means**2, 0
    )
    shrinkage = np.maximum(1 - safe_divide(noise * damping.sum(), damping @ loadings**2), 0)
    if weight is not None:
        shrinkage = safe_divide(shrinkage, weight.mean(axis=0))
    slopes = (axes.T * safe_divide(damping, singular)) @ (loadings * shrinkage)
    return np.vstack([slopes, -feature_mean @ slopes])
