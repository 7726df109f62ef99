"""The three estimators, which wire components together."""

from skimpute.imputers._base import BaseCountTransformer
from skimpute.imputers._cpari import CPARIImputer
from skimpute.imputers._held_out_score import (
    compute_held_out_silhouette,
    iter_kmeans_labels,
    sample_scored_cells,
)
from skimpute.imputers._imputer import BaseImputer, NothingFilledWarning
from skimpute.imputers._imputer_model import DONOR_RECORDS
from skimpute.imputers._model import (
    EMBEDDING,
    GROUP,
    MAIN_LAYER,
    ChunkResult,
    FittedModel,
    Outputs,
    SampleModel,
    compute_default_layer,
)
from skimpute.imputers._per_group import fit_per_group
from skimpute.imputers._pipeline_adapter import (
    PipelineAdapter,
    adapt_without_leakage,
    is_count_transformer,
    is_fitted,
    split_steps,
)
from skimpute.imputers._transformer_adapter import TransformerAdapter
from skimpute.imputers._tsimpute import TsImputer
from skimpute.imputers.batches._labels import (
    MAX_FLOAT_CATEGORIES,
    BatchLabels,
    encode_batches,
    is_numeric_column,
)
from skimpute.imputers.reference._adaptation import adapt_reference
from skimpute.imputers.reference._comparison import OUTLIER, REFERENCE_WEIGHT
from skimpute.imputers.stacking._denoiser import NoGainWarning, StackingDenoiser
from skimpute.imputers.stacking._posterior import GeneParameters, apply_posterior
from skimpute.imputers.stacking._uncertainty import compute_corrected_correlation, sum_gene_moments

#: The estimators by the names that `skimpute.impute` and the command line give them.
METHODS = {"tsimpute": TsImputer, "cpari": CPARIImputer, "stacking": StackingDenoiser}
#: The default method by count type.
DEFAULT_METHODS = {"umi": "stacking", "reads": "cpari"}
