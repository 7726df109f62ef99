"""Imputing annotated data: in memory, from file to file, and with Dask."""

from skimpute._anndata._annotations import check_result_fields
from skimpute._anndata._batch_keys import MISSING_LABEL
from skimpute._anndata._chunk_functions import ChunkSummary, get_layer_names
from skimpute._anndata._dask_client import connect_to_cluster, open_lazy
from skimpute._anndata._estimator import align_model, fit_estimator, resolve_estimator
from skimpute._anndata._fit import fit, fit_reference
from skimpute._anndata._impute import impute
from skimpute._anndata._source import AnnDataSource
from skimpute._anndata._streaming import check_output_capacity, check_result_size, write_result

__all__ = [
    "MISSING_LABEL",
    "AnnDataSource",
    "ChunkSummary",
    "align_model",
    "check_output_capacity",
    "check_result_fields",
    "check_result_size",
    "connect_to_cluster",
    "fit",
    "fit_estimator",
    "fit_reference",
    "get_layer_names",
    "impute",
    "open_lazy",
    "resolve_estimator",
    "write_result",
]
