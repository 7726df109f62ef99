"""The raw counts and the groups of an AnnData, and sums over those groups."""

from collections.abc import Callable, Mapping
from typing import Any

import anndata
import numpy as np
import pandas as pd

from skimpute._anndata import AnnDataSource, check_anndata
from skimpute.io import is_result_record, list_matrices
from skimpute.utils import (
    CSR,
    Array,
    Matrix,
    encode_sparse_one_hot,
    get_column,
)

ALL_CELLS = "all"


def find_record(adata: anndata.AnnData, key: str = "imputed") -> Mapping[str, Any]:
    """Return ``uns[key]``, or else the record of any other imputation, or else an empty one."""
    check_anndata(adata)
    return next(
        (adata.uns[name] for name in (key, *adata.uns) if is_result_record(adata.uns.get(name))), {}
    )


def open_source(
    adata: anndata.AnnData, key: str = "imputed", batch_key: Any = None, layer: str | None = None
) -> AnnDataSource:
    """Return the raw counts, from where `impute` found them. Every row with counts is a cell."""
    recorded = find_record(adata, key).get("layer")
    layer = layer or (recorded if recorded in list_matrices(adata) else None)
    return AnnDataSource(adata, layer, batch_key, keep_droplets=True)


def encode_groups(source: AnnDataSource, groupby: str | None) -> tuple[Array, pd.Index]:
    """Return each row's group, which is -1 without a label or counts, and the groups' names."""
    labels = (
        pd.Series(ALL_CELLS, source.obs.index)
        if groupby is None
        else get_column(source.obs, "groupby", groupby)
    )
    codes, names = pd.factorize(labels.where(source.get_cell_mask()), sort=True)
    return codes, pd.Index(list(names), name="group")


def sum_groups(
    source: AnnDataSource,
    codes: Array,
    n_groups: int,
    compute_terms: Callable[[CSR, slice], list[Matrix]],
) -> list[Array]:
    """Return the sums by group of each matrix that ``compute_terms`` gives for a chunk."""

    def sum_chunk(chunk: CSR, rows: slice) -> list[Array]:
        members = encode_sparse_one_hot(codes[rows] + 1, n_groups + 1).T.tocsr()[1:].astype(float)
        sums = [members @ term for term in compute_terms(chunk, rows)]
        return [value if isinstance(value, np.ndarray) else value.toarray() for value in sums]

    chunks = source.gene_matrix.map(sum_chunk, n_jobs=None)
    totals = next(chunks)
    for sums in chunks:
        totals = list(map(np.add, totals, sums))
    return totals
