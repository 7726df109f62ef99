"""Library-size normalisation with ``log1p``, and its inverse."""

import numpy as np
import scipy.sparse as sp

from skimpute.utils import (
    Array,
    Matrix,
    PCAProjection,
    compute_gene_moments,
    compute_row_totals,
    map_row_slices,
    safe_divide,
    scale_rows,
    select_top_indices,
    take_columns,
)

#: Values whose temporary arrays stay in the processor's cache.
_STEP_ENTRIES = 2**16


def _apply_log1p(values: Array) -> None:
    """Apply ``log1p`` in place, through ``log`` and a correction for the rounding of ``1 + x``.

    NumPy vectorises ``log`` and ``exp`` on most processors, but ``log1p`` and ``expm1`` only with
    AVX-512; without it they take six times as long.
    """
    step_size = max(_STEP_ENTRIES * len(values) // max(values.size, 1), 1)
    for start in range(0, len(values), step_size):
        step = values[start : start + step_size]
        rounded = step + 1
        step -= rounded - 1
        step /= rounded
        step += np.log(rounded)


def log_normalize(X: Matrix, target_sum: float, totals: Array | None = None) -> Matrix:
    """Return ``log1p(X / total * target_sum)`` of a CSR or dense float matrix."""
    out = scale_rows(
        X, safe_divide(target_sum, compute_row_totals(X) if totals is None else totals)
    )
    values = out.data if sp.issparse(out) else out
    map_row_slices(lambda rows: _apply_log1p(values[rows]), len(values), values.size)

    return out


def invert_log_normalize(logs: Array, target_sum: float, totals: Array) -> Array:
    """Undo `log_normalize` on a dense estimate, keeping it between 0 and the cell's total."""
    out = np.clip(logs, 0, np.log1p(target_sum), dtype=np.float32)
    # The error of not using expm1 is about 1e-7 of a normalised count.
    np.exp(out, out=out)
    out -= 1
    out *= (totals / target_sum).astype(np.float32)[:, None]
    return out


def compute_log_pca(counts: Matrix, n_components: int = 30) -> Array:
    """Return principal components of the log-normalised counts, for CSR or dense input."""
    logs = log_normalize(counts, 1e4)
    variance = compute_gene_moments(logs).variance if sp.issparse(logs) else logs.var(axis=0)
    logs = take_columns(logs, select_top_indices(variance + 1e-30, 2000))
    return PCAProjection(logs, n_components, 0, genes=np.arange(logs.shape[1]), n_iter=7).transform(
        logs
    )
