"""The denoiser's evidence per gene, off genes, uncertainty and parts."""

from functools import cache

import numpy as np
import pytest
import scipy.sparse as sp
from scipy.stats import chi2

from skimpute import NoGainWarning, StackingDenoiser
from skimpute.datasets import make_counts
from skimpute.denoiser._score_test import compute_score_pvalues
from skimpute.metrics import append_null_genes, null_gene_rate, off_target_level
from skimpute.model_selection import split_molecules
from skimpute.utils import to_csr
from tests.helpers import SEEDS, assert_close, load_reference_dataset, to_array
from tests.measures import (
    ATLAS_SETS,
    UMI_SETS,
    compute_atlas_retention,
    compute_fractions,
    compute_held_out_coverage,
    compute_null_pair_rate,
    compute_truth_coverage,
)

X, TRUTH, GROUPS = make_counts(1000, 800, 4, setting="umi", depth=800, random_state=0)


@cache
def get_fitted():
    return StackingDenoiser(random_state=0).fit(X)


def test_score_test_matches_a_dense_regression():
    rng = np.random.default_rng(0)
    totals, design = rng.uniform(500, 3000, 200), rng.normal(size=(200, 3))
    counts = rng.poisson(totals[:, None] * 1e-3 * np.exp(design[:, :1] * np.linspace(0, 0.2, 6)))
    root = np.sqrt(totals)[:, None]
    residuals = (counts - totals[:, None] * counts.sum(axis=0) / totals.sum()) / root
    basis = np.linalg.qr(np.hstack([root, design * root]))[0][:, 1:]
    statistic = (
        3 * ((basis.T @ residuals) ** 2).sum(axis=0) / ((basis**2).sum(axis=1) @ residuals**2)
    )
    np.testing.assert_allclose(
        compute_score_pvalues(to_csr(counts), totals, design, [3]), chi2.sf(statistic, 3), rtol=1e-3
    )


def test_gene_without_evidence_is_affine_in_its_raw_fraction():
    counts = append_null_genes(X, 100, random_state=0)
    denoiser = StackingDenoiser(random_state=0)
    denoised = denoiser.fit_transform(counts)
    assert np.mean(denoiser.gene_qvalues_[-100:] <= 0.01) <= 0.03
    assert np.mean(denoiser.gene_qvalues_[:-100] <= 0.01) > 0.2
    raw, result = (compute_fractions(values, slice(-100, None)) for values in (counts, denoised))
    assert np.median([np.corrcoef(raw[:, j], result[:, j])[0, 1] for j in range(100)]) > 0.9999


def test_off_marker_keeps_its_zeros():
    markers = np.random.default_rng(0).poisson(3 * (GROUPS == 0)[:, None], (1000, 5))
    denoised = StackingDenoiser(random_state=0).fit_transform(sp.hstack([X, markers], format="csr"))
    assert np.mean(denoised[GROUPS != 0, -5:] == 0) > 0.9
    assert (denoised[GROUPS == 0, -5:] > 0).all()


def test_intervals_cover_the_truth_and_held_out_molecules():
    assert compute_truth_coverage(get_fitted(), X, TRUTH) == pytest.approx([0.9] * 3, abs=0.03)
    kept, held = split_molecules(X, random_state=0)
    coverage = compute_held_out_coverage(
        StackingDenoiser(random_state=0).fit(kept), kept, held, np.random.default_rng(0)
    )
    assert coverage == pytest.approx([0.9] * 3, abs=0.03)


@pytest.mark.slow
def test_draws_match_the_mean_deviation_and_interval():
    denoiser, cells = get_fitted(), X[:3]
    draws = np.array([denoiser.sample_posterior(cells, seed) for seed in range(300)])
    mean, (lower, upper) = denoiser.transform(cells), denoiser.predict_interval(cells, 0.5)
    is_on = mean != to_array(cells)
    assert np.median(draws.mean(axis=0)[is_on] / mean[is_on]) == pytest.approx(1, abs=0.01)
    assert np.median(
        draws.std(axis=0)[is_on] / denoiser.predict_std(cells)[is_on]
    ) == pytest.approx(1, abs=0.02)
    assert ((lower <= draws) & (draws <= upper))[:, is_on].mean() == pytest.approx(0.5, abs=0.01)
    assert_close(denoiser.sample_posterior(X[1:2], 0), draws[0, 1:2])


def test_corrected_correlations_beat_the_counts_and_the_mean():
    genes = np.argsort(-to_array(X).sum(axis=0))[:300:3]
    truth, raw, mean = (
        np.corrcoef(compute_fractions(values, genes).T)
        for values in (TRUTH, X, get_fitted().transform(X))
    )
    errors = [
        np.mean((values - truth) ** 2)
        for values in (get_fitted().estimate_gene_correlation(X, genes), raw, mean)
    ]
    assert errors[0] < min(errors[1:])


def test_target_sum_uses_the_total_over_all_genes():
    scaled = StackingDenoiser([7, 2], target_sum=1e4, random_state=0).fit_transform(X)
    assert_close(scaled, 1e4 * compute_fractions(get_fitted().transform(X), [7, 2]))


@pytest.mark.slow
def test_only_separate_tissues_become_parts():
    tissues = [
        make_counts(1700, 300, 3, setting="umi", depth=400, random_state=seed).counts
        for seed in SEEDS
    ]
    counts = sp.vstack(tissues, format="csr")
    denoiser = StackingDenoiser(random_state=0).fit(counts)
    assert denoiser.n_parts_ == 3
    np.testing.assert_array_equal(denoiser.predict_groups(counts), denoiser.labels_)
    assert_close(denoiser.transform(counts[::500]), denoiser.transform(counts)[::500])
    noise = make_counts(5000, 300, setting="unstructured", random_state=0).counts
    with pytest.warns(NoGainWarning):
        assert StackingDenoiser(random_state=0).fit(noise).n_parts_ == 1


@pytest.mark.slow
@pytest.mark.parametrize("name", UMI_SETS)
def test_null_genes_and_markers_in_real_data(name):
    counts, labels = load_reference_dataset(name, 3)
    counts = append_null_genes(counts, random_state=0)
    denoised = StackingDenoiser(random_state=0).fit_transform(counts)
    assert null_gene_rate(denoised, labels) <= 0.03
    assert compute_null_pair_rate(denoised) <= 0.001
    assert 0.75 <= off_target_level(counts, denoised, labels)[0] <= 1.1


@pytest.mark.slow
def test_mixed_atlas_keeps_each_tissues_gain():
    retention = list(compute_atlas_retention(dict.fromkeys(ATLAS_SETS), 0).values())
    assert min(retention) >= 0.8
    assert np.mean(retention) >= 0.9


@pytest.mark.slow
@pytest.mark.parametrize("seed", [1, 2])
def test_one_misfit_cell_does_not_make_null_genes_correlate(seed):
    counts = append_null_genes(
        load_reference_dataset("mouse_bladder_2100", 1)[0], random_state=seed
    )
    assert (
        compute_null_pair_rate(StackingDenoiser(random_state=seed).fit_transform(counts)) <= 0.002
    )
