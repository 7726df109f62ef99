"""The design of a study, and batch labels, tests and factors."""

from skimpute.batches._design import (
    DERIVED_ROLE,
    MISSING_LABEL,
    SAMPLE_ROLE,
    StudyDesign,
    encode_columns,
    to_batch_column,
)
from skimpute.batches._estimation import estimate_batch_factors
from skimpute.batches._factors import BatchFactors, FactorTerm
from skimpute.batches._labels import (
    BatchLabels,
    encode_batches,
)
from skimpute.batches._names import LIBRARY, UNKNOWN, classify_name, is_design_name
from skimpute.batches._replicates import MIN_REPLICATES, list_technical_batches, select_replicate
from skimpute.batches._sums import Predictor, check_batch_memory, estimate_gene_scale
