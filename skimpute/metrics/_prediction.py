"""How well an imputer predicts counts that were hidden from it."""

import numpy as np
import scipy.sparse as sp

from skimpute.utils import (
    CSR,
    Array,
    Matrix,
    check_counts,
    check_imputed,
    compute_gene_moments,
    compute_pooled_profile,
    safe_divide,
    take_columns,
    take_entries,
    to_csr,
)


def _check_inputs(visible: Matrix, hidden: Matrix, imputed: Matrix) -> tuple[CSR, CSR, Matrix]:
    arrays = check_counts(visible), check_counts(hidden), check_imputed(imputed)
    if len({X.shape for X in arrays}) > 1:
        raise ValueError(f"The matrices must have one shape; got {[X.shape for X in arrays]}.")
    return arrays


def _take_entries(values: Matrix, pattern: CSR) -> Array:
    return take_entries(values, pattern).astype(np.float64)


def molecule_gain(kept: Matrix, held: Matrix, imputed: Matrix, *, min_cells: int = 10) -> float:
    """How much better than the pooled profile the held-out molecules are predicted, in millinats.

    With ``q`` a gene's fraction of a cell in ``imputed`` and ``b`` its fraction of all ``kept``
    molecules, this is 1000 times the mean of ``ln(0.99 q / b + 0.01)`` over the molecules in
    ``held``. Raw counts score far below 0. It is valid for UMI counts only.

    Parameters
    ----------
    kept, held : matrices of shape (n_cells, n_genes)
        The two results of `skimpute.model_selection.split_molecules`.
    imputed : matrix of shape (n_cells, n_genes)
        What a method made of ``kept``.
    min_cells : int, default=10
        Genes seen in fewer cells (or, of few cells, in less than a tenth) are left out.

    Examples
    --------
    >>> kept, held = [[3, 1], [1, 3]], [[1, 0], [0, 1]]
    >>> round(molecule_gain(kept, held, kept))
    402
    """
    kept, held, imputed = _check_inputs(kept, held, imputed)
    genes = compute_gene_moments(kept + held).detected >= max(
        min(min_cells, kept.shape[0] // 10), 1
    )
    molecules = held.data * genes[held.indices]
    if not molecules.any():
        return 0.0
    profile = np.ones(len(genes))
    profile[genes] = compute_pooled_profile(take_columns(kept, np.flatnonzero(genes)))
    totals = imputed @ genes.astype(np.float32)
    fractions = safe_divide(_take_entries(imputed, held), np.repeat(totals, np.diff(held.indptr)))
    gains = np.log(0.99 * fractions / profile[held.indices] + 0.01)
    return float(1000 * np.average(gains, weights=molecules))


def masking_gain(masked: Matrix, hidden: Matrix, imputed: Matrix) -> float:
    """The fraction of the error at the zeros that imputation removes: 0 for raw counts, 1 at best.

    The error is the mean squared error of ``log1p`` values at the hidden entries, plus their
    mean square at the zeros that were never hidden. The second term makes filling everything
    costly. It also charges for real dropouts that were rightly filled, so 1 is out of reach.

    Parameters
    ----------
    masked, hidden : matrices of shape (n_cells, n_genes)
        The two results of `skimpute.model_selection.mask_nonzeros`.
    imputed : matrix of shape (n_cells, n_genes)
        What a method made of ``masked``.

    Examples
    --------
    >>> masked, hidden = [[5, 0, 0]], [[0, 3, 0]]
    >>> [round(masking_gain(masked, hidden, [row]), 4) for row in ([5, 3, 0], [5, 3, 3])]
    [1.0, 0.0]
    """
    masked, hidden, imputed = _check_inputs(masked, hidden, imputed)
    if hidden.nnz == 0:
        return 0.0
    logs = to_csr(imputed).log1p() if sp.issparse(imputed) else np.log1p(imputed)
    truth, predictions = np.log1p(hidden.data.astype(np.float64)), _take_entries(logs, hidden)
    total_squares = np.square(logs.data if sp.issparse(logs) else logs).sum(dtype=np.float64)
    zero_squares = total_squares - (predictions**2).sum() - (_take_entries(logs, masked) ** 2).sum()
    n_zeros = masked.shape[0] * masked.shape[1] - masked.nnz - hidden.nnz
    error = np.mean((predictions - truth) ** 2) + safe_divide(max(zero_squares, 0), n_zeros)
    return float(1 - error / np.mean(truth**2))
