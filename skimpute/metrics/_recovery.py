"""How close imputed counts come to a known truth. All take cells x genes counts."""

from typing import Literal

import numpy as np
from sklearn.metrics import f1_score, mean_absolute_error, recall_score, root_mean_squared_error

from skimpute.metrics._validation import check_same_shape, standardize_rows
from skimpute.utils import Array, Matrix


def _count_outcomes(truth: Matrix, observed: Matrix, imputed: Matrix) -> dict[str, Array]:
    """The four outcomes at the observed zeros with their counts, as scikit-learn takes them."""
    truth, observed, imputed = check_same_shape(truth, observed, imputed)
    zeros = observed == 0
    return {
        "y_true": np.array([0, 0, 1, 1]),
        "y_pred": np.array([0, 1, 0, 1]),
        "sample_weight": np.bincount(2 * (truth[zeros] > 0) + (imputed[zeros] > 0), minlength=4),
    }


def dropout_f1(truth: Matrix, observed: Matrix, imputed: Matrix) -> float:
    """F1 of filling the observed zeros that are not zero in the truth.

    Examples
    --------
    >>> dropout_f1([[1, 2, 0, 0]], [[0, 0, 0, 0]], [[1, 0, 3, 0]])
    0.5
    """
    return float(f1_score(**_count_outcomes(truth, observed, imputed), zero_division=0))


def dropout_sensitivity(truth: Matrix, observed: Matrix, imputed: Matrix) -> float:
    """The fraction of dropouts that were filled.

    Examples
    --------
    >>> dropout_sensitivity([[1, 2, 0]], [[0, 0, 0]], [[1, 0, 0]])
    0.5
    """
    return float(recall_score(**_count_outcomes(truth, observed, imputed), zero_division=0))


def dropout_specificity(truth: Matrix, observed: Matrix, imputed: Matrix) -> float:
    """The fraction of true zeros that were left alone.

    Examples
    --------
    >>> dropout_specificity([[1, 0, 0]], [[0, 0, 0]], [[1, 2, 0]])
    0.5
    """
    decisions = _count_outcomes(truth, observed, imputed)
    return float(recall_score(**decisions, pos_label=0, zero_division=1))


def _compute_mean_correlation(truth: Array, imputed: Array) -> float:
    truth, imputed = standardize_rows(np.log1p(truth)), standardize_rows(np.log1p(imputed))
    varying = truth.any(axis=1)
    if not varying.any():
        raise ValueError("The truth is constant, so nothing can correlate with it.")
    return float(np.einsum("ij,ij->i", truth, imputed)[varying].mean())


def gene_correlation(truth: Matrix, imputed: Matrix) -> float:
    """Mean over genes of Pearson's r between true and imputed ``log1p`` counts.

    Genes that are constant in the truth are left out; those constant only in ``imputed``
    count as 0.

    Examples
    --------
    >>> round(gene_correlation([[0, 1], [5, 0]], [[1, 3], [9, 0]]), 6)
    1.0
    """
    truth, imputed = check_same_shape(truth, imputed)
    return _compute_mean_correlation(truth.T, imputed.T)


def cell_correlation(truth: Matrix, imputed: Matrix) -> float:
    """Mean over cells of Pearson's r between true and imputed ``log1p`` counts.

    Examples
    --------
    >>> round(cell_correlation([[0, 1], [5, 0]], [[3, 1], [9, 0]]), 6)
    0.0
    """
    return _compute_mean_correlation(*check_same_shape(truth, imputed))


def _select_log_entries(truth: Matrix, imputed: Matrix, mask: Matrix) -> list[Array]:
    arrays = check_same_shape(truth, imputed, *([] if mask is None else [mask]))
    selection = slice(None) if mask is None else arrays[2] != 0
    return [np.log1p(values[selection]).ravel() for values in arrays[:2]]


def rmse(truth: Matrix, imputed: Matrix, mask: Matrix = None) -> float:
    """Root mean squared error of ``log1p`` counts, over all entries or those in ``mask``.

    On hidden entries alone, filling every zero with a constant does well. See `masking_gain`.

    Examples
    --------
    >>> round(rmse([[np.e - 1, 7]], [[0, 0]], mask=[[True, False]]), 6)
    1.0
    """
    return float(root_mean_squared_error(*_select_log_entries(truth, imputed, mask)))


def mae(truth: Matrix, imputed: Matrix, mask: Matrix = None) -> float:
    """Mean absolute error of ``log1p`` counts, over all entries or those in ``mask``.

    Examples
    --------
    >>> round(mae([[np.e - 1, 0]], [[0, 0]]), 6)
    0.5
    """
    return float(mean_absolute_error(*_select_log_entries(truth, imputed, mask)))


def correlation_matrix_distance(
    truth: Matrix, imputed: Matrix, of: Literal["genes", "cells"] = "genes"
) -> float:
    """CMD, ``1 - trace(R1 R2) / (|R1| |R2|)``, of the correlations of ``log1p`` counts.

    It is 0 when the genes (or cells) correlate alike in both matrices.

    Examples
    --------
    >>> X = [[0, 1, 4], [5, 0, 2], [1, 1, 0]]
    >>> correlation_matrix_distance(X, X, of="cells") < 1e-12
    True
    """
    if of not in ("genes", "cells"):
        raise ValueError(f"of={of!r} is not valid: choose 'genes' or 'cells'.")
    a, b = (
        standardize_rows(np.log1p(X.T if of == "genes" else X))
        for X in check_same_shape(truth, imputed)
    )

    def compute_trace(u: Array, v: Array) -> float:
        # trace(uu' vv') is also the squared norm of u'v; take whichever is the smaller matrix.
        return float(((u.T @ v) ** 2 if len(u) > u.shape[1] else (u @ u.T) * (v @ v.T)).sum())

    scale = np.sqrt(compute_trace(a, a) * compute_trace(b, b))
    return float(1 - compute_trace(a, b) / scale) if scale else 1.0
