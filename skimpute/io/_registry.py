"""The registry of file formats. A new format is one module in ``formats/`` and one entry here."""

import os
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import anndata
import numpy as np

from skimpute.io._arguments import ReadOptions, ResultStream
from skimpute.io._chunked_input import ChunkedInput
from skimpute.io._store import is_zarr
from skimpute.io.formats._anndata_store import (
    annotate_store,
    read_converted,
    read_h5ad,
    read_zarr,
    write_store,
)
from skimpute.io.formats._cellranger_h5 import read_cellranger_h5
from skimpute.io.formats._h5mu import convert_h5mu
from skimpute.io.formats._loom import convert_loom
from skimpute.io.formats._matrix_directory import read_matrix_directory
from skimpute.io.formats._matrix_market import read_mtx
from skimpute.io.formats._r_object import read_r_file, reject_h5seurat
from skimpute.io.formats._table import read_table
from skimpute.io.formats._table_writer import write_table
from skimpute.io.formats._tenx_writer import write_10x_mtx
from skimpute.io.formats._workbook import read_workbook


class FileFormat(NamedTuple):
    """How to recognise, read and write one format."""

    #: Lower-case suffixes. A trailing ``.gz`` is ignored if ``allows_gzip``.
    suffixes: tuple[str, ...]
    read: Callable[[Path, ReadOptions], anndata.AnnData | ChunkedInput]
    write: Callable[[Path, ResultStream], None] | None = None
    #: Adds fields to a written file. Only AnnData stores have it; they can also be opened backed.
    annotate: Callable[[Path, Mapping[str, Any]], None] | None = None
    #: Copies a file into an open ``.h5ad`` without loading its matrices.
    convert: Callable[[Path, Any], None] | None = None
    allows_gzip: bool = False
    is_directory: bool = False
    #: Whether it is a pipeline's output, which has genomes, and whose reader removes droplets.
    is_pipeline_output: bool = False
    #: The size of a written result: per non-zero value, and per entry of any value.
    bytes_per_value: float = 8
    bytes_per_entry: float = 0
    #: The most non-zero values that the format's usual reader accepts.
    max_values: float = np.inf


FORMATS = {
    "h5ad": FileFormat((".h5ad",), read_h5ad, write_store, annotate_store),
    "zarr": FileFormat((".zarr",), read_zarr, write_store, annotate_store, is_directory=True),
    "h5mu": FileFormat((".h5mu",), partial(read_converted, convert_h5mu), convert=convert_h5mu),
    "loom": FileFormat((".loom",), partial(read_converted, convert_loom), convert=convert_loom),
    "cellranger_h5": FileFormat((".h5",), read_cellranger_h5, is_pipeline_output=True),
    "mtx": FileFormat((".mtx",), read_mtx, allows_gzip=True, is_pipeline_output=True),
    # Seurat::Read10X builds a matrix with 32-bit indices.
    "matrix_directory": FileFormat(
        (),
        read_matrix_directory,
        write_10x_mtx,
        is_directory=True,
        is_pipeline_output=True,
        max_values=2**31 - 1,
    ),
    # Each entry takes 2 bytes of text and 4 in the temporary file; a value has about 9 more digits.
    "table": FileFormat(
        (".csv", ".tsv"),
        read_table,
        write_table,
        allows_gzip=True,
        bytes_per_value=9,
        bytes_per_entry=6,
    ),
    "text": FileFormat((".txt", ".tab"), read_table, allows_gzip=True),
    "workbook": FileFormat((".xlsx", ".xlsm"), read_workbook),
    "r": FileFormat((".rds", ".rda", ".rdata", ".robj"), read_r_file, allows_gzip=True),
    "h5seurat": FileFormat((".h5seurat",), reject_h5seurat),
}


def _match_suffix(path: Path) -> FileFormat | None:
    name = path.name.lower().removesuffix(".gz")
    return next((entry for entry in FORMATS.values() if name.endswith(entry.suffixes)), None)


def detect_input_format(path: Path, options: ReadOptions) -> FileFormat:
    """Return the format of an input path, or raise an error that says why it cannot be read."""
    file_format = _detect_readable_format(path)
    if options.cells_in not in (None, "rows", "columns"):
        raise ValueError(f"cells_in={options.cells_in!r} is not valid: choose 'rows' or 'columns'.")
    if options.genome is not None and not file_format.is_pipeline_output:
        raise ValueError(
            f"genome={options.genome!r} cannot be selected: the format of {path} has no genomes."
        )
    if options.assay is not None and file_format is not FORMATS["r"]:
        raise ValueError(f"assay={options.assay!r} cannot be selected: {path} is no R object.")
    return file_format


def _detect_readable_format(path: Path) -> FileFormat:
    if not path.exists():
        raise FileNotFoundError(f"{path} does not exist. Check the path.")
    if not os.access(path, os.R_OK):
        raise PermissionError(f"No permission to read {path}.")
    if path.is_dir():
        return FORMATS["zarr" if is_zarr(path) else "matrix_directory"]
    file_format = _match_suffix(path)
    if file_format is None or file_format.is_directory:
        suffixes = ", ".join(
            suffix
            for name, entry in FORMATS.items()
            if name != "h5seurat"
            for suffix in entry.suffixes
        )
        raise ValueError(
            f"{path} is not of a supported type. Give a matrix directory or {suffixes}."
        )
    if path.suffix.lower() == ".gz" and not file_format.allows_gzip:
        raise ValueError(f"{path} must be decompressed first: run gunzip on it.")
    return file_format


def detect_output_format(path: Path) -> FileFormat:
    """Return the format that the name of an output path selects."""
    file_format = _match_suffix(path)
    if (
        file_format
        and file_format.write
        and (file_format.allows_gzip or path.suffix.lower() != ".gz")
    ):
        return file_format
    if path.suffix[1:2].isalpha() and not path.is_dir():
        suffixes = ", ".join(s for entry in FORMATS.values() if entry.write for s in entry.suffixes)
        raise ValueError(
            f"Cannot write {path.suffix} files. Use one of {suffixes}, or no suffix for a "
            "10x-style directory."
        )
    return FORMATS["matrix_directory"]
