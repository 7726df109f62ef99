"""What one matrix of an AnnData holds, judged by a sample of its rows."""

from collections.abc import Iterator
from typing import NamedTuple

import anndata
import numpy as np
import pandas as pd

from skimpute.io._features import get_gene_indices
from skimpute.io._layers import load_frame, open_layer
from skimpute.preprocessing import (
    CountRecovery,
    find_count_recovery,
    find_integer_rows,
    is_log_transformed,
    is_smoothed,
    is_standardized,
)
from skimpute.utils import CSR, Array, NotCountsError, compute_row_totals, select_spaced_indices

_MAX_INSPECTED_ROWS = 1000
_MAX_BATCHES = 200
_MIN_JUDGED_VALUES = 20


class LayerInspection(NamedTuple):
    """Counts, recoverable counts, or the reason why a matrix is neither."""

    #: The gene counts of the sample, after any recovery; ``None`` if there is an ``error``.
    counts: CSR
    recovery: CountRecovery | None = None
    error: str | None = None


def read_inspected_rows(
    adata: anndata.AnnData, layer: str | None
) -> tuple[CSR, Array, Array | None]:
    """Return the genes' values in evenly spaced rows, those rows, and the stored columns."""
    matrix = open_layer(adata, layer).subset(columns=get_gene_indices(load_frame(adata.var)))
    rows = select_spaced_indices(matrix.shape[0], _MAX_INSPECTED_ROWS)
    return matrix.take(rows), rows, matrix.columns


def inspect_layer(adata: anndata.AnnData, layer: str | None) -> LayerInspection:
    """Classify ``X``, a layer or ``.raw``."""
    try:
        sample, rows, columns = read_inspected_rows(adata, layer)
    except NotCountsError as error:
        return LayerInspection(None, error=f"is not counts ({error.message_summary})")
    obs, recovery = load_frame(adata.obs).iloc[rows], find_count_recovery(sample)
    counts, is_integer = (
        recovery.recover(sample) if recovery else (sample, find_integer_rows(sample))
    )
    if "nCount_SCT" in obs and np.array_equal(obs["nCount_SCT"], compute_row_totals(counts)):
        return LayerInspection(None, error="holds SCTransform's depth-corrected values")
    if not is_integer.all():
        fractional = sample[~is_integer]
        if any(is_standardized(fractional[rows]) for rows in _iter_batches(obs[~is_integer])):
            finding = "is scaled to a variance of 1 per gene"
        elif recovery or is_log_transformed(_select_evidence(sample, is_integer)):
            finding = (
                "looks log-normalised or otherwise transformed (fractions of at most "
                f"{fractional.data.max():.3g}), and does not convert back to integer counts"
            )
        elif is_smoothed(fractional):
            finding = "looks imputed already (many entries are between 0 and 0.5)"
        else:
            return LayerInspection(sample)
        return LayerInspection(None, error=finding + _describe_rows(obs, ~is_integer))
    return LayerInspection(counts, recovery and recovery._replace(columns=columns))


def _iter_batches(obs: pd.DataFrame) -> Iterator[Array]:
    """Yield all rows, and then those of each large level of a column, which may be scaled alone."""
    yield np.arange(len(obs))
    for _, column in obs.select_dtypes(exclude="floating").items():
        for rows in column.groupby(column.astype(str).to_numpy()).indices.values():
            if len(rows) >= max(_MIN_JUDGED_VALUES, len(obs) // 20):
                yield rows


def _select_evidence(sample: CSR, is_integer: Array) -> CSR:
    """Return the rows that are not integer, if they have enough values to be judged alone."""
    fractional = sample[~is_integer]
    return fractional if fractional.nnz >= _MIN_JUDGED_VALUES else sample


def _describe_rows(obs: pd.DataFrame, is_affected: Array) -> str:
    """Name the batches whose rows are affected, or else the first such cell."""
    if is_affected.mean() > 0.99:
        return ""
    for name, column in obs.select_dtypes(exclude="floating").items():
        fractions = pd.Series(is_affected).groupby(column.astype(str).to_numpy()).mean()
        if (
            len(fractions) <= min(_MAX_BATCHES, len(obs) // 5)
            and (np.abs(fractions - 0.5) > 0.45).all()
            and (fractions > 0.5).any()
        ):
            batches = ", ".join(map(repr, fractions.index[fractions > 0.5][:5]))
            return f" in the cells whose {name!r} is {batches}"
    return f" in {is_affected.mean():.0%} of the cells, such as {obs.index[is_affected.argmax()]!r}"
