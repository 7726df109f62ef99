"""The roles of columns, attributes of samples, and the targets of guides."""

import anndata
import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp

from skimpute import StackingDenoiser, impute
from skimpute.analysis import correlate_genes, describe_design
from skimpute.batches._targets import find_targets
from skimpute.metrics import append_null_genes
from tests.helpers import SEEDS, assert_close, make_small_counts, to_array
from tests.measures import compute_log2_fold_change, measure_named_knockdowns

X, GROUPS = make_small_counts(1200)
DONORS = np.arange(1200) % 12


def make_adata(counts=X, **columns):
    adata = anndata.AnnData(counts, pd.DataFrame(columns, np.arange(counts.shape[0]).astype(str)))
    adata.var_names = [f"G{j}X" for j in range(counts.shape[1])]
    return adata


def denoise(counts, seed=0, **columns):
    return impute(
        make_adata(counts, **columns), StackingDenoiser(random_state=seed), copy=True
    ).layers["imputed"]


def test_each_column_gets_a_role_and_a_reason():
    rng, values = np.random.default_rng(0), to_array(X)
    fractions = values[:, values.sum(axis=0).argmax()] / values.sum(axis=1)
    columns = {
        "ind": (DONORS, "sample"),
        "donor_sex": (DONORS % 2, "attribute of a sample"),
        "age": (20 + 3 * DONORS, "attribute of a sample"),
        "disease_subtype": (np.where(DONORS < 6, "a", None), "attribute of a sample"),
        "guide": (guides := rng.integers(20, size=1200), "treatment of single cells"),
        "target": (guides // 2, "treatment of single cells"),
        "treatment_phase": (rng.integers(2, size=1200), "treatment of single cells"),
        "xyz": (GROUPS, "derived from the counts"),
        "infection": (
            values[:, np.abs((values > 0).mean(axis=0) - 0.5).argmin()] > 0,
            "derived from the counts",
        ),
        "high": (fractions > np.quantile(fractions, 0.9), "derived from the counts"),
        "tertile": (pd.qcut(values.sum(axis=1), 3, labels=list("abc")), "derived from the counts"),
        "species": (["human"] * 1200, "unused"),
        "x": (rng.random(1200), "unused"),
    }
    table = describe_design(make_adata(**{name: column for name, (column, _) in columns.items()}))
    assert table["role"].to_dict() == {name: role for name, (_, role) in columns.items()}
    assert "one gene" in table.loc["infection", "reason"]
    assert "total" in table.loc["tertile", "reason"]


@pytest.mark.parametrize("name", ["disease_subtype", "treatment_phase", "leiden"])
def test_name_does_not_discard_an_effect(name):
    is_treated = np.random.default_rng(0).random(1200) < 0.5
    counts = append_null_genes(X, 30, min_mean=0.3, fold_change=1 - is_treated / 2, random_state=0)
    assert (
        compute_log2_fold_change(denoise(counts, **{name: is_treated}), is_treated, ~is_treated)
        < -0.85
    )


def test_threshold_on_a_gene_changes_nothing():
    is_positive = to_array(X)[:, np.abs(X.getnnz(axis=0) - 600).argmin()] > 0
    np.testing.assert_array_equal(denoise(X, FOS_pos=is_positive), denoise(X))


@pytest.mark.parametrize("seed", SEEDS)
def test_attributes_without_an_effect_change_nothing_where_donors_differ(seed):
    rng = np.random.default_rng(seed)
    counts = sp.csr_matrix(rng.poisson(to_array(X) * rng.lognormal(0, 0.3, (12, 240))[DONORS]))
    attributes = {f"a{k}": rng.integers(2 + k % 3, size=12)[DONORS] for k in range(10)}
    plain = denoise(counts, donor=DONORS)
    assert not np.allclose(plain, denoise(counts))
    assert_close(denoise(counts, donor=DONORS, **attributes), plain)


def test_named_and_automatic_batches_accept_the_same_columns():
    adata = make_adata(
        donor=DONORS, sex=np.take(["f", "m", None], DONORS % 3), age=20 + np.arange(1200) % 500
    )
    automatic = impute(adata, copy=True)
    named = impute(adata, batch_key=["donor", "sex", "age"], copy=True)
    np.testing.assert_array_equal(named.layers["imputed"], automatic.layers["imputed"])
    assert np.isfinite(correlate_genes(automatic, ["G1X", "G2X"])).all(axis=None)


def test_targets_are_found_in_the_usual_names():
    genes = {
        name: index for index, name in enumerate(["STAT2", "STAT1", "CD2", "CD274", "JUN", "HLA-A"])
    }
    levels = [
        "STAT2g1",
        "sgSTAT2",
        "STAT2_1",
        "sgStat2.3",
        "CD274g2",
        "JUNg1",
        "JUN1",
        "HLA-A_2",
        "NTg1",
        "JUND",
    ]
    assert find_targets(np.array(levels), genes).tolist() == [
        [0, 0],
        [1, 0],
        [2, 0],
        [3, 0],
        [4, 3],
        [5, 4],
        [6, 4],
        [7, 5],
    ]


@pytest.mark.slow
@pytest.mark.parametrize("seed", SEEDS)
def test_weak_knockdowns_are_kept_where_the_guides_name_them(seed):
    assert np.count_nonzero(measure_named_knockdowns(seed) >= 0.8) >= 18


def test_labels_that_are_named_after_genes_invent_nothing():
    plain, rng = denoise(X) + 1e-4, np.random.default_rng(0)
    results = [
        denoise(X, guide=[f"G{j}Xg1" for j in rng.integers(20, size=1200)]) for _ in range(5)
    ]
    assert max(np.abs(np.log((result + 1e-4) / plain)).max() for result in results) < np.log(1.5)
