"""One verdict on leaks, and the same information for every setting of a search."""

import anndata
import numpy as np
import pytest
from scipy.stats import ttest_rel
from sklearn.exceptions import UndefinedMetricWarning

from skimpute import StackingDenoiser
from skimpute.analysis import audit_groups, correlate_genes
from skimpute.datasets import make_counts
from skimpute.metrics import GroupLevels, molecule_scorer, pair_leak, pair_leak_scorer
from skimpute.model_selection import ConstantFiller, select_within_standard_error

LABELS = np.repeat([0, 1, 2], 60)
MEANS = np.column_stack([2.0 * (LABELS[:, None] == np.arange(30) % 3), np.ones((180, 50))])
X = np.random.default_rng(0).poisson(MEANS).astype(np.float32)


def test_audit_scorer_and_measure_agree():
    adata = anndata.AnnData(X, {"type": LABELS}, layers={"imputed": np.where(X == 0, 1, X)})
    table = audit_groups(adata, "type")
    assert table.attrs["pair_leak"] == pair_leak(X, adata.layers["imputed"], LABELS) == 1
    assert pair_leak_scorer(ConstantFiller(), X, LABELS) == -1
    assert (table["finding"] == "leak").sum() == 60


def test_one_molecule_in_a_group_is_no_leak():
    counts = np.random.default_rng(0).poisson(MEANS / 4).astype(np.float32)
    imputed = counts.copy()
    imputed[60, 0] = 5
    assert pair_leak(counts, imputed, LABELS) == 0


def test_pvalues_are_those_of_a_paired_t_test():
    raw, imputed = np.random.default_rng(0).random((2, 40, 5))
    sums = [
        term.sum(axis=0)[None] for term in GroupLevels.compute_terms(raw, imputed, np.full(40, 1e9))
    ]
    np.testing.assert_allclose(
        GroupLevels.from_sums(sums, np.array([40])).pvalues[0], ttest_rel(raw, imputed).pvalue
    )


def test_too_few_pairs_are_no_pass():
    with pytest.warns(UndefinedMetricWarning, match="cannot be judged"):
        assert np.isnan(pair_leak_scorer(ConstantFiller(), X[:, 30:], LABELS))


def test_audit_checks_the_calls():
    calls = X > 0
    calls[60:120, 0], calls[:60, 30] = True, False
    adata = anndata.AnnData(X, {"type": LABELS}, layers={"imputed": X, "imputed_detected": calls})
    assert audit_groups(adata, "type")[["gene", "group", "finding"]].to_numpy().tolist() == [
        ["30", 0, "counted but not called"],
        ["0", 1, "calls without molecules"],
    ]


def test_gene_without_molecules_has_no_correlation():
    table = correlate_genes(anndata.AnnData(X, {"type": LABELS}), ["0", "40"], groupby="type")
    assert np.isfinite(table.loc[0]).all(axis=None)
    assert np.isnan(table.loc[1].loc["0", "40"])


def test_training_cells_do_not_change_a_score():
    counts = make_counts(400, 300, 3, setting="umi", random_state=0).counts
    fitted = StackingDenoiser(random_state=0).fit(counts[100:])
    assert molecule_scorer(fitted, counts[:100]) == molecule_scorer(
        StackingDenoiser(random_state=0), counts[:100]
    )


def test_pick_names_the_setting_that_a_control_removed():
    results = {
        "params": ["none", "strong"],
        "split0_test_score": [1, 2],
        "split0_test_leak": [0, -0.3],
    }
    with pytest.warns(UserWarning, match="strong has the best score, but leak=-0.3.*setting none"):
        assert select_within_standard_error(results, min_scores={"leak": -0.03}) == 0
