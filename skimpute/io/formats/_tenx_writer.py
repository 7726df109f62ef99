"""Writing a 10x-style directory, which Seurat reads."""

from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.utils import gen_batches

from skimpute.io._arguments import ResultStream
from skimpute.io._compression import compress_member, store_member
from skimpute.io._features import get_feature_types
from skimpute.io._output import TENX_FILES
from skimpute.utils import CSR, Matrix, map_in_threads, to_csr

#: Entries that are formatted at once; larger buffers would be mapped anew each time.
_FORMAT_ENTRIES = 2**19


def write_10x_mtx(path: Path, result: ResultStream) -> None:
    """Write chunks of cells as Cell Ranger 3 would."""
    cells, var, chunks = result.adata.obs_names, result.get_var(), result.iter_main_layer()
    path.mkdir()
    matrix, features, barcodes = (path / name for name in TENX_FILES)
    table = {
        "id": var.get("gene_ids", var.index),
        "name": var.index,
        "type": get_feature_types(var),
    }
    for file, columns in ((features, table), (barcodes, {"barcode": cells})):
        frame = pd.DataFrame({name: np.asarray(column) for name, column in columns.items()})
        frame.to_csv(file, sep="\t", header=False, index=False)

    def build_header(n_values: int) -> bytes:
        # Padded and not compressed, so that it can be rewritten once the count is known.
        sizes = f"{len(var)} {len(cells)} {n_values}"
        text = (
            f"%%MatrixMarket matrix coordinate real general\n%{' ' * (60 - len(sizes))}\n{sizes}\n"
        )
        return store_member(text.encode())

    def format_chunk(task: tuple[int, Matrix]) -> tuple[bytes, int]:
        first_row, entries = task[0], to_csr(task[1], task[1].dtype)
        return compress_member(_format_entries(entries, first_row)), entries.nnz

    with matrix.open("wb") as out:
        out.write(build_header(n_values := 0))
        for member, n_entries in map_in_threads(format_chunk, _iter_with_offsets(chunks), None):
            out.write(member)
            n_values += n_entries
        out.seek(0)
        out.write(build_header(n_values))


def _format_entries(X: CSR, first_row: int) -> bytes:
    """Return a line of gene number, cell number and shortest exact decimal for each entry."""
    import pyarrow as pa
    import pyarrow.compute as pc

    # Each index is formatted once, which takes 0.4 of the time of SciPy's writer.
    genes, cells, values = (
        pa.array(numbers).cast(pa.string())
        for numbers in (np.arange(X.shape[1]) + 1, np.arange(X.shape[0]) + first_row + 1, X.data)
    )
    rows = np.repeat(np.arange(X.shape[0], dtype=np.int32), np.diff(X.indptr))
    lines = pc.binary_join_element_wise(genes.take(X.indices), cells.take(rows), values, " ")
    text = pc.binary_join(pa.ListArray.from_arrays([0, X.nnz], lines), "\n")[0]
    return b"".join([text.as_buffer(), b"\n"]) if X.nnz else b""


def _iter_with_offsets(chunks: Iterable[Matrix]) -> Iterator[tuple[int, Matrix]]:
    """Yield pieces of the chunks, each with the index of its first row."""
    first_row = 0
    for chunk in chunks:
        for rows in gen_batches(chunk.shape[0], max(_FORMAT_ENTRIES // chunk.shape[1], 1)):
            yield first_row + rows.start, chunk[rows]
        first_row += chunk.shape[0]
