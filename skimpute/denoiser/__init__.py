"""The stacking denoiser."""

from skimpute.denoiser._calibration import shrink_ratios
from skimpute.denoiser._denoiser import NoGainWarning, StackingDenoiser
from skimpute.denoiser._embedding import CompressedEmbedding
from skimpute.denoiser._model import DenoiserModel
from skimpute.denoiser._posterior import GeneParameters, apply_posterior
from skimpute.denoiser._uncertainty import (
    DENOISER_LAYERS,
    Posterior,
    PosteriorFormat,
    compute_corrected_correlation,
    needs_uncertainty,
    sum_gene_moments,
)
