"""Validation of counts and parameters, with errors that name the cause."""

import importlib
import logging
from difflib import get_close_matches
from numbers import Integral, Real
from types import ModuleType
from typing import Any

import numpy as np
import pandas as pd
import scipy.sparse as sp
from sklearn.exceptions import NotFittedError
from sklearn.utils import Tags, check_array, check_scalar
from sklearn.utils.validation import check_is_fitted, validate_data

from skimpute.utils.conversion import to_csr, to_dense
from skimpute.utils.parallel import map_row_slices
from skimpute.utils.typing import CSR, Array, Estimator, Matrix

#: Computation is in float32; this bound keeps totals and squares finite.
MAX_VALUE = 1e18


class NotCountsError(ValueError):
    """The values are not raw counts."""

    @property
    def message_summary(self) -> str:
        """The first sentence of the message: what was found, without the advice."""
        return str(self).partition(". ")[0]


def check_values(X: Matrix, cells: Array | range | None = None) -> None:
    """Reject negative and non-finite values of a CSR or dense matrix, naming the first."""
    values: Any = X.data if sp.issparse(X) else X

    def is_valid(rows: slice) -> bool:
        return bool(values[rows].min() >= 0 and values[rows].max() <= MAX_VALUE)

    if values.size == 0 or all(map_row_slices(is_valid, len(values), values.size, cost=1 / 8)):
        return
    first_invalid = int(np.argmin((values >= 0) & (values <= MAX_VALUE)))
    if sp.issparse(X):
        row = int(X.indptr.searchsorted(first_invalid, "right")) - 1
        column = X.indices[first_invalid]
    else:
        row, column = divmod(first_invalid, X.shape[1])
    value = values.flat[first_invalid]
    description = (
        "Negative values" if value < 0 else "NaN" if np.isnan(value) else "Huge or infinite values"
    )
    raise NotCountsError(
        f"{description} in data: the first is {value:g}, at row (cell) "
        f"{row if cells is None else cells[row]}, column (gene) {column}, counting from 0. "
        "skimpute needs raw counts, not scaled values."
    )


def check_shape(estimator: Estimator, X: Matrix, *, reset: bool) -> Matrix:
    """Check or record the genes of ``X``, and return it as a numeric array or sparse matrix."""
    if not reset:
        check_is_fitted(estimator)
    if hasattr(X, "obs_names") or hasattr(X, "dask"):
        raise TypeError(
            f"{type(estimator).__name__} takes a matrix in memory, not {type(X).__name__}. "
            "Use skimpute.impute(adata) for AnnData objects and their Dask arrays."
        )
    if sp.issparse(X):
        check_sparse_structure(X)
    return validate_data(
        estimator, X, reset=reset, accept_sparse=["csr", "csc", "coo"], ensure_all_finite=False
    )


def check_input(estimator: Estimator, X: Matrix, *, reset: bool) -> Matrix:
    """Check the genes and values of ``X``, and return it as CSR or as an array."""
    X = check_shape(estimator, X, reset=reset)
    X = X.tocsr() if sp.issparse(X) else X
    check_values(X)
    return X


def check_number(
    name: str,
    value: Any,
    low: float,
    high: float = np.inf,
    *,
    integer: bool = True,
    optional: bool = False,
) -> None:
    """Raise unless ``value`` is a number from ``low`` to ``high``, or ``None`` if ``optional``."""
    if optional and value is None:
        return
    expected = "an integer" if integer else "a number"
    expected += f" of at least {low:g}" if high == np.inf else f" from {low:g} to {high:g}"
    message = f"{name}={value!r} is not valid: it must be {expected}{', or None' * optional}."
    try:
        check_scalar(value, name, Integral if integer else Real, min_val=low, max_val=high)
    except (TypeError, ValueError) as error:
        raise (ParameterTypeError if isinstance(error, TypeError) else ValueError)(
            message
        ) from None
    # check_scalar accepts booleans and NaN.
    if isinstance(value, bool):
        raise ParameterTypeError(message)
    if value != value:
        raise ValueError(message)


class ParameterTypeError(TypeError):
    """A parameter has the wrong type. The command line reports any other `TypeError` as a bug."""


def check_sparse_structure(X: Matrix) -> None:
    """Raise if a CSR or CSC matrix has indices that would make a kernel read out of bounds."""
    if getattr(X, "format", None) not in ("csr", "csc"):
        return
    n_major, n_minor = X.shape if X.format == "csr" else X.shape[::-1]
    check_indptr(X.indptr, n_major, min(len(X.indices), len(X.data)))
    indices = X.indices[: X.indptr[-1]]
    if len(indices) and (indices.min() < 0 or indices.max() >= n_minor):
        invalid = indices[np.argmax((indices < 0) | (indices >= n_minor))]
        raise ValueError(
            f"The sparse matrix is damaged: it has the {'column' if X.format == 'csr' else 'row'} "
            f"index {invalid}, which is out of range for {n_minor:,}. Copy or export it again."
        )


def check_indptr(indptr: Array, n_major: int, n_stored: int) -> None:
    """Raise unless ``indptr`` rises from 0 to at most ``n_stored`` in ``n_major`` steps."""
    if (
        len(indptr) != n_major + 1
        or indptr[0] != 0
        or indptr[-1] > n_stored
        or (indptr[1:] < indptr[:-1]).any()
    ):
        raise ValueError(
            f"The sparse matrix is damaged: its indptr does not rise from 0 to the {n_stored:,} "
            f"stored values in {n_major:,} steps. Copy or export it again."
        )


def check_counts(X: Matrix) -> CSR:
    """Return checked counts as float32 CSR."""
    if sp.issparse(X):
        check_sparse_structure(X)
    X = to_csr(check_array(X, accept_sparse=["csr", "csc", "coo"], ensure_all_finite=False))
    check_values(X)
    return X


def check_imputed(X: Matrix) -> Matrix:
    """Return an imputer's result in float32: CSR if it is sparse, else an array."""
    X = to_csr(X) if sp.issparse(X) else to_dense(X)
    check_values(X)
    return X


def resolve_gene_indices(name: str, genes: Any, n_genes: int, names: Any = None) -> Array:
    """Convert gene indices or names to distinct indices, in the given order.

    A duplicated name selects all of its columns.
    """
    lookup: dict[str, list[int]] = {}
    for index, known in enumerate(() if names is None else names):
        lookup.setdefault(known, []).append(index)
    indices: list[int] = []
    for gene in [genes] if isinstance(genes, str | Integral) else genes:
        if isinstance(gene, str):
            if gene not in lookup:
                raise ValueError(f"{name}: gene {gene!r} not found; {_suggest_gene(gene, lookup)}.")
            indices += lookup[gene]
        elif isinstance(gene, bool) or not isinstance(gene, Integral):
            raise ParameterTypeError(f"{name} takes gene indices or names, not {gene!r}.")
        elif not 0 <= int(gene) < n_genes:
            raise ValueError(f"{name}: index {gene} is outside the {n_genes} genes.")
        else:
            indices.append(int(gene))
    return np.array(list(dict.fromkeys(indices)), dtype=np.intp)


def _suggest_gene(gene: str, known: dict[str, list[int]]) -> str:
    if not known:
        return "X has no gene names, so give indices"
    folded = {str(name).lower(): name for name in known}
    matches = get_close_matches(gene.lower(), folded, n=1)
    if matches:
        return f"did you mean {folded[matches[0]]!r}"
    return f"the genes have names like {next(iter(known))!r}"


def select_gene_naming(var: pd.DataFrame, genes: Any) -> pd.Index:
    """Return the index or text column of ``var`` that has most of the names in ``genes``."""
    requested = {
        gene for gene in ([genes] if isinstance(genes, str) else genes) if isinstance(gene, str)
    }
    namings = [var.index, *(pd.Index(var[name]) for name in var if var[name].dtype.kind == "O")]
    return max(namings, key=lambda naming: len(requested & set(naming)))


def get_column(obs: pd.DataFrame, parameter: str, name: Any) -> pd.Series:
    """Return the column of ``obs`` that a ``parameter`` names."""
    if not isinstance(name, str) or name not in obs:
        raise ValueError(f"{parameter}={name!r} not found; obs has the columns {list(obs)}.")
    return obs[name]


def import_extra(name: str, extra: str) -> ModuleType:
    """Import an optional library, or raise an error that says what to install."""
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise ImportError(
            f"This needs the library {name}. Install it with: pip install 'skimpute[{extra}]'"
        ) from error


class CountsInputMixin:
    """Sets scikit-learn's tags for non-negative input, sparse or dense."""

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()  # type: ignore[misc]
        tags.input_tags.sparse = tags.input_tags.positive_only = True
        if tags.transformer_tags is not None:
            tags.transformer_tags.preserves_dtype = ["float32"]
        return tags


def is_fitted(step: Estimator) -> bool:
    """Return whether ``step`` is fitted, or needs no fit."""
    try:
        check_is_fitted(step)
    except (NotFittedError, AttributeError, TypeError):
        return False
    return True


def log_decision(message: str) -> None:
    """Show a routine choice, which ``--quiet`` hides as progress, unlike a logged warning."""
    logging.getLogger("skimpute").warning(message, extra={"is_progress": True})
