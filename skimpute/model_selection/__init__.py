"""Count splits, control estimators, comparisons and ablations."""

from skimpute.components import LouvainClusterer
from skimpute.model_selection._ablate import ablate
from skimpute.model_selection._compare import compare
from skimpute.model_selection._controls import ConstantFiller, PooledBaseline
from skimpute.model_selection._split import mask_nonzeros, split_molecules
from skimpute.model_selection._ties import (
    compute_interval,
    find_ties,
    select_within_standard_error,
)

__all__ = [
    "ConstantFiller",
    "LouvainClusterer",
    "PooledBaseline",
    "ablate",
    "compare",
    "mask_nonzeros",
    "select_within_standard_error",
    "split_molecules",
]
