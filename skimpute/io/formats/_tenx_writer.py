"""Writing a 10x-style directory, which Seurat reads."""

import io
from pathlib import Path

import numpy as np
import pandas as pd
import scipy.io
import scipy.sparse as sp

from skimpute.io._arguments import ResultStream
from skimpute.io._compression import compress_member
from skimpute.io._features import get_feature_types
from skimpute.io._output import TENX_FILES
from skimpute.utils import to_csr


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
        return compress_member(text.encode(), level=0)

    with matrix.open("wb") as out:
        out.write(build_header(0))
        n_values = first_row = 0
        for chunk in chunks:
            entries = to_csr(chunk, chunk.dtype).tocoo()
            coordinates = (entries.col, entries.row + first_row)
            text = io.BytesIO()
            placed = sp.coo_matrix((entries.data, coordinates), shape=(len(var), len(cells)))
            scipy.io.mmwrite(text, placed, symmetry="general")
            text.seek(0)
            # Skip this chunk's own comments and its line of sizes.
            while text.readline().startswith(b"%"):
                pass
            out.write(compress_member(text.read()))
            n_values, first_row = n_values + entries.nnz, first_row + chunk.shape[0]
        out.seek(0)
        out.write(build_header(n_values))
