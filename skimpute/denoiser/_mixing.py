"""The choice of candidate weights and gamma shapes by held-out molecules."""

from collections.abc import Iterable
from functools import partial
from typing import NamedTuple

import numpy as np
import scipy.sparse as sp

from skimpute.base import BaseCandidate
from skimpute.denoiser._dispersion import (
    SHAPES,
    compute_log_likelihood,
    shrink_shapes,
    stratify_genes,
)
from skimpute.utils import (
    CSR,
    Array,
    CellFeatures,
    call_candidate,
    check_output_array,
    compile_kernel,
    compute_gene_moments,
    compute_row_totals,
    encode_one_hot,
    iter_group_chunks,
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
#: Dense entries whose working arrays fit in the processor's cache, and the fewest rows per call.
_STEP_ENTRIES, _MIN_STEP_ROWS = 2**21, 32


def get_step_size(n_genes: int) -> int:
    """Return the number of rows to process at once."""
    return max(_STEP_ENTRIES // max(n_genes, 1), _MIN_STEP_ROWS)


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
    #: By candidate: the fractions at the entries of ``held_out``, and each gene's expected count.
    values: Array
    exposure: Array


def _predict_candidates(
    candidates: list[BaseCandidate], cells: CellFeatures, held_out: CSR
) -> _Step:
    values, exposure = [], []
    # The estimates are recomputed later, which is faster than committing memory for them all.
    for candidate in candidates:
        fractions = call_candidate(candidate, cells, held_out.shape[1])
        values.append(take_entries(fractions, held_out))
        exposure.append(to_dense(cells.totals) @ fractions)
    return _Step(cells, held_out, np.array(values), np.array(exposure, float))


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


def _evaluate_tiers(
    candidates: list[BaseCandidate], weights: Array, odds: float, step: _Step
) -> Array:
    """Return the held-out log-likelihood by tier, shape and gene."""
    counts = to_dense(step.cells.counts)
    priors = (mix_candidates(candidates, tier_weights, step.cells) for tier_weights in weights)
    return np.array(
        [compute_log_likelihood(prior, counts, step.held_out, odds) for prior in priors]
    )


def fit_mixing(
    candidates: list[BaseCandidate],
    cells: CellFeatures,
    held_out: CSR,
    odds: float,
    n_groups: int,
) -> Mixing:
    """Fit the `Mixing` to ``held_out``, ``odds`` times the molecules of ``cells``."""
    n_genes = held_out.shape[1]
    steps = list(
        map_in_threads(
            lambda rows: _predict_candidates(candidates, cells.take(rows), held_out[rows]),
            iter_group_chunks(cells.groups, get_step_size(n_genes)),
        )
    )
    entries = sp.vstack([step.held_out for step in steps], format="csr")
    exposure = np.sum([step.exposure for step in steps], axis=0)
    _, mean, variance = compute_gene_moments(cells.counts)
    strata = stratify_genes(exposure[0], safe_divide(variance, mean), entries.sum())
    members = encode_one_hot(strata, strata.max() + 1)
    sizes, values = (1, 2, len(candidates)), np.hstack([step.values for step in steps])
    weights = np.zeros((_N_TIERS, *exposure.shape), np.float32)
    weights[0, 0] = 1

    def fit_tier(size: int) -> Array:
        return fit_weights(
            values[:size], entries.data, strata[entries.indices], odds * exposure[:size] @ members
        )

    for tier, fitted in enumerate(map_in_threads(fit_tier, sizes[1:]), 1):
        weights[tier, : len(fitted)] = fitted[:, strata]
    likelihood = np.zeros((n_groups, _N_TIERS, len(SHAPES), n_genes))
    results = map_in_threads(partial(_evaluate_tiers, candidates, weights, odds), steps)
    for step, result in zip(steps, results, strict=True):
        likelihood[step.cells.groups[0]] += result
    overall = likelihood.sum(axis=0)
    shapes = np.array(list(map_in_threads(partial(shrink_shapes, strata=strata), overall)))
    # Tiers are compared at one shape per stratum, since per-gene shapes overfit these molecules.
    best = (overall @ members).argmax(axis=1)[:, strata]
    gains = np.take_along_axis(likelihood, best[None, :, None, :], axis=2)[:, :, 0]
    gains = gains - gains[:, :1]
    # Each weight was fitted to the same molecules, which gains about one nat by chance.
    molecules = np.bincount(cells.groups, compute_row_totals(held_out), n_groups)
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
    return np.transpose(list(map_in_threads(fit_stratum, tasks)))
