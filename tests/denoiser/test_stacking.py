"""The stacking denoiser."""

import math

import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from scipy.optimize import minimize
from scipy.stats import gamma, poisson
from sklearn.preprocessing import FunctionTransformer

from skimpute import BlockAutoencoder, StackingDenoiser
from skimpute.base import BaseCandidate
from skimpute.components.candidates import PoissonLowRank
from skimpute.datasets import make_counts
from skimpute.denoiser._dispersion import SHAPES, compute_log_likelihood
from skimpute.denoiser._mixing import fit_weights
from skimpute.denoiser._posterior import _compute_probability
from skimpute.metrics import cell_correlation, false_pairs, kmeans_ari, molecule_gain
from skimpute.model_selection import split_molecules
from skimpute.utils import to_csr
from tests.helpers import (
    SEEDS,
    assert_close,
    compute_log_fold_change,
    load_reference_dataset,
    make_rare_population,
    make_small_counts,
    to_array,
)

#: 95% of the gains of release 0.1, which had no negative controls, for one seed of each set.
FLOORS = {
    "pbmc3k": 196,
    "worm_neuron": 948,
    "mouse_bladder_2100": 242,
    "kang_ifnb": 343,
    "pbmc4k_top2000": 311,
}
X, _ = make_small_counts(400)


@pytest.mark.parametrize("name", FLOORS)
@pytest.mark.slow
def test_molecule_gain_on_real_data(name):
    kept, held = split_molecules(load_reference_dataset(name, 10)[0], random_state=0)
    assert (
        molecule_gain(kept, held, StackingDenoiser(random_state=0).fit_transform(kept))
        >= FLOORS[name]
    )


@pytest.mark.slow
def test_clustering_improves_where_types_are_faint():
    counts, labels = load_reference_dataset("kang_ifnb")
    out = StackingDenoiser(random_state=0).fit_transform(counts)
    assert kmeans_ari(out, labels) >= kmeans_ari(counts, labels) + 0.08


@pytest.mark.slow
def test_new_cells_gain_nearly_as_much_as_fitted_ones():
    kept, held = split_molecules(load_reference_dataset("pbmc3k", 10)[0], random_state=0)
    inside, outside = (
        molecule_gain(
            kept[::2], held[::2], StackingDenoiser(random_state=0).fit(fitted).transform(kept[::2])
        )
        for fitted in (kept[::2], kept[1::2])
    )
    assert outside >= 0.9 * inside


class NearestCell(BaseCandidate):
    n_neighbors = 3

    def learn(self, cells, weight, genes):
        self.fractions_ = to_array(cells.counts)[:, genes] / cells.totals[:, None]
        return self

    def shares(self, cells):
        return self.fractions_[cells.neighbors].mean(axis=1)


def test_cell_is_not_its_own_neighbour():
    denoiser = StackingDenoiser(candidates={"nearest": NearestCell()}, random_state=0)
    part = denoiser.fit(sp.vstack([X, X])).model_.parts[0]
    neighbors = part.mixture.build_cell_features(to_csr(X), part.genes).neighbors
    assert neighbors.shape == (400, 3)
    assert (neighbors % 400 != np.arange(400)[:, None]).all()


def test_learn_of_a_subclass_is_called():
    class Counted(PoissonLowRank):
        def learn(self, cells, weight, genes):
            self.n_calls_ = getattr(self, "n_calls_", 0) + 1
            return super().learn(cells, weight, genes)

    denoiser = StackingDenoiser(candidates={"first": PoissonLowRank(), "own": Counted()}).fit(X)
    assert denoiser.candidates_["own"].n_calls_ == 2


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.slow
def test_no_false_pairs_within_two_separate_groups(seed):
    rng = np.random.default_rng(seed)
    means = rng.lognormal(-1, 1.3, 2000) * np.exp(
        rng.normal(0, 1, (2, 2000)) * (rng.random((2, 2000)) < 0.2)
    )
    groups = np.arange(1500) % 2
    counts = rng.poisson(
        means[groups] * rng.lognormal(0, 0.3, (1500, 1)) * rng.gamma(10, 0.1, (1500, 2000))
    )
    denoiser = StackingDenoiser(random_state=seed)
    out = denoiser.fit_transform(counts)
    assert denoiser.gain_ > 10
    assert max(false_pairs(counts[groups == g], out[groups == g]) for g in (0, 1)) <= 0.01


@pytest.mark.parametrize(("seed", "n_groups"), [(0, 4), (1, 1), (2, 8)])
@pytest.mark.slow
def test_one_percent_of_the_cells_keep_their_markers(seed, n_groups):
    counts, rare, markers = make_rare_population(3000, 0.01, n_groups=n_groups, seed=seed)
    out = StackingDenoiser(random_state=seed).fit_transform(counts)
    assert compute_log_fold_change(out, rare, markers) >= 0.8 * compute_log_fold_change(
        counts, rare, markers
    )


def test_verdict_reports_no_gain():
    denoiser = StackingDenoiser(random_state=0).fit(
        make_counts(setting="unstructured", random_state=0).counts
    )
    assert denoiser.gain_ == 0
    assert denoiser.verdict_.startswith("No gain")
    assert [name for name, weight in denoiser.weights_.items() if weight.any()] == ["pooled"]


@pytest.mark.parametrize("name", ["darmanis", "ting"])
@pytest.mark.slow
def test_read_counts_are_unharmed_and_claim_no_gain(name):
    counts, labels = load_reference_dataset(name)
    denoiser = StackingDenoiser(random_state=0)
    out = denoiser.fit_transform(counts)
    assert np.isnan(denoiser.gain_)
    assert "do not look like UMI" in denoiser.verdict_
    assert cell_correlation(counts, out) > 0.99
    assert kmeans_ari(out, labels) > kmeans_ari(counts, labels) - 0.05


def test_gain_lies_in_the_genes_that_differ():
    counts, _, markers = make_rare_population(2000, 0.1)
    denoiser = StackingDenoiser(random_state=0).fit(counts)
    assert denoiser.gene_gain_[markers].mean() > 2 * denoiser.gain_ > 0


def test_chosen_genes_have_the_same_values_and_their_names():
    frame = pd.DataFrame(to_array(X)).add_prefix("g").assign(g5=0)
    complete = StackingDenoiser(random_state=0).fit_transform(frame)
    subset_counts = (
        StackingDenoiser(["g9", 5, "g2"], random_state=0)
        .set_output(transform="pandas")
        .fit_transform(frame)
    )
    assert list(subset_counts) == ["g9", "g5", "g2"]
    assert_close(subset_counts, complete[:, [9, 5, 2]])


def test_fractions_are_rounded_for_the_split_only():
    denoiser = StackingDenoiser(random_state=0)
    assert denoiser.fit_transform(X * 0.7).sum() == pytest.approx(0.7 * X.sum(), rel=0.02)


@pytest.mark.slow
def test_added_smoother_receives_weight_only_if_it_is_good():
    candidates = {
        "autoencoder": BlockAutoencoder(),
        "scrambled": FunctionTransformer(lambda logs: logs[:, ::-1]),
    }
    denoiser = StackingDenoiser(candidates=candidates, random_state=0)
    denoiser.set_params(autoencoder__max_epochs=20).fit(
        load_reference_dataset("pbmc4k_top2000")[0][:1000]
    )
    weights = {name: np.median(weight) for name, weight in denoiser.weights_.items()}
    assert weights["autoencoder"] > 0.05 > weights["scrambled"]


def test_mixing_weights_maximise_the_poisson_likelihood():
    rng = np.random.default_rng(0)
    rates = rng.gamma(0.5, 2, (3, 20_000)).astype(np.float32)
    counts = rng.poisson([0.2, 0.7, 0.1] @ rates).astype(np.float32)
    actual = fit_weights(rates, counts, np.zeros(20_000, int), rates.sum(axis=1, keepdims=True))
    best = minimize(
        lambda w: -poisson.logpmf(counts, w @ rates).sum(), [0.3] * 3, bounds=[(1e-3, 2)] * 3
    )
    np.testing.assert_allclose(actual[:, 0], best.x, atol=2e-3)


@pytest.mark.parametrize("count", [2, 7, 16, 17, 400, 1.6, 30.5])
@pytest.mark.parametrize(("mean", "shape"), [(0.01, 0.1), (3.0, 32.0), (150.0, 2.0)])
def test_outlier_probability_is_the_gamma_poisson_integral(count, mean, shape):
    rates = np.geomspace(1e-9, 1e4, 200_001)
    log_poisson = count * np.log(rates) - rates - math.lgamma(count + 1)
    densities = np.exp(log_poisson + gamma.logpdf(rates, shape, scale=mean / shape))
    actual = _compute_probability(float(count), mean, shape)
    assert actual == pytest.approx(np.trapezoid(densities, rates), rel=1e-5, abs=1e-300)


def test_likelihood_after_the_gamma_update():
    rng = np.random.default_rng(0)
    prior = rng.gamma(1, 1, (30, 4)).astype(np.float32)
    counts, held = rng.poisson(prior), rng.poisson(prior / 4)
    out = compute_log_likelihood(prior, counts.astype(np.float32), to_csr(held), 0.25)
    expected = np.array(
        [poisson.logpmf(held, 0.25 * (a + counts) / (a / prior + 1)).sum(0) for a in SHAPES]
    )
    np.testing.assert_allclose(out - out[0], expected - expected[0], atol=1e-3)


def test_candidates_with_different_seeds_get_different_factors():
    candidates = {name: PoissonLowRank(8, random_state=seed) for seed, name in enumerate("ab")}
    fitted = StackingDenoiser(candidates=candidates, random_state=0).fit(X).candidates_
    assert not np.allclose(fitted["a"].programmes_[:, :5], fitted["b"].programmes_[:, :5])
