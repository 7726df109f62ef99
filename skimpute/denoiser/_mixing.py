"""The choice of candidate weights and gamma shapes by held-out molecules."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from sklearn.utils import gen_batches

from skimpute.base import BaseCandidate
from skimpute.denoiser._dispersion import compute_log_likelihood, shrink_shapes, stratify_genes
from skimpute.utils import (
    CSR,
    Array,
    CellFeatures,
    call_candidate,
    check_output_array,
    compile_kernel,
    compute_gene_moments,
    encode_one_hot,
    map_in_threads,
    safe_divide,
    slice_rows,
    take_entries,
    to_dense,
)

#: What the mixture must gain over the pooled profile per held-out molecule, in nats.
_MIN_GAIN = 1e-3
_MAX_NEWTON_STEPS = 20
#: Dense entries whose working arrays fit in the processor's cache, and the fewest rows per call.
_STEP_ENTRIES, _MIN_STEP_ROWS = 2**21, 32


class Mixing(NamedTuple):
    """The candidates' weights and the gamma shapes, by gene."""

    #: Shape (n_candidates, n_genes). Without a gain, the pooled profile has all the weight.
    weights: Array
    shapes: Array
    #: Each gene's held-out log-likelihood over that of the pooled profile, per molecule of all.
    gains: Array


def get_step_size(n_genes: int) -> int:
    """Return the number of rows to process at once."""
    return max(_STEP_ENTRIES // max(n_genes, 1), _MIN_STEP_ROWS)


@compile_kernel(fastmath={"contract"})
def _add_weighted(out: Array, fractions: Array, totals: Array, weights: Array) -> None:
    for i in range(len(out)):
        for j in range(len(weights)):
            out[i, j] += fractions[i, j] * weights[j] * totals[i]


def mix_candidates(
    candidates: Iterable[BaseCandidate], weights: Array, cells: CellFeatures
) -> Array:
    """Return the cells' totals times the candidates' fractions, with ``weights`` by gene."""
    expected = np.zeros((len(cells.totals), weights.shape[1]), np.float32)
    for candidate, weight in zip(candidates, weights, strict=True):
        if weight.any():
            if (fractions := to_dense(candidate.shares(cells))).shape != expected.shape:
                check_output_array(candidate, "shares", fractions, expected.shape)
            _add_weighted(expected, fractions, to_dense(cells.totals), weight.copy())
    return expected


def fit_mixing(
    candidates: list[BaseCandidate], cells: CellFeatures, held_out: CSR, odds: float
) -> Mixing:
    """Fit to ``held_out``, ``odds`` times the molecules of ``cells``. Candidate 0 is pooled."""
    n_genes = held_out.shape[1]
    steps = list(gen_batches(held_out.shape[0], get_step_size(n_genes)))

    def predict_entries(rows: slice) -> tuple[Array, Array]:
        """Return each candidate's fractions at the held-out entries, and its expected sums."""
        step, values, sums = cells.take(rows), [], []
        # The estimates are recomputed later, which is faster than committing memory for them all.
        for candidate in candidates:
            fractions = call_candidate(candidate, step, n_genes)
            values.append(take_entries(fractions, slice_rows(held_out, rows)))
            sums.append(to_dense(step.totals) @ fractions)
        return np.array(values), np.array(sums, float)

    values, sums = zip(*map_in_threads(predict_entries, steps), strict=True)
    exposure, (_, mean, variance) = odds * np.sum(sums, axis=0), compute_gene_moments(cells.counts)
    strata = stratify_genes(exposure[0], safe_divide(variance, mean), n_molecules := held_out.sum())
    members = encode_one_hot(strata, strata.max() + 1)
    weights = np.zeros((2, *exposure.shape), np.float32)
    weights[0, 0] = 1
    weights[1] = fit_weights(
        np.hstack(values), held_out.data, strata[held_out.indices], exposure @ members
    )[:, strata]

    def evaluate_rows(rows: slice) -> Array:
        step = cells.take(rows)
        priors, counts = (
            (mix_candidates(candidates, option, step) for option in weights),
            to_dense(step.counts),
        )
        return np.array(
            [
                compute_log_likelihood(prior, counts, slice_rows(held_out, rows), odds)
                for prior in priors
            ],
            float,
        )

    likelihood = np.sum(list(map_in_threads(evaluate_rows, steps)), axis=0)
    # The two are compared at one shape per stratum, since per-gene shapes overfit these molecules.
    best = (likelihood @ members).argmax(axis=1)[:, strata]
    pooled, mixed = np.take_along_axis(likelihood, best[:, None], axis=1)[:, 0]
    # Each weight was fitted to the same molecules, which gains half a nat by chance.
    chance = len(candidates) * members.shape[1] / 2
    has_gain = (mixed - pooled).sum() > _MIN_GAIN * n_molecules + chance
    shapes = to_dense(shrink_shapes(likelihood[int(has_gain)], strata))
    return Mixing(
        weights[int(has_gain)], shapes, has_gain * safe_divide(mixed - pooled, n_molecules)
    )


def _fit_stratum(fractions: Array, counts: Array, exposure: Array) -> Array:
    # Pseudo-molecules keep each weight, and so every estimate, above zero.
    prior, weights = np.full(len(fractions), 0.5), np.full(len(fractions), 1 / len(fractions))
    exposure, roots = exposure + prior.sum(), np.sqrt(counts)
    for _ in range(_MAX_NEWTON_STEPS):
        ratios = fractions * (roots / (weights @ fractions + 1e-20))
        gradient = ratios @ roots - exposure + prior / weights
        step = np.linalg.solve(ratios @ ratios.T + np.diag(prior / weights**2), gradient)
        # No weight falls below a quarter of its value in one step.
        weights = weights + step / max((-step / weights).max() / 0.75, 1)
        if gradient @ step < 0.1:
            break
    return weights


def fit_weights(values: Array, molecules: Array, strata: Array, exposure: Array) -> Array:
    """Return the candidates x strata weights of maximum Poisson likelihood.

    Similar candidates make EM stall near equal weights, so this is Newton's method.
    """
    order = np.argsort(strata.astype(np.int16), kind="stable")
    entries = np.split(order, np.cumsum(np.bincount(strata, minlength=exposure.shape[1]))[:-1])

    def fit_stratum(stratum: int) -> Array:
        fractions = values.take(entries[stratum], axis=1).astype(float)
        return _fit_stratum(fractions, molecules[entries[stratum]], exposure[:, stratum])

    return np.transpose(list(map_in_threads(fit_stratum, range(len(entries)))))
