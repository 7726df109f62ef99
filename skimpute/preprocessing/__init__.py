"""Normalisation, variable genes, count type, count splitting and empty droplets."""

from skimpute.preprocessing._count_recovery import (
    CountRecovery,
    find_count_recovery,
    find_integer_rows,
    is_transformed,
)
from skimpute.preprocessing._count_splitting import (
    check_integer_counts,
    mask_entries,
    shuffle_genes,
    thin_counts,
)
from skimpute.preprocessing._count_type import (
    is_integer_valued,
    is_log_transformed,
    is_smoothed,
    is_standardized,
    is_umi_like,
    resolve_count_type,
)
from skimpute.preprocessing._droplets import find_droplets, find_droplets_by_batch
from skimpute.preprocessing._normalization import (
    LogNormalizer,
    compute_log_pca,
    invert_log_normalize,
    log_normalize,
)
from skimpute.preprocessing._structure import compute_structure_ratio
from skimpute.preprocessing._variable_genes import (
    rank_by_vst,
    select_by_dispersion,
    select_within_batches,
)
from skimpute.preprocessing._zero_inflation import (
    SPIKE_OFFSET,
    SPIKE_SLOPE,
    clip_spikes,
    clip_spikes_over_prior,
    compute_zero_probability,
    estimate_excess_zero_rate,
)
