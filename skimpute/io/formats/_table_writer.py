"""CSV and TSV output, with genes in rows as R users expect."""

import re
import tempfile
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import scipy.sparse as sp
from sklearn.utils import gen_batches

from skimpute.io._arguments import ResultStream
from skimpute.io._compression import compress_member
from skimpute.io._text import escape_formula
from skimpute.utils import Array

#: Entries that are formatted at once.
_FORMAT_ENTRIES = 2**22


def _format_names(names: Iterable[object], separator: str) -> list[str]:
    escaped = (escape_formula(str(name)) for name in names)
    # Spreadsheets split on semicolons in some locales, so those are quoted too.
    return [
        '"' + name.replace('"', '""') + '"' if re.search(f'[{separator};"\r\n]', name) else name
        for name in escaped
    ]


def _format_values(values: Array, separator: str) -> str:
    # Zeros are most of the table, and need no formatting.
    texts, nonzero = np.full(len(values), "0", object), np.flatnonzero(values)
    texts[nonzero] = [text.removesuffix(".0") for text in map(str, values[nonzero])]
    return separator.join(texts)


def write_table(path: Path, result: ResultStream) -> None:
    """Write the main layer, transposed through a temporary file so that memory is bounded."""
    separator = "\t" if path.name.lower().removesuffix(".gz").endswith(".tsv") else ","
    encode = compress_member if path.suffix.lower() == ".gz" else bytes
    cells, genes = (
        _format_names(names, separator)
        for names in (result.adata.obs_names, result.get_var().index)
    )
    with tempfile.TemporaryFile(dir=path.parent) as spill, path.open("wb") as file:
        tiles = []
        for chunk in result.iter_main_layer():
            tiles.append((spill.tell(), chunk.shape[0], chunk.dtype))
            spill.write((chunk.toarray() if sp.issparse(chunk) else chunk).T.tobytes())
        file.write(encode(f"{separator.join(['gene', *cells])}\n".encode()))
        for rows in gen_batches(len(genes), max(_FORMAT_ENTRIES // len(cells), 1)):
            pieces = []
            for offset, n_cells, dtype in tiles:
                spill.seek(offset + rows.start * n_cells * dtype.itemsize)
                data = spill.read((rows.stop - rows.start) * n_cells * dtype.itemsize)
                pieces.append(np.frombuffer(data, dtype).reshape(-1, n_cells))
            lines = (
                f"{gene}{separator}{_format_values(values, separator)}\n"
                for gene, values in zip(genes[rows], np.hstack(pieces), strict=True)
            )
            file.write(encode("".join(lines).encode()))
