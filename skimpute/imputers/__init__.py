"""The three estimators, which wire components together."""

from skimpute.imputers._aligned_model import AlignedModel as AlignedModel
from skimpute.imputers._base import MAIN_LAYER as MAIN_LAYER
from skimpute.imputers._base import BaseCountTransformer as BaseCountTransformer
from skimpute.imputers._base import compute_default_layer as compute_default_layer
from skimpute.imputers._batch_labels import BatchLabels as BatchLabels
from skimpute.imputers._batch_labels import encode_batches as encode_batches
from skimpute.imputers._cpari import CPARIImputer
from skimpute.imputers._held_out_score import (
    compute_held_out_silhouette as compute_held_out_silhouette,
)
from skimpute.imputers._held_out_score import iter_kmeans_labels as iter_kmeans_labels
from skimpute.imputers._held_out_score import sample_scored_cells as sample_scored_cells
from skimpute.imputers._imputer import NothingFilledWarning
from skimpute.imputers._per_group import PerGroupImputer as PerGroupImputer
from skimpute.imputers._pipeline_adapter import PipelineAdapter as PipelineAdapter
from skimpute.imputers._pipeline_adapter import adapt_without_leakage as adapt_without_leakage
from skimpute.imputers._pipeline_adapter import is_count_transformer as is_count_transformer
from skimpute.imputers._pipeline_adapter import is_fitted as is_fitted
from skimpute.imputers._pipeline_adapter import split_steps as split_steps
from skimpute.imputers._transformer_adapter import TransformerAdapter as TransformerAdapter
from skimpute.imputers._tsimpute import TsImputer
from skimpute.imputers.stacking._denoiser import NoGainWarning, StackingDenoiser
from skimpute.imputers.stacking._posterior import GeneParameters as GeneParameters
from skimpute.imputers.stacking._posterior import apply_posterior as apply_posterior

#: The estimators by the names that `skimpute.impute` and the command line give them.
METHODS = {"tsimpute": TsImputer, "cpari": CPARIImputer, "stacking": StackingDenoiser}
#: The default method by count type.
DEFAULT_METHODS = {"umi": "stacking", "reads": "cpari"}

__all__ = [
    "DEFAULT_METHODS",
    "METHODS",
    "CPARIImputer",
    "NoGainWarning",
    "NothingFilledWarning",
    "StackingDenoiser",
    "TsImputer",
]
