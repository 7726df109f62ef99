"""What all estimators share: the base class, the fitted model, Pipelines and the score."""

from skimpute.core._base import BaseCountTransformer
from skimpute.core._estimator_model import (
    MODEL_FIELDS,
    EstimatorModel,
    fit_batch_factors,
    predict_expected,
)
from skimpute.core._held_out_score import (
    compute_held_out_silhouette,
    iter_kmeans_labels,
    sample_scored_cells,
)
from skimpute.core._model import (
    CLUSTER,
    EMBEDDING,
    EXPECTED,
    GROUP,
    LOG_TARGET_SUM,
    MAIN_LAYER,
    ChunkResult,
    Diagnostics,
    FittedModel,
    Layer,
    Outputs,
    build_chunk_result,
    compute_default_layer,
)
from skimpute.core._pipeline import (
    PipelineAdapter,
    apply_steps,
    fit_steps,
    is_count_transformer,
    split_steps,
)
from skimpute.core._prediction import Prediction
from skimpute.core._training import TrainingData, nest_training_fields, summarize_training
