"""Matrix Market files, with the names in the lists beside them."""

import logging
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import scipy.sparse as sp

from skimpute.io._arguments import ReadOptions
from skimpute.io._chunked_input import ChunkedInput, has_filtered_name
from skimpute.io._features import select_genome
from skimpute.io._limits import check_size
from skimpute.io.formats._matrix_market_parser import iter_entries, read_header
from skimpute.io.formats._name_lists import (
    NameList,
    build_obs,
    build_var,
    find_name_lists,
    get_genomes,
)
from skimpute.utils import CSR, Array, to_narrowest_csr

#: Without a list of names, an axis may have this many entries plus one per byte of the file.
_MAX_UNNAMED_SIZE = 10**5


def read_mtx(path: Path, options: ReadOptions) -> ChunkedInput:
    """Read the names and check the declared size; the counts are read on iteration."""
    header = read_header(path)
    check_size(
        path, max(header.shape), min(header.shape), header.n_values, options.temporary_directory
    )
    cells, genes, implied_orientation = find_name_lists(path)
    cells_in = options.cells_in or _detect_cell_axis(
        path, header.shape, cells, genes, implied_orientation
    )
    n_cells, n_features = header.shape if cells_in == "rows" else header.shape[::-1]
    for names, size, axis in ((cells, n_cells, "barcodes"), (genes, n_features, "features")):
        _check_names(path, header.shape, names, size, axis)
    obs = build_obs(cells) if cells else pd.DataFrame(index=pd.RangeIndex(n_cells).astype(str))
    var = build_var(genes) if genes else pd.DataFrame(index=pd.RangeIndex(n_features).astype(str))
    var, columns = _map_features(path, var, options.genome)
    chunks = (
        _build_chunk(X if cells_in == "rows" else X.T, columns, len(var))
        for X in iter_entries(path)
        if X.nnz
    )
    return ChunkedInput(obs, var, header.n_values, chunks, has_filtered_name(path))


def _detect_cell_axis(
    path: Path,
    shape: tuple[int, int],
    cells: NameList | None,
    genes: NameList | None,
    implied: str | None,
) -> str:
    if cells is None or genes is None:
        missing = "barcodes.tsv" if cells is None else "features.tsv (or genes.tsv)"
        raise ValueError(
            f"{path} ({shape[0]:,} x {shape[1]:,}) has no {missing} beside it. Put it there, or "
            "say where the cells are with --cells-in rows|columns (in Python, cells_in=)."
        )
    sizes = len(cells.rows), len(genes.rows)
    if shape[0] != shape[1] and sizes in (shape, shape[::-1]):
        return "rows" if sizes == shape else "columns"
    return implied or "columns"


def _check_names(
    path: Path, shape: tuple[int, int], names: NameList | None, size: int, axis: str
) -> None:
    description = f"{path} ({shape[0]:,} x {shape[1]:,}) has {size:,} {axis}"
    if names is not None and len(names.rows) != size:
        raise ValueError(
            f"{description}, but the list beside it has {len(names.rows):,} ({names.path.name})."
        )
    if names is None and size > _MAX_UNNAMED_SIZE + path.stat().st_size:
        raise ValueError(
            f"{description} without names, too many for a file of {path.stat().st_size:,} bytes."
        )
    if names is None:
        warnings.warn(
            f"{description} without a list of names, so they are numbered from 0.", stacklevel=4
        )


def _map_features(path: Path, var: pd.DataFrame, genome: str | None) -> tuple[pd.DataFrame, Array]:
    """Return the features to keep, and the new column of each stored one, or -1."""
    columns, third = np.arange(len(var)), len(var) // 3
    if third and list(var.index[third:]) == [
        f"{name}-{status}" for status in "UA" for name in var.index[:third]
    ]:
        logging.getLogger("skimpute").warning(
            f"{path.name}: summing alevin-fry's spliced, unspliced and ambiguous counts of each "
            "gene."
        )
        return var.iloc[:third], columns % third
    genomes = get_genomes(var)
    # Cell Ranger 2 names the genome by the directory.
    if genome is None or (genome == path.parent.name and not genomes.any()):
        return var, columns
    is_kept = np.isin(genomes, [str(select_genome(path, sorted(set(genomes) - {""}), genome)), ""])
    return var[is_kept], np.where(is_kept, np.cumsum(is_kept) - 1, -1)


def _build_chunk(X: sp.coo_matrix, columns: Array, n_columns: int) -> tuple[int, CSR]:
    """Return the first row that has entries, and the rows from there to the last as CSR."""
    first, last, new_columns = (
        int(X.row.min()),
        int(X.row.max()),
        columns.astype(np.int32).take(X.col),
    )
    values, rows = X.data, X.row - first
    if columns.min() < 0:
        values, rows, new_columns = (
            array[new_columns >= 0] for array in (values, rows, new_columns)
        )
    return first, to_narrowest_csr(
        sp.csr_matrix((values, (rows, new_columns)), (last - first + 1, n_columns))
    )
