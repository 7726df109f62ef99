from . import analysis, base, datasets, metrics, model_selection, plot, utils
from ._anndata import MarkerLeakWarning, fit, impute
from .components import (
    BlockAutoencoder,
    FuzzyConsensusPartitioner,
    IDWSmoother,
    JaccardPartitioner,
    MedianDropoutDetector,
    UMAPPartitioner,
    ZINBDropoutDetector,
)
from .denoiser import NoGainWarning, StackingDenoiser
from .imputers import CPARIImputer, NothingFilledWarning, TsImputer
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
    "MarkerLeakWarning",
    "MedianDropoutDetector",
    "NoGainWarning",
    "NothingFilledWarning",
    "StackingDenoiser",
    "TsImputer",
    "UMAPPartitioner",
    "ZINBDropoutDetector",
    "analysis",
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
