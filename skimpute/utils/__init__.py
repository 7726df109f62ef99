"""Numerical and validation routines: the lowest layer, which imports no other package."""

from skimpute.utils.blas import limit_blas_threads
from skimpute.utils.chunking import (
    ChunkedMatrix,
    Converter,
    prepare_chunk,
    to_canonical_csr,
    to_narrowest_csr,
)
from skimpute.utils.clustering import (
    MIN_POOLED_CELLS,
    cluster_ward,
    compute_centroids,
    compute_nested_silhouettes,
    find_pools,
    merge_small_clusters,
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
    get_row_arrays,
    replace_data,
    slice_rows,
    take_columns,
    to_csr,
    to_dense,
)
from skimpute.utils.decomposition import PCAProjection
from skimpute.utils.embedding import PearsonEmbedding
from skimpute.utils.extmath import (
    build_depth_polynomial,
    combine_rows,
    encode_one_hot,
    encode_sparse_one_hot,
    iter_group_chunks,
    matmul_by_row,
    regress_out,
    safe_divide,
    scale_to_unit_variance,
    select_top_indices,
    transpose_matmul,
)
from skimpute.utils.jit import check_sizes, compile_kernel
from skimpute.utils.manifold import compute_umap
from skimpute.utils.memory import check_fits_memory, get_available_memory
from skimpute.utils.neighbors import (
    NeighborIndex,
    compute_majority_vote,
    find_nearest_neighbors,
    hash_rows,
    lookup_row_hashes,
)
from skimpute.utils.parallel import get_thread_count, map_in_threads, map_row_slices, use_threads
from skimpute.utils.random import clone_with_seed, draw_seed, make_rng, perturb_sums
from skimpute.utils.sampling import (
    Sample,
    draw_sample,
    sample_indices,
    sample_unbiased_mask,
    select_spaced_indices,
)
from skimpute.utils.simd import (
    Width,
    add_scaled,
    allocate_rows,
    dot_rows,
    get_width,
    load_row,
    pad_rows,
    store_row,
)
from skimpute.utils.sparsefuncs import (
    clip_columns,
    compute_gene_means,
    compute_gene_moments,
    compute_group_sums,
    compute_pooled_profile,
    compute_row_totals,
    mask_zeros,
    reduce_rows,
    scale_entries,
    scale_rows,
    sparse_dense_matmul,
    sparse_transpose_matmul,
    take_entries,
    to_fractions,
)
from skimpute.utils.stacking import RowStacker, overwrite_entries, scatter_rows, stack_rows
from skimpute.utils.state import (
    TYPE_KEY,
    NewerStateError,
    State,
    add_fields,
    build_state,
    freeze_arrays,
    from_state,
    map_children,
    register_state,
    rename_fields,
    to_state,
)
from skimpute.utils.typing import CSR, Array, CellFeatures, Estimator, Matrix, Seed, Slot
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
    get_column,
    import_extra,
    is_fitted,
    log_decision,
    resolve_gene_indices,
    select_gene_naming,
)
