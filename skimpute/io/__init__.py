"""Readers and writers of count files, with a registry of formats and atomic output."""

from skimpute.io._arguments import ReadOptions, ResultStream
from skimpute.io._atomic import write_atomically
from skimpute.io._barcodes import get_barcode_batches
from skimpute.io._count_layer import open_counts
from skimpute.io._features import get_gene_indices, log_other_features
from skimpute.io._layers import list_matrices, load_frame, open_layer
from skimpute.io._open import open_anndata
from skimpute.io._output import check_disk, check_output
from skimpute.io._read import read
from skimpute.io._registry import FORMATS, detect_input_format, detect_output_format
from skimpute.io._result_fields import is_result_record, list_all_result_fields, list_result_fields
from skimpute.io._samples import open_samples
from skimpute.io._store import configure_writes, create_element, open_store, require_mapping
from skimpute.io._store_checks import get_disk_size
from skimpute.io._store_copy import copy_store
from skimpute.io._text import escape_formula
from skimpute.io.formats._anndata_store import (
    build_gene_frame,
    check_annotations_writable,
    get_column_names,
    open_backed,
    open_stored_matrix,
)
from skimpute.io.models._file import (
    PRIVATE_MODE,
    load_model,
    reject_training_data,
    save_model,
    write_model,
)
