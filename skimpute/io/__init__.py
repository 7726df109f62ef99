"""Readers and writers of count files, with a registry of formats and atomic output."""

from skimpute.io._arguments import ReadOptions, ResultStream
from skimpute.io._atomic import write_atomically
from skimpute.io._barcodes import get_barcode_batches
from skimpute.io._count_layer import is_result_record, select_count_layer
from skimpute.io._features import get_gene_indices
from skimpute.io._layers import load_frame, open_layer
from skimpute.io._model_file import load_model, save_model, write_model
from skimpute.io._open import open_anndata
from skimpute.io._output import check_disk, check_output
from skimpute.io._read import read
from skimpute.io._registry import FORMATS, detect_input_format, detect_output_format
from skimpute.io._store import configure_writes, create_element, open_store, require_mapping
from skimpute.io._store_checks import get_disk_size
from skimpute.io._store_copy import copy_store
from skimpute.io.formats._anndata_store import (
    build_gene_frame,
    check_annotations_writable,
    get_column_names,
    open_backed,
    open_stored_matrix,
)

__all__ = [
    "FORMATS",
    "ReadOptions",
    "ResultStream",
    "build_gene_frame",
    "check_annotations_writable",
    "check_disk",
    "check_output",
    "configure_writes",
    "copy_store",
    "create_element",
    "detect_input_format",
    "detect_output_format",
    "get_barcode_batches",
    "get_column_names",
    "get_disk_size",
    "get_gene_indices",
    "is_result_record",
    "load_frame",
    "load_model",
    "open_anndata",
    "open_backed",
    "open_layer",
    "open_store",
    "open_stored_matrix",
    "read",
    "require_mapping",
    "save_model",
    "select_count_layer",
    "write_atomically",
    "write_model",
]
