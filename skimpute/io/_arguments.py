"""The arguments of a format's reader and writer."""

from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import anndata
import pandas as pd

from skimpute.utils import Array, Matrix


class ReadOptions(NamedTuple):
    """The options of `skimpute.read`. Each reader uses those that apply to its format."""

    genome: str | None = None
    cells_in: str | None = None
    keep_droplets: bool = False
    #: Where chunked input is spilled; ``None`` holds it in memory.
    temporary_directory: Path | None = None
    assay: str | None = None


class ResultStream(NamedTuple):
    """A result whose row chunks are computed while they are written."""

    #: The input, whose matrices may be backed.
    adata: anndata.AnnData
    #: The ``.h5ad`` or ``.zarr`` that backs ``adata``, if any.
    store_path: Path | None
    #: The indices in ``var`` of the result's columns, or ``None`` for all features.
    columns: Array | None
    #: Per chunk, the values of each output layer by name; the main layer is first.
    chunks: Iterable[Mapping[str, Matrix]]

    def get_var(self) -> pd.DataFrame:
        """Return the rows of ``var`` for the result's columns."""
        return self.adata.var if self.columns is None else self.adata.var.iloc[self.columns]

    def iter_main_layer(self) -> Iterator[Matrix]:
        """Yield the chunks of the main layer."""
        return (next(iter(chunk.values())) for chunk in self.chunks)
