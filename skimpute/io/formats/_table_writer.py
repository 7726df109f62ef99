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
from skimpute.utils import Array, map_in_threads

#: Entries that are formatted at once.
_FORMAT_ENTRIES = 2**20


def _format_names(names: Iterable[object], separator: str) -> list[str]:
    escaped = (escape_formula(str(name)) for name in names)
    # Spreadsheets split on semicolons in some locales, so those are quoted too.
    return [
        '"' + name.replace('"', '""') + '"' if re.search(f'[{separator};"\r\n]', name) else name
        for name in escaped
    ]


def _format_lines(names: list[str], values: Array, separator: str) -> bytes:
    """Return one line per row of ``values``, each value as its shortest exact decimal."""
    import pyarrow as pa
    import pyarrow.compute as pc

    rows = pa.FixedSizeListArray.from_arrays(pa.array(values.ravel()), values.shape[1])
    texts = pc.binary_join(rows.cast(pa.list_(pa.string())), separator).cast(pa.binary())
    return b"".join(
        b"%s%s\n" % (f"{name}{separator}".encode(), text)
        for name, text in zip(names, texts.to_pylist(), strict=True)
    )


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
            spill.write(
                (sp.csr_matrix(chunk).toarray() if sp.issparse(chunk) else chunk).T.tobytes()
            )
        file.write(encode(f"{separator.join(['gene', *cells])}\n".encode()))

        def read_rows(rows: slice) -> tuple[list[str], Array]:
            pieces = []
            for offset, n_cells, dtype in tiles:
                spill.seek(offset + rows.start * n_cells * dtype.itemsize)
                data = spill.read((rows.stop - rows.start) * n_cells * dtype.itemsize)
                pieces.append(np.frombuffer(data, dtype).reshape(-1, n_cells))
            return genes[rows], np.hstack(pieces)

        tasks = map(read_rows, gen_batches(len(genes), max(_FORMAT_ENTRIES // len(cells), 1)))
        file.writelines(
            map_in_threads(
                lambda task: encode(_format_lines(task[0], task[1], separator)), tasks, None
            )
        )
