"""Writing a 10x-style directory, which Seurat reads."""

import io
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
import pandas as pd
import scipy.io
import scipy.sparse as sp

from skimpute.io._arguments import ResultStream
from skimpute.io._compression import compress_member, store_member
from skimpute.io._features import get_feature_types
from skimpute.io._output import TENX_FILES
from skimpute.utils import Matrix, map_in_threads, to_csr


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
        first_row, chunk = task
        entries, text = to_csr(chunk, chunk.dtype).tocoo(copy=False), io.BytesIO()
        coordinates = entries.col, entries.row + first_row
        scipy.io.mmwrite(
            text,
            sp.coo_matrix((entries.data, coordinates), (len(var), len(cells))),
            symmetry="general",
        )
        text.seek(0)
        # Skip this chunk's own comments and its line of sizes.
        while text.readline().startswith(b"%"):
            pass
        return compress_member(text.getbuffer()[text.tell() :]), entries.nnz

    with matrix.open("wb") as out:
        out.write(build_header(n_values := 0))
        for member, n_entries in map_in_threads(format_chunk, _iter_with_offsets(chunks), None):
            out.write(member)
            n_values += n_entries
        out.seek(0)
        out.write(build_header(n_values))


def _iter_with_offsets(chunks: Iterable[Matrix]) -> Iterator[tuple[int, Matrix]]:
    first_row = 0
    for chunk in chunks:
        yield first_row, chunk
        first_row += chunk.shape[0]
