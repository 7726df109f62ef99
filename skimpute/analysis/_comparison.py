"""The replicates, covariates and design matrix of a comparison between two arms."""

import logging
import warnings
from collections.abc import Sequence
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from skimpute._anndata import AUTO, AnnDataSource
from skimpute.batches import (
    LIBRARY,
    MIN_REPLICATES,
    SAMPLE_ROLE,
    UNKNOWN,
    classify_name,
    list_technical_batches,
    select_replicate,
)
from skimpute.utils import Array, get_column


class UntestableError(ValueError):
    """A group of cells cannot be tested. The message says what it has."""


class Comparison(NamedTuple):
    """The columns that a comparison uses."""

    #: ``None`` if cells are tested; all cells then belong to one replicate.
    replicate: str | None
    #: Each cell's index in ``names``, or -1.
    replicates: Array
    names: list[str]
    covariates: dict[str, pd.Series]


def resolve_comparison(
    source: AnnDataSource,
    column: str,
    arms: Array,
    groupby: str | None,
    replicate: str | None,
    covariates: str | Sequence[str] | None,
) -> Comparison:
    """Resolve the arguments of `find_differential_genes`."""
    is_automatic, reason = isinstance(covariates, str) and covariates == AUTO, ""
    get_design = cache(partial(source.infer_design, declared=column))
    samples = pd.Series()
    if replicate == AUTO:
        unit, reason = select_replicate(get_design(), arms, {column, groupby})
        replicate, samples = (unit.name, unit.values) if unit else (None, samples)
        if unit and unit.kind == UNKNOWN and unit.role != SAMPLE_ROLE:
            warnings.warn(
                f"Taking {replicate!r} as the replicates, since no other column could be. If its "
                "values are no donors or samples, give replicate=.",
                stacklevel=3,
            )
    elif replicate is not None:
        samples = get_column(source.obs, "replicate", replicate)
    names = (
        []
        if is_automatic or covariates is None
        else [covariates]
        if isinstance(covariates, str)
        else covariates
    )
    columns = {name: get_column(source.obs, "covariates", name) for name in names}
    if replicate is None:
        if columns:
            raise ValueError(
                f"covariates={covariates!r} needs replicates{reason}; give replicate=."
            )
        warnings.warn(
            f"There are no replicates{reason}, so cells are tested. The result is about these "
            "cells only, and does not show that other samples would differ.",
            stacklevel=3,
        )
        return Comparison(None, np.zeros(len(arms), int), [""], {})
    codes, labels = pd.factorize(samples.astype(str).mask(samples.isna()), sort=True)
    if is_automatic:
        batches = list_technical_batches(get_design(), codes, np.where(codes < 0, -1, arms))
        columns = {
            c.name: c.values.astype(str)
            for c in batches
            if c.name not in (column, replicate, groupby)
        }
    logging.getLogger("skimpute").warning(f"The replicates are the values of {replicate!r}.")
    return Comparison(replicate, codes, list(labels), columns)


def are_paired(samples: pd.DataFrame) -> bool:
    """Return whether enough replicates have both arms; the others do not undo their pairing."""
    has_both = samples.groupby("replicate")["arm"].nunique() == 2
    return bool(has_both.sum() >= max(MIN_REPLICATES, len(has_both) / 2))


def _compute_rank(*blocks: Any) -> int:
    """Return the rank of an intercept and the columns of ``blocks``."""
    return int(
        np.linalg.matrix_rank(np.column_stack([np.ones(len(blocks[0])), *blocks]).astype(float))
    )


def average_covariates(
    comparison: Comparison, units: Array, samples: pd.DataFrame, column: str
) -> pd.DataFrame:
    """Return each sample's mean of a numeric covariate, or its fraction of each level."""
    blocks = [pd.DataFrame(index=samples.index)]
    for name, values in comparison.covariates.items():
        if (values := values[units >= 0]).isna().any():
            raise ValueError(f"covariates: {name!r} is missing for {values.isna().sum():,} cells.")
        if values.dtype.kind == "f" or (
            values.dtype.kind in "iu" and classify_name(name) > LIBRARY
        ):
            block = values.astype(float).groupby(units[units >= 0]).mean().to_frame()
            block = (block - block.mean()) / block.std().replace(0, 1)
        else:
            block = pd.crosstab(
                units[units >= 0], values.astype(str).to_numpy(), normalize="index"
            ).iloc[:, 1:]
        if _compute_rank(block, samples["arm"]) == _compute_rank(block):
            raise ValueError(
                f"{name!r} is confounded with {column!r}: its values tell which of the two a "
                "sample has, so their effects cannot be separated. To attribute all differences to "
                f"{column!r}, give covariates=None."
            )
        blocks.append(block)
    return pd.concat(blocks, axis=1, ignore_index=True).add_prefix("covariate_")


def build_design_matrix(
    samples: pd.DataFrame,
    covariates: pd.DataFrame,
    names: list[str],
    values: list[str],
    is_paired: bool,
) -> pd.DataFrame:
    """Return PyDESeq2's metadata for the ``samples`` of one group, without redundant columns."""
    matrix, blocks = pd.DataFrame(index=samples.index), [np.ones(len(samples))]
    if is_paired:
        matrix["replicate"] = np.take(names, samples["replicate"])
        blocks.append(pd.get_dummies(samples["replicate"]))
    for name, covariate in covariates.loc[samples.index].items():
        if _compute_rank(*blocks, covariate) > _compute_rank(*blocks):
            matrix[name] = covariate
            blocks.append(covariate)
    if not _compute_rank(*blocks) < _compute_rank(*blocks, samples["arm"]) < len(samples):
        raise UntestableError(
            f"{len(samples)} samples, too few to separate the effect from the other terms"
        )
    # PyDESeq2's p-values depend slightly on which level sorts first, so the user's values are kept.
    matrix["arm"] = np.take(values, samples["arm"])
    matrix.attrs["contrast"] = ["arm", *values[::-1]]
    return matrix
