"""The papers' measures, and scorers for a search.

For ARI and NMI use scikit-learn's ``adjusted_rand_score`` and ``normalized_mutual_info_score``.
"""

from skimpute.metrics._cluster_scorers import held_out_silhouette_scorer, silhouette_scorer
from skimpute.metrics._control_scorers import null_gene_scorer, pair_leak_scorer
from skimpute.metrics._count_scorers import masking_scorer, molecule_scorer
from skimpute.metrics._downstream import (
    differential_expression_f1,
    false_pairs,
    kmeans_ari,
    pseudotime_ordering_score,
)
from skimpute.metrics._leaks import (
    LEAK_DISCOVERY_RATE,
    MAX_PAIR_LEAK,
    MIN_EXCESS,
    TOO_FEW_PAIRS,
    GroupLevels,
    compute_leak_rate,
    find_control_groups,
    find_leaks,
    format_leaks,
    list_off_pairs,
    off_target_level,
    pair_leak,
)
from skimpute.metrics._negative_controls import MAX_NULL_RATE, append_null_genes, null_gene_rate
from skimpute.metrics._prediction import masking_gain, molecule_gain
from skimpute.metrics._recovery import (
    cell_correlation,
    correlation_matrix_distance,
    dropout_f1,
    dropout_sensitivity,
    dropout_specificity,
    gene_correlation,
    mae,
    rmse,
)

#: The scorers by the names that `compare` and `ablate` take.
SCORERS = {
    "molecule_gain": molecule_scorer,
    "masking_gain": masking_scorer,
    "held_out_silhouette": held_out_silhouette_scorer,
    "silhouette": silhouette_scorer,
    "neg_null_genes": null_gene_scorer,
    "neg_pair_leak": pair_leak_scorer,
}

__all__ = [
    "SCORERS",
    "append_null_genes",
    "cell_correlation",
    "correlation_matrix_distance",
    "differential_expression_f1",
    "dropout_f1",
    "dropout_sensitivity",
    "dropout_specificity",
    "false_pairs",
    "gene_correlation",
    "held_out_silhouette_scorer",
    "kmeans_ari",
    "mae",
    "masking_gain",
    "masking_scorer",
    "molecule_gain",
    "molecule_scorer",
    "null_gene_rate",
    "null_gene_scorer",
    "off_target_level",
    "pair_leak",
    "pair_leak_scorer",
    "pseudotime_ordering_score",
    "rmse",
    "silhouette_scorer",
]
