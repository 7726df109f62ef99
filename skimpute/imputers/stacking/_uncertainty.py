"""Summaries of the gamma posterior of each expected count."""

import numpy as np
from scipy.special import gammaincinv

from skimpute.imputers.stacking._model import Prior
from skimpute.imputers.stacking._posterior import apply_posterior
from skimpute.utils import Array, hash_rows, to_dense


class Posterior:
    """The posterior of the rows of one `Prior`: gamma with the shape ``prior_shape + count``.

    Attributes
    ----------
    estimate : ndarray of shape (n_rows, n_genes)
        The output of `transform`, which is the observed count where a gene is off.
    """

    def __init__(self, prior: Prior, *, with_uncertainty: bool) -> None:
        part, self.counts = prior.part, prior.counts
        parameters = part.parameters[prior.tier]
        self.prior_shape = part.uncertainty_shapes[prior.tier]
        self.estimate = self.mean = prior.expected
        if with_uncertainty:
            # An off gene's expected count is small but not zero, so its uncertainty uses the mean
            # without the off rule.
            self.mean = prior.expected.copy()
            always_on = parameters._replace(off_level=np.zeros_like(parameters.off_level))
            apply_posterior(self.mean, self.counts, always_on, rescale=part.rescale)
        apply_posterior(self.estimate, self.counts, parameters, rescale=part.rescale)

    def get_estimate(self) -> Array:
        """Return ``estimate``."""
        return self.estimate

    def compute_std(self) -> Array:
        """Return the standard deviation of each entry."""
        return np.asarray(self.mean / np.sqrt(to_dense(self.counts) + self.prior_shape))

    def compute_quantile(self, probability: float) -> Array:
        """Return one quantile of each entry, extended to include the count of an off gene."""

        def compute_ratio(shapes: Array) -> Array:
            # The inverse gamma function is slow, and shapes repeat.
            distinct, inverse = np.unique(shapes, return_inverse=True)
            return np.asarray(
                to_dense(gammaincinv(distinct.astype(float), probability) / distinct)[inverse]
            )

        quantiles, entries = self.mean * compute_ratio(self.prior_shape), self.counts.tocoo()
        ratios = compute_ratio(self.prior_shape[entries.col] + entries.data)
        quantiles[entries.row, entries.col] = self.mean[entries.row, entries.col] * ratios
        extend = np.minimum if probability < 0.5 else np.maximum
        return np.where(
            self.estimate == to_dense(self.counts), extend(quantiles, self.estimate), quantiles
        )

    def draw_sample(self, seed: int) -> Array:
        """Return one draw of each entry; an off gene keeps its observed count.

        Each row's generator is seeded by its content, so the chunk size does not matter.
        """
        counts = to_dense(self.counts)
        shapes, draws = counts + self.prior_shape, np.empty_like(counts)
        for row, row_hash in enumerate(hash_rows(self.counts)):
            np.random.default_rng([seed, int(row_hash)]).standard_gamma(
                shapes[row], dtype=np.float32, out=draws[row]
            )
        return np.where(self.estimate == counts, counts, self.estimate * draws / shapes)
