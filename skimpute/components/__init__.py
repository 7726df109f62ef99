"""Partitioners, detectors and smoothers. Each is an estimator that is independent of the others."""

from skimpute.components._passthrough import (
    PassthroughDetector,
    PassthroughPartitioner,
    PassthroughSmoother,
)
from skimpute.components.detectors._median import MedianDropoutDetector
from skimpute.components.detectors._zinb import ZINBDropoutDetector
from skimpute.components.partitioners._adapter import ClustererAdapter
from skimpute.components.partitioners._fuzzy import FuzzyConsensusPartitioner
from skimpute.components.partitioners._jaccard import JaccardPartitioner
from skimpute.components.partitioners._louvain import LouvainClusterer
from skimpute.components.partitioners._umap import UMAPPartitioner
from skimpute.components.smoothers._autoencoder import BlockAutoencoder
from skimpute.components.smoothers._idw import IDWSmoother

__all__ = [
    "BlockAutoencoder",
    "FuzzyConsensusPartitioner",
    "IDWSmoother",
    "JaccardPartitioner",
    "LouvainClusterer",
    "MedianDropoutDetector",
    "UMAPPartitioner",
    "ZINBDropoutDetector",
]
