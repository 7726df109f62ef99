"""Normalisation, variable genes, count type, count splitting and empty droplets."""

from skimpute.preprocessing._count_recovery import (
    CountRecovery,
    find_count_recovery,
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
    is_umi_like,
    resolve_count_type,
)
from skimpute.preprocessing._droplets import find_droplets, find_droplets_by_batch
from skimpute.preprocessing._log_normalizer import LogNormalizer
from skimpute.preprocessing._normalization import (
    compute_log_pca,
    invert_log_normalize,
    log_normalize,
)
from skimpute.preprocessing._structure import compute_structure_ratio
from skimpute.preprocessing._variable_genes import rank_by_vst, select_by_dispersion
from skimpute.preprocessing._zero_inflation import (
    compute_zero_probability,
    estimate_excess_zero_rate,
)

__all__ = [
    "CountRecovery",
    "LogNormalizer",
    "check_integer_counts",
    "compute_log_pca",
    "compute_structure_ratio",
    "compute_zero_probability",
    "estimate_excess_zero_rate",
    "find_count_recovery",
    "find_droplets",
    "find_droplets_by_batch",
    "invert_log_normalize",
    "is_integer_valued",
    "is_log_transformed",
    "is_transformed",
    "is_umi_like",
    "log_normalize",
    "mask_entries",
    "rank_by_vst",
    "resolve_count_type",
    "select_by_dispersion",
    "shuffle_genes",
    "thin_counts",
]
