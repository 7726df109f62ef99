"""The choice of candidate weights and gamma shapes by held-out molecules."""

from functools import partial
from typing import NamedTuple

import numpy as np
import scipy.sparse as sp

from skimpute.base import BaseCandidate, CellFeatures
from skimpute.imputers._groups import iter_group_chunks
from skimpute.imputers.stacking._dispersion import (
    SHAPES,
    compute_log_likelihood,
    shrink_shapes,
    stratify_genes,
)
from skimpute.imputers.stacking._mixture import Mixture, Shares, get_step_size, prepare_shares
from skimpute.utils import (
    CSR,
    Array,
    RowTerm,
    compile_kernel,
    compute_gene_moments,
    compute_in_threads,
    compute_row_totals,
    encode_one_hot,
    map_in_threads,
    safe_divide,
    take_entries,
    to_dense,
)

#: What a richer tier must gain per held-out molecule, in nats: one millinat.
_TIER_MARGIN = 1e-3
#: Tiers use the first candidate, the first two, or all.
_N_TIERS = 3
#: The weights change by less than 1% per round after this many.
_N_EM_ROUNDS = 40


class Mixing(NamedTuple):
    """Weights and shapes for three nested tiers of candidates, and each group's tier.

    Tier 0 is the pooled profile. Tier 1 adds the group's profile, and tier 2 all other
    candidates. A group gets a higher tier only if its held-out molecules gain by it, so a
    uniform group gets no structure.
    """

    #: Shape (n_tiers, n_candidates, n_genes).
    weights: Array
    #: Shape (n_tiers, n_genes).
    shapes: Array
    #: Shape (n_groups,).
    tiers: Array
    #: Each gene's held-out log-likelihood over that of tier 0, in nats.
    gene_gains: Array


class _Step(NamedTuple):
    """Some validation cells of one group."""

    cells: CellFeatures
    held_out: CSR
    shares: list[Shares]
    #: By candidate: the fractions at the entries of ``held_out``, and each gene's expected count.
    values: Array
    exposure: Array


def _predict_candidates(
    candidates: list[BaseCandidate], cells: CellFeatures, held_out: CSR
) -> _Step:
    shares = [prepare_shares(candidate, cells) for candidate in candidates]
    values, exposure = [], []
    # Dense estimates are recomputed later, which is faster than committing memory for them all.
    for term in shares:
        fractions = term.evaluate() if isinstance(term, RowTerm) else to_dense(term(slice(None)))
        values.append(take_entries(fractions, held_out))
        exposure.append(to_dense(cells.totals) @ fractions)
    return _Step(cells, held_out, shares, np.array(values), np.array(exposure, float))


def _evaluate_tiers(weights: Array, odds: float, step: _Step) -> Array:
    """Return the held-out log-likelihood by tier, shape and gene."""
    counts, likelihood = to_dense(step.cells.counts), []
    for tier_weights in weights:
        shares = [pair for pair in zip(step.shares, tier_weights, strict=True) if pair[1].any()]
        prior = Mixture(shares, step.cells.totals).predict()
        likelihood.append(compute_log_likelihood(prior, counts, step.held_out, odds))
    return np.array(likelihood)


def fit_mixing(
    candidates: list[BaseCandidate],
    cells: CellFeatures,
    rows: Array,
    held_out: CSR,
    odds: float,
    n_groups: int,
) -> Mixing:
    """Fit the `Mixing` to ``held_out``, ``odds`` times the molecules of some ``rows``."""
    n_genes = held_out.shape[1]
    steps = compute_in_threads(
        lambda step: _predict_candidates(candidates, cells.take(rows[step]), held_out[step]),
        iter_group_chunks(cells.groups[rows], get_step_size(n_genes)),
    )
    entries = sp.vstack([step.held_out for step in steps], format="csr")
    exposure = np.sum([step.exposure for step in steps], axis=0)
    _, mean, variance = compute_gene_moments(cells.counts[rows])
    strata = stratify_genes(exposure[0], safe_divide(variance, mean), entries.sum())
    members = encode_one_hot(strata, strata.max() + 1)
    sizes, values = (1, 2, len(candidates)), np.hstack([step.values for step in steps])
    weights = np.zeros((_N_TIERS, *exposure.shape), np.float32)
    weights[0, 0] = 1

    def fit_tier(size: int) -> Array:
        return fit_weights(
            values[:size], entries.data, strata[entries.indices], odds * exposure[:size] @ members
        )

    for tier, fitted in enumerate(compute_in_threads(fit_tier, sizes[1:]), 1):
        weights[tier, : len(fitted)] = fitted[:, strata]
    likelihood = np.zeros((n_groups, _N_TIERS, len(SHAPES), n_genes))
    results = map_in_threads(partial(_evaluate_tiers, weights, odds), steps, None)
    for step, result in zip(steps, results, strict=True):
        likelihood[step.cells.groups[0]] += result
    overall = likelihood.sum(axis=0)
    shapes = np.array(compute_in_threads(partial(shrink_shapes, strata=strata), overall))
    # Tiers are compared at one shape per stratum, since per-gene shapes overfit these molecules.
    best = (overall @ members).argmax(axis=1)[:, strata]
    gains = np.take_along_axis(likelihood, best[None, :, None, :], axis=2)[:, :, 0]
    gains = gains - gains[:, :1]
    # Each weight was fitted to the same molecules, which gains about one nat by chance.
    molecules = np.bincount(cells.groups[rows], compute_row_totals(held_out), n_groups)
    n_weights = np.array([0, *sizes[1:]]) * members.shape[1]
    complexity_penalty = _TIER_MARGIN * np.arange(_N_TIERS) + safe_divide(
        n_weights, molecules.sum()
    )
    tiers = (gains.sum(axis=2) - np.outer(molecules, complexity_penalty)).argmax(axis=1)
    tiers[molecules == 0] = tiers.max()
    return Mixing(weights, to_dense(shapes), tiers, gains[np.arange(n_groups), tiers].sum(axis=0))


@compile_kernel(error_model="numpy", fastmath=True)
def _fit_stratum(fractions: Array, counts: Array, exposure: Array) -> Array:
    weights, ratios = np.full(len(fractions), 1 / len(fractions)), np.empty_like(counts)
    for _ in range(_N_EM_ROUNDS):
        ratios[:] = 1e-20
        for k in range(len(fractions)):
            weight = np.float32(weights[k])
            for entry in range(len(counts)):
                ratios[entry] += weight * fractions[k, entry]
        for entry in range(len(counts)):
            ratios[entry] = counts[entry] / ratios[entry]
        for k in range(len(fractions)):
            numerator = np.float32(0)
            for entry in range(len(counts)):
                numerator += ratios[entry] * fractions[k, entry]
            # One pseudo-molecule for the pooled profile keeps every estimate above zero.
            weights[k] = (weights[k] * numerator + (k == 0)) / (exposure[k] + 1)
    return weights


def fit_weights(values: Array, molecules: Array, strata: Array, exposure: Array) -> Array:
    """Return the candidates x strata weights of maximum Poisson likelihood, by EM."""
    order = np.argsort(strata.astype(np.int16), kind="stable")
    ends = np.cumsum(np.bincount(strata, minlength=exposure.shape[1]))

    def fit_stratum(task: tuple[Array, Array]) -> Array:
        entries, totals = task
        fractions = to_dense(values.take(entries, axis=1))
        return _fit_stratum(fractions, to_dense(molecules[entries]), totals)

    tasks = zip(np.split(order, ends[:-1]), exposure.T.copy(), strict=True)
    return np.transpose(compute_in_threads(fit_stratum, tasks))
