from . import base, datasets, metrics, model_selection, plot, utils
from ._anndata import fit, impute
from .components import (
    BlockAutoencoder,
    FuzzyConsensusPartitioner,
    IDWSmoother,
    JaccardPartitioner,
    MedianDropoutDetector,
    UMAPPartitioner,
    ZINBDropoutDetector,
)
from .imputers import CPARIImputer, NoGainWarning, NothingFilledWarning, StackingDenoiser, TsImputer
from .io import load_model, read, save_model
from .preprocessing import LogNormalizer

__version__: str

__all__ = [
    "BlockAutoencoder",
    "CPARIImputer",
    "FuzzyConsensusPartitioner",
    "IDWSmoother",
    "JaccardPartitioner",
    "LogNormalizer",
    "MedianDropoutDetector",
    "NoGainWarning",
    "NothingFilledWarning",
    "StackingDenoiser",
    "TsImputer",
    "UMAPPartitioner",
    "ZINBDropoutDetector",
    "base",
    "datasets",
    "fit",
    "impute",
    "load_model",
    "metrics",
    "model_selection",
    "plot",
    "read",
    "save_model",
    "utils",
]
