"""Numerical and validation routines: the lowest layer, which imports no other package."""

from skimpute.utils.chunking import (
    ChunkedMatrix,
    Converter,
    prepare_chunk,
    to_canonical_csr,
    to_narrowest_csr,
)
from skimpute.utils.clustering import (
    cluster_ward,
    compute_nested_silhouettes,
    find_centroids,
    predict_centroids,
)
from skimpute.utils.component_checks import (
    call_candidate,
    call_detector,
    call_first_values,
    call_smoother,
    check_labels,
    check_output_array,
    convert_component_input,
    find_fit_parameters,
    has_first_values,
)
from skimpute.utils.component_contract import check_component
from skimpute.utils.conversion import (
    convert_to_container,
    drop_zeros,
    replace_data,
    take_columns,
    to_csr,
    to_dense,
)
from skimpute.utils.decomposition import PCAProjection
from skimpute.utils.embedding import PearsonEmbedding
from skimpute.utils.extmath import (
    build_depth_polynomial,
    encode_one_hot,
    regress_out,
    safe_divide,
    scale_to_unit_variance,
    select_top_indices,
)
from skimpute.utils.gene_names import resolve_gene_indices
from skimpute.utils.jit import compile_kernel
from skimpute.utils.manifold import compute_umap
from skimpute.utils.memory import check_fits_memory, get_available_memory
from skimpute.utils.neighbors import find_nearest_neighbors
from skimpute.utils.parallel import (
    get_thread_count,
    limit_blas_threads,
    map_in_threads,
    map_row_slices,
    set_default_n_jobs,
)
from skimpute.utils.random import clone_with_seed, draw_seed, make_rng
from skimpute.utils.row_hashing import hash_rows, lookup_row_hashes
from skimpute.utils.sampling import (
    Sample,
    draw_sample,
    sample_indices,
    sample_unbiased_mask,
    select_spaced_indices,
)
from skimpute.utils.simd import add_scaled_row, allocate_rows, dot_rows, pad_rows
from skimpute.utils.sparsefuncs import (
    compute_gene_moments,
    compute_group_sums,
    compute_pooled_profile,
    compute_row_totals,
    mask_zeros,
    scale_entries,
    scale_rows,
    sparse_dense_matmul,
    sparse_transpose_matmul,
    take_entries,
)
from skimpute.utils.stacking import RowStacker, overwrite_entries, stack_rows
from skimpute.utils.typing import CSR, Array, Estimator, Matrix, Seed
from skimpute.utils.validation import (
    CountsInputMixin,
    NotCountsError,
    ParameterTypeError,
    check_counts,
    check_imputed,
    check_indptr,
    check_input,
    check_number,
    check_shape,
    check_sparse_structure,
    check_values,
)

__all__ = [
    "CSR",
    "Array",
    "ChunkedMatrix",
    "Converter",
    "CountsInputMixin",
    "Estimator",
    "Matrix",
    "NotCountsError",
    "PCAProjection",
    "ParameterTypeError",
    "PearsonEmbedding",
    "RowStacker",
    "Sample",
    "Seed",
    "add_scaled_row",
    "allocate_rows",
    "build_depth_polynomial",
    "call_candidate",
    "call_detector",
    "call_first_values",
    "call_smoother",
    "check_component",
    "check_counts",
    "check_fits_memory",
    "check_imputed",
    "check_indptr",
    "check_input",
    "check_labels",
    "check_number",
    "check_output_array",
    "check_shape",
    "check_sparse_structure",
    "check_values",
    "clone_with_seed",
    "cluster_ward",
    "compile_kernel",
    "compute_gene_moments",
    "compute_group_sums",
    "compute_nested_silhouettes",
    "compute_pooled_profile",
    "compute_row_totals",
    "compute_umap",
    "convert_component_input",
    "convert_to_container",
    "dot_rows",
    "draw_sample",
    "draw_seed",
    "drop_zeros",
    "encode_one_hot",
    "find_centroids",
    "find_fit_parameters",
    "find_nearest_neighbors",
    "get_available_memory",
    "get_thread_count",
    "has_first_values",
    "hash_rows",
    "limit_blas_threads",
    "lookup_row_hashes",
    "make_rng",
    "map_in_threads",
    "map_row_slices",
    "mask_zeros",
    "overwrite_entries",
    "pad_rows",
    "predict_centroids",
    "prepare_chunk",
    "regress_out",
    "replace_data",
    "resolve_gene_indices",
    "safe_divide",
    "sample_indices",
    "sample_unbiased_mask",
    "scale_entries",
    "scale_rows",
    "scale_to_unit_variance",
    "select_spaced_indices",
    "select_top_indices",
    "set_default_n_jobs",
    "sparse_dense_matmul",
    "sparse_transpose_matmul",
    "stack_rows",
    "take_columns",
    "take_entries",
    "to_canonical_csr",
    "to_csr",
    "to_dense",
    "to_narrowest_csr",
]
