"""Long tables, which have one line per cell and gene."""

import re
from pathlib import Path

import anndata
import numpy as np
import pandas as pd
import scipy.sparse as sp

from skimpute.io.formats._orientation import CELLS, GENES, classify_column
from skimpute.utils import Array, to_canonical_csr

TOTAL = re.compile(r"(grand )?(totals?|sum)\W*", re.IGNORECASE)


def find_long_columns(text: pd.DataFrame) -> tuple[int, int] | None:
    """Return the indices of the cell and gene columns if this is a long table, else ``None``."""
    names = [column.unique().tolist() for _, column in text.items()]
    repeated = [j for j in range(text.shape[1]) if len(names[j]) < len(text)]
    roles = {j: classify_column(str(text.columns[j]), names[j]) for j in repeated}
    by_size = sorted(repeated, key=lambda j: -len(names[j]))
    cells, genes = ([j for j in by_size if roles[j] == role] for role in (CELLS, GENES))
    if len(repeated) == 2 and len(cells) + len(genes) == 1:
        other = [j for j in repeated if not roles[j]]
        cells, genes = cells or other, genes or other
    return (cells[0], genes[0]) if cells and genes else None


def pivot_long_table(
    path: Path, text: pd.DataFrame, values: Array, cell_column: int, gene_column: int
) -> anndata.AnnData:
    """Pivot ``values``. Other columns that are constant per cell or gene become annotation."""
    (rows, cells), (columns, genes) = (
        (codes, np.asarray(names, object))
        for codes, names in (text.iloc[:, j].factorize() for j in (cell_column, gene_column))
    )
    if total := next(filter(TOTAL.fullmatch, text.iloc[-1]), None):
        raise ValueError(f"{path}: the last row, {total!r}, is a total. Remove it.")
    # The conversion sums repeated entries, and keeps zeros.
    X = sp.csr_matrix((values, (rows, columns)), shape=(len(cells), len(genes)))
    if X.nnz < len(values):
        first = pd.Index(rows * len(genes) + columns).duplicated().argmax()
        raise ValueError(
            f"{path} lists the cell {cells[rows[first]]!r} with the gene {genes[columns[first]]!r} "
            "twice. Make the cell names unique across samples, or sum the lines."
        )
    obs, var = pd.DataFrame(index=cells), pd.DataFrame(index=genes)
    for j in sorted(set(range(text.shape[1])) - {cell_column, gene_column}):
        labels = text.iloc[:, j].array
        for frame, codes in ((obs, rows), (var, columns)):
            first_labels = labels[np.unique(codes, return_index=True)[1]]
            if (first_labels[codes] == labels).all():
                frame[str(text.columns[j]).replace("/", "_") or "annotation"] = np.asarray(
                    first_labels, object
                )
                break
    return anndata.AnnData(to_canonical_csr(X), obs, var)
