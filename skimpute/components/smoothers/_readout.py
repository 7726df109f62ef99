"""The linear readout of the genes that `BlockAutoencoder`'s network is not trained on."""

import numpy as np

from skimpute.utils import CSR, Array, map_row_slices, safe_divide, to_dense

#: Rows of residuals that are dense at a time.
_STEP_ROWS = 256


def fit_readout(features: Array, values: CSR, means: Array, weight: Array | None) -> Array:
    """Return slopes, and in the last row intercepts, of ``values - means`` on the features.

    Each gene's slopes are shrunk by the fraction of their fit that chance would give. Entry
    weights enter through each gene's mean weight, which lets all genes share one solve.
    """
    feature_mean = features.mean(axis=0)
    basis, singular, axes = np.linalg.svd(features - feature_mean, full_matrices=False)
    damping = singular**2 / (singular**2 + 0.01 * singular[0] ** 2 + 1e-6)

    def project_rows(part: slice) -> Array:
        """Return the loadings of these rows, and in the last row their mean squares."""
        sums = np.zeros((len(singular) + 1, len(means)), np.float32)
        for start in range(part.start, part.stop, _STEP_ROWS):
            rows = slice(start, min(start + _STEP_ROWS, part.stop))
            residuals = to_dense(values[rows])
            residuals -= means
            if weight is not None:
                residuals *= weight[rows]
            sums[:-1] += to_dense(basis[rows].T) @ residuals
            sums[-1] += np.einsum("ij,ij->j", residuals, residuals) / len(features)
        return sums

    sums = np.sum(map_row_slices(project_rows, len(features), values.nnz), axis=0)
    loadings, noise = sums[:-1], sums[-1]

    shrinkage = np.maximum(1 - safe_divide(noise * damping.sum(), damping @ loadings**2), 0)
    if weight is not None:
        shrinkage = safe_divide(shrinkage, weight.mean(axis=0))
    slopes = (axes.T * safe_divide(damping, singular)) @ (loadings * shrinkage)
    return np.vstack([slopes, -feature_mean @ slopes])
