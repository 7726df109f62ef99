"""Splatter's gamma-Poisson model, with dropout on top."""

from typing import Literal, NamedTuple

import numpy as np
import scipy.sparse as sp
from scipy.special import expit
from sklearn.utils import gen_batches

from skimpute.utils import CSR, Array, Seed, check_number, make_rng, to_csr

_SETTINGS = ("logistic", "uniform", "umi", "unstructured")


class SimulatedCounts(NamedTuple):
    """What `make_counts` returns.

    Attributes
    ----------
    counts : CSR matrix of shape (n_cells, n_genes)
        What an experiment would observe.
    truth : CSR matrix of shape (n_cells, n_genes)
        The counts before dropout. For ``"umi"`` and ``"unstructured"``, which have no
        dropout, the expected counts before sampling; every entry is then stored.
    groups : ndarray of shape (n_cells,)
        Each cell's group.

    Examples
    --------
    >>> make_counts(20, 50, random_state=0).groups.shape
    (20,)
    """

    counts: CSR
    truth: CSR
    groups: Array


def make_counts(
    n_cells: int = 500,
    n_genes: int = 2000,
    n_groups: int = 5,
    *,
    setting: Literal["logistic", "uniform", "umi", "unstructured"] = "logistic",
    dropout_mid: float = 3.0,
    dropout_shape: float = -0.5,
    dropout_rate: float = 0.5,
    depth: float | None = None,
    depth_spread: float | None = None,
    de_share: float = 0.1,
    de_strength: float | None = None,
    group_shares: list[float] | None = None,
    random_state: Seed = None,
) -> SimulatedCounts:
    """Simulate single-cell counts together with their truth.

    Parameters
    ----------
    n_cells, n_genes, n_groups : int, default=500, 2000, 5
        The defaults are those of the tsImpute paper.
    setting : {"logistic", "uniform", "umi", "unstructured"}, default="logistic"
        ``"logistic"``: deep counts, of which the low ones drop out most (tsImpute's scheme).
        ``"uniform"``: deep counts, all equally likely to drop out (CPARI's).
        ``"umi"``: shallow counts, whose zeros come from sampling alone.
        ``"unstructured"``: one group of independent negative binomial genes of size 10,
        with means from lognormal(-1, 1.3).
    dropout_mid, dropout_shape : float, default=3, -0.5
        A logistic entry drops out with probability ``expit(shape * (ln(mean) - mid))``.
    dropout_rate : float, default=0.5
        The probability of uniform dropout.
    depth : float, optional
        The median cell total: ``exp(11)`` for deep counts, and half of ``n_genes`` for UMIs.
    depth_spread : float, optional
        The deviation of log totals: 0.2 for deep counts, otherwise 0.3.
    de_share : float, default=0.1
        The fraction of genes that differ in each group.
    de_strength : float, optional
        The mean log fold change of those genes: 0.1 for deep counts, 1 for UMIs.
    group_shares : list of float, optional
        Relative sizes of the groups, which are otherwise equally likely.
    random_state : int, RandomState or None, default=None

    Returns
    -------
    SimulatedCounts
        The named tuple ``(counts, truth, groups)``.

    References
    ----------
    Zappia, Phipson and Oshlack (2017). Splatter: simulation of single-cell RNA sequencing data.

    Examples
    --------
    >>> counts, truth, groups = make_counts(100, 200, 3, random_state=0)
    >>> counts.shape, bool(counts.nnz < truth.nnz)
    ((100, 200), True)
    """
    if setting not in _SETTINGS:
        raise ValueError(f"setting={setting!r} is not valid: choose from {_SETTINGS}.")
    for name, size in {"n_cells": n_cells, "n_genes": n_genes, "n_groups": n_groups}.items():
        check_number(name, size, 1)
    check_number("dropout_rate", dropout_rate, 0, 1, integer=False)
    check_number("de_share", de_share, 0, 1, integer=False)
    check_number("depth", depth, 1e-3, integer=False, optional=True)
    probabilities = np.ones(n_groups) if group_shares is None else np.asarray(group_shares, float)
    if probabilities.shape != (n_groups,) or not (probabilities > 0).all():
        raise ValueError(f"group_shares={group_shares} must be {n_groups} positive numbers.")

    rng = make_rng(random_state)
    is_deep = setting in ("logistic", "uniform")
    if setting == "unstructured":
        profiles, groups = rng.lognormal(-1, 1.3, (1, n_genes)), np.zeros(n_cells, np.int64)
        default_depth = profiles.sum()
    else:
        strength = (0.1 if is_deep else 1.0) if de_strength is None else de_strength
        profiles = _simulate_profiles(n_groups, n_genes, de_share, strength, rng)
        groups = rng.choice(n_groups, n_cells, p=probabilities / probabilities.sum())
        default_depth = np.exp(11) if is_deep else n_genes / 2
    profiles /= profiles.sum(axis=1, keepdims=True)
    spread = (0.2 if is_deep else 0.3) if depth_spread is None else depth_spread
    totals = (depth or default_depth) * rng.lognormal(0, spread, n_cells)
    gene_noise = np.sqrt(60 / rng.chisquare(60, n_genes))

    observed, truth = [], []
    for row_slice in gen_batches(n_cells, max(2**21 // n_genes, 1)):
        mean = np.maximum(profiles[groups[row_slice]] * totals[row_slice, None], 1e-12)
        dispersion = ((0.1 + 1 / np.sqrt(mean)) * gene_noise) ** 2 if is_deep else 0.1
        rate = rng.gamma(1 / dispersion, mean * dispersion)
        counts = rng.poisson(rate)
        truth.append(to_csr(counts if is_deep else rate))
        if setting == "logistic":
            dropout_probability = expit(
                dropout_shape * (np.log(np.maximum(rate, 1e-300)) - dropout_mid)
            )
            counts[rng.random(counts.shape) < dropout_probability] = 0
        elif setting == "uniform":
            counts[rng.random(counts.shape) < dropout_rate] = 0
        observed.append(to_csr(counts))
    return SimulatedCounts(sp.vstack(observed, "csr"), sp.vstack(truth, "csr"), groups)


def _simulate_profiles(
    n_groups: int, n_genes: int, de_share: float, strength: float, rng: np.random.Generator
) -> Array:
    means = rng.gamma(0.6, 1 / 0.3, n_genes)
    outliers = rng.random(n_genes) < 0.05
    means[outliers] = np.median(means) * rng.lognormal(4, 0.5, outliers.sum())
    shape = (n_groups, n_genes)
    log_fold = np.abs(rng.normal(strength, 0.4, shape)) * rng.choice([-1, 1], shape)
    return means * np.exp(log_fold * (rng.random(shape) < de_share))
