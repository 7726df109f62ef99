"""tsImpute's dropouts and first values."""

import numpy as np

from skimpute.components.detectors._gene_mask import GENE_MASK_FIELDS, GeneMaskDetector
from skimpute.components.detectors._zinb_em import fit_zinb
from skimpute.utils import (
    CSR,
    Array,
    Matrix,
    check_input,
    check_number,
    compute_gene_moments,
    compute_row_totals,
    register_state,
    safe_divide,
    to_dense,
)


@register_state(
    "zinb_detector",
    GENE_MASK_FIELDS
    | dict.fromkeys(["pi_", "mean_", "size_", "probability_"], "genes")
    | {"mean_total_": "", "threshold_": ""},
    non_finite=dict.fromkeys(["pi_", "mean_", "size_", "probability_", "threshold_"], np.nan),
)
class ZINBDropoutDetector(GeneMaskDetector):
    """Find dropouts with a zero-inflated negative binomial for each gene.

    Takes one group's raw counts. A gene is flagged if the probability that one of its zeros
    is a dropout reaches a low quantile of all genes' inflation.

    Parameters
    ----------
    quantile : float, default=0.2
        Higher flags fewer genes.
    augment : float, default=1.0
        Multiplies the first values.
    max_rounds : int, default=20
    tol : float, default=1.0
        A gene's EM stops when its log-likelihood moves by less. This early stop is part of
        the method: a converged fit agrees less with the authors' results.

    Attributes
    ----------
    dropout_genes_ : ndarray of bool, shape (n_genes,)
    pi_, mean_, size_ : ndarray of shape (n_genes,)
        The fit; NaN for a gene that is absent or not overdispersed, which is never flagged.
    probability_ : ndarray of shape (n_genes,)
        That a zero is a dropout.
    threshold_ : float

    Examples
    --------
    >>> X = [[40, 1], [55, 1], [0, 0], [48, 1], [0, 1], [60, 0]]
    >>> detector = ZINBDropoutDetector().fit(X)
    >>> detector.transform([[0, 0]])
    array([[ True, False]])
    """

    accepts_csr = True

    def __init__(
        self, quantile: float = 0.2, *, augment: float = 1.0, max_rounds: int = 20, tol: float = 1.0
    ) -> None:
        self.quantile = quantile
        self.augment = augment
        self.max_rounds = max_rounds
        self.tol = tol

    def check_parameters(self) -> None:
        check_number("quantile", self.quantile, 0, 1, integer=False)
        check_number("augment", self.augment, 0, 1e3, integer=False)
        check_number("max_rounds", self.max_rounds, 1)
        check_number("tol", self.tol, 0, integer=False)

    def _flag_genes(self, X: CSR) -> Array:
        self.pi_, self.mean_, self.size_ = fit_zinb(X, self.max_rounds, self.tol)
        self.mean_total_ = float(compute_row_totals(X).mean())
        fitted = np.isfinite(self.pi_)
        zero_fraction = 1 - compute_gene_moments(X).detected / X.shape[0]
        # A zero in a new cell, of a gene that no fitted cell lacked, is surely a dropout.
        self.probability_ = np.where(
            fitted & (zero_fraction == 0), 1, safe_divide(self.pi_, zero_fraction)
        )
        self.threshold_ = float(np.quantile(self.pi_[fitted], self.quantile)) if fitted.any() else 1
        return np.asarray(fitted & (self.probability_ >= self.threshold_))

    def first_values(self, X: Matrix) -> Array:
        """Return the counts ``X``, dense, with each dropout at its expected value."""
        counts = to_dense(check_input(self, X, reset=False))
        expected = np.where(self.dropout_genes_, self.probability_ * self.mean_, 0)
        depth = self.augment * safe_divide(compute_row_totals(counts), self.mean_total_)
        values = depth.astype(np.float32)[:, None] * expected.astype(np.float32)
        values *= counts == 0
        values += counts
        return np.asarray(values)
