"""CPARI's rule for dropouts."""

import numpy as np

from skimpute.components.detectors._gene_mask import GENE_MASK_FIELDS, GeneMaskDetector
from skimpute.preprocessing import log_normalize
from skimpute.utils import (
    CSR,
    Array,
    check_number,
    compute_gene_moments,
    register_state,
    safe_divide,
)


@register_state(
    "median_detector",
    GENE_MASK_FIELDS | {"zero_share_": "genes", "variation_": "genes"},
    non_finite={"variation_": np.nan},
)
class MedianDropoutDetector(GeneMaskDetector):
    """Call the zeros of a group's steadily expressed genes dropouts.

    Takes one group's raw counts. A gene is flagged if both its fraction of zeros and the
    coefficient of variation of its log-normalised values are at or below the median gene's.

    Parameters
    ----------
    quantile : float, default=0.5
        Replaces the median; higher flags more genes.

    Attributes
    ----------
    dropout_genes_ : ndarray of bool, shape (n_genes,)
    zero_share_, variation_ : ndarray of shape (n_genes,)
        The variation is NaN for a gene that the group lacks; such genes are never flagged,
        and do not count towards the medians.

    Notes
    -----
    This is the rule of the authors' program. The paper's words ask for a high fraction of zeros
    with low variation, which hardly any gene has.

    Examples
    --------
    >>> X = [[5, 0, 0], [6, 0, 1], [0, 3, 0], [7, 0, 0]]
    >>> MedianDropoutDetector(quantile=0.3).fit(X).dropout_genes_
    array([ True, False, False])
    """

    accepts_csr = True

    def __init__(self, quantile: float = 0.5) -> None:
        self.quantile = quantile

    def check_parameters(self) -> None:
        check_number("quantile", self.quantile, 0, 1, integer=False)

    def _flag_genes(self, X: CSR) -> Array:
        detected, mean, variance = compute_gene_moments(log_normalize(X, 1e4))
        is_detected = detected > 0
        self.zero_share_ = 1 - detected / X.shape[0]
        self.variation_ = np.where(is_detected, safe_divide(np.sqrt(variance), mean), np.nan)
        flagged = is_detected.copy()
        if is_detected.any():
            for measure in (self.zero_share_, self.variation_):
                flagged &= measure <= np.quantile(measure[is_detected], self.quantile)
        return flagged
