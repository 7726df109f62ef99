"""How near the truth the two published methods come, and what they do to real UMI data."""

import numpy as np
import pandas as pd
import pytest

from skimpute import CPARIImputer, TsImputer
from skimpute.datasets import make_counts
from skimpute.metrics import cell_correlation, dropout_f1, gene_correlation, kmeans_ari
from tests.helpers import (
    ESTIMATOR_CLASSES,
    SEEDS,
    compute_log_fold_change,
    load_reference_dataset,
    make_rare_population,
)


@pytest.mark.parametrize(("mid", "per_gene"), [(3, 0.50), (4, 0.45), (5, 0.38)])
@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.slow
def test_tsimpute_simulation(mid, per_gene, seed):
    X, truth, _ = make_counts(dropout_mid=mid, random_state=seed)
    imputed = TsImputer(random_state=seed).fit_transform(X)
    assert gene_correlation(truth, imputed) >= per_gene
    assert cell_correlation(truth, imputed) >= 0.92


@pytest.mark.parametrize(
    ("rate", "per_gene", "per_cell", "n_blocks"),
    [(0.3, 0.70, 0.95, 3), (0.5, 0.54, 0.88, 2), (0.8, 0.27, 0.65, 1)],
)
@pytest.mark.slow
def test_cpari_simulation(rate, per_gene, per_cell, n_blocks):
    f1 = []
    for seed in SEEDS:
        X, truth, groups = make_counts(
            3000, 1500, 3, setting="uniform", dropout_rate=rate, random_state=seed
        )
        imputer = CPARIImputer(random_state=seed)
        imputed = imputer.fit_transform(X)
        assert gene_correlation(truth, imputed) >= per_gene
        assert cell_correlation(truth, imputed) >= per_cell
        assert imputer.dropout_rates_[0] == pytest.approx(rate, abs=0.03)
        assert imputer.labels_.max() + 1 == n_blocks
        # No block cuts across a group. At 50% dropout two groups share one, as the third singular
        # value is below the paper's threshold; with three blocks the ARI would be only 0.7.
        table = pd.crosstab(groups, imputer.labels_, normalize="index")
        assert table.max(axis=1).min() >= (0.85 if rate == 0.5 else 0.96)
        f1.append(dropout_f1(truth, X, imputed))
    assert np.mean(f1) >= 0.82


def test_papers_loss_is_available_and_recovers_less():
    X, truth, _ = make_counts(600, 500, 3, setting="uniform", random_state=0)
    paper, masked, ours = (
        gene_correlation(truth, CPARIImputer(discount=discount, random_state=0).fit_transform(X))
        for discount in (0, 1, "auto")
    )
    assert gene_correlation(truth, X) < paper < min(masked, ours) - 0.05


@pytest.mark.slow
@pytest.mark.parametrize("name", ["worm_neuron", "pbmc3k", "pbmc4k_top2000", "mouse_bladder_2100"])
def test_cpari_does_no_harm_to_umi_data(name):
    """One k-means run can end in a local optimum that is 0.04 lower, so 15 runs are averaged."""
    X, labels = load_reference_dataset(name)
    scores = []
    for seed in SEEDS:
        imputed = CPARIImputer(random_state=seed).fit_transform(X)
        scores.append(kmeans_ari(imputed, labels, n_seeds=5))
        assert 1 < imputed.sum() / X.sum() <= 1.25
    before = kmeans_ari(X, labels, n_seeds=5)
    assert np.mean(scores) >= (1.05 * before if name == "worm_neuron" else before - 0.02)


@pytest.mark.parametrize("estimator_class", ESTIMATOR_CLASSES)
@pytest.mark.slow
def test_rare_population_survives_sampling(estimator_class):
    X, rare, markers = make_rare_population(20_000, 0.002, n_genes=500)
    estimator = estimator_class(max_cells=1500, random_state=0)
    out = estimator.fit_transform(X)
    assert rare[estimator.sample_indices_].sum() >= 15
    # tsImpute raises the zeros of any overdispersed gene, these markers' background included.
    kept = 0.6 if estimator_class is TsImputer else 0.8
    assert compute_log_fold_change(out, rare, markers) >= kept * compute_log_fold_change(
        X, rare, markers
    )
