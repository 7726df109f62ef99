"""Validation and integer encoding of the ``batch`` argument."""

import warnings
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from skimpute.utils import Array

#: A column of floats with more values than this is a numeric covariate.
MAX_FLOAT_CATEGORIES = 10
#: A numeric covariate is encoded by its quantile, in this many steps.
_N_QUANTILES = 64
#: Fewer cells tell too little about a batch's protocol or depth.
_MIN_STRATUM_CELLS = 50


def is_numeric_column(levels: Array) -> bool:
    """Return whether ``levels`` are the quantiles of a numeric covariate."""
    return levels.dtype.kind == "f"


class BatchLabels(NamedTuple):
    """The batch of each row, in one or more columns such as donor, condition and age."""

    #: Shape (n_rows, n_columns): indices into ``levels``, or -1 for an unknown label.
    codes: Array
    #: For each column, the sorted labels as strings, or the lower bounds of its quantiles.
    levels: list[Array]

    def take(self, rows: Array | slice) -> "BatchLabels":
        """Return the labels of the selected rows."""
        return BatchLabels(self.codes[rows], self.levels)

    def to_frame(self) -> pd.DataFrame:
        """Return the labels, with a numeric covariate at the lower bounds of its quantiles."""
        return pd.DataFrame(
            {index: levels[self.codes[:, index]] for index, levels in enumerate(self.levels)}
        )

    def find_strata(self) -> Array:
        """Return consecutive labels for decisions that depend on the protocol, such as depth.

        Columns are crossed in turn, and the combinations with too few cells stay together.
        """
        strata = np.zeros(len(self.codes), np.int64)
        for column in np.argsort([len(levels) for levels in self.levels], kind="stable"):
            if not is_numeric_column(levels := self.levels[column]):
                crossed = strata * (len(levels) + 1) + self.codes[:, column] + 1
                _, inverse, sizes = np.unique(crossed, return_inverse=True, return_counts=True)
                # A small batch is told apart if the column has only a few.
                is_large = sizes >= min(_MIN_STRATUM_CELLS, len(strata) // 10)
                crossed = np.where(is_large[inverse], crossed, strata * (len(levels) + 1))
                strata = np.unique(crossed, return_inverse=True)[1]
        return strata


def encode_batches(
    batch: Any, n_rows: int, name: str = "batch", fitted: list[Array] | None = None
) -> BatchLabels:
    """Encode one label per row, or a table of them; by the ``fitted`` levels, if given."""
    if np.ndim(batch) not in (1, 2) or len(batch) != n_rows:
        raise ValueError(
            f"{name} has the shape {np.shape(batch)}; expected one label, or one row of labels, "
            f"for each of the {n_rows:,} cells."
        )
    frame = pd.DataFrame(batch).infer_objects()
    if fitted is not None and len(fitted) != frame.shape[1]:
        raise ValueError(f"{name} has {frame.shape[1]} column(s), but it had {len(fitted)} in fit.")
    codes, levels = np.empty(frame.shape, np.int32), []
    for index, (_, column) in enumerate(frame.items()):
        if n_missing := int(column.isna().sum()):
            raise ValueError(
                f"{name} is missing for {n_missing:,} cells. Give them a batch, or drop them."
            )
        raw_codes, values = pd.factorize(column)
        labels = np.array([str(value) for value in values])
        if fitted is not None:
            levels.append(fitted[index])
        elif column.dtype.kind == "f" and len(values) > MAX_FLOAT_CATEGORIES:
            steps = np.arange(_N_QUANTILES) / _N_QUANTILES
            levels.append(np.unique(np.quantile(column.to_numpy(float), steps, method="lower")))
        else:
            levels.append(np.unique(labels))
        if is_numeric_column(levels[-1]):
            mapping = np.maximum(
                np.searchsorted(levels[-1], np.asarray(values, float), "right") - 1, 0
            )
        else:
            mapping = pd.Index(levels[-1]).get_indexer(labels)
        if (mapping < 0).any():
            warnings.warn(
                f"{name} has labels that fit did not see, or that the model file left out, such as "
                f"{str(labels[mapping < 0][0])!r}. Their cells get no batch factors; "
                "skimpute.impute(adata, model=...) estimates them.",
                stacklevel=4,
            )
        codes[:, index] = mapping[raw_codes]
    return BatchLabels(codes, levels)


def is_nested(codes: Array, finer_codes: Array) -> bool:
    """Return whether ``codes`` is constant within each of the non-negative ``finer_codes``."""
    values = np.empty(finer_codes.max() + 1, codes.dtype)
    values[finer_codes] = codes
    return bool((values[finer_codes] == codes).all())
