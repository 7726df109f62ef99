"""Count splits, control estimators, comparisons and ablations."""

from skimpute.components import LouvainClusterer
from skimpute.model_selection._ablate import ablate
from skimpute.model_selection._compare import compare
from skimpute.model_selection._controls import ConstantFiller, PooledBaseline
from skimpute.model_selection._split import mask_nonzeros, split_molecules

__all__ = [
    "ConstantFiller",
    "LouvainClusterer",
    "PooledBaseline",
    "ablate",
    "compare",
    "mask_nonzeros",
    "split_molecules",
]
