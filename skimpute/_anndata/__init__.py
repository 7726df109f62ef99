"""Imputing annotated data: in memory, from file to file, and with Dask."""

from skimpute._anndata._annotations import check_result_fields
from skimpute._anndata._audit import MarkerLeakWarning
from skimpute._anndata._chunk_functions import ChunkSummary, get_layer_names
from skimpute._anndata._dask_client import connect_to_cluster, open_lazy
from skimpute._anndata._estimator import resolve_estimator
from skimpute._anndata._fit import fit, fit_reference
from skimpute._anndata._impute import impute
from skimpute._anndata._plan import ImputationPlan, plan_fit, plan_reference
from skimpute._anndata._source import AUTO, AnnDataSource, check_anndata
from skimpute._anndata._streaming import check_output_capacity, check_result_size, write_result
