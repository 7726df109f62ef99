"""The audit, corrected correlations and differential genes."""

import anndata
import numpy as np
import pandas as pd
import pytest
from scipy.stats import ttest_ind

from skimpute import StackingDenoiser, impute
from skimpute.analysis import audit_groups, correlate_genes, find_differential_genes
from skimpute.metrics import append_null_genes
from tests.helpers import TRANSFORMS, assert_close, make_small_adata, make_small_counts, to_array
from tests.measures import compute_fractions

ignore_cell_warning = pytest.mark.filterwarnings("ignore:There are no replicates")


def test_audit_lists_invented_and_erased_levels_worst_first():
    adata = make_small_adata(600)
    X, types = to_array(adata.X), adata.obs["type"].to_numpy()
    X[:, 0], X[:, 1] = 6 * (types == "0"), 8
    adata.X, adata.layers["other"] = X, X.copy()
    assert audit_groups(adata, "type", key="other").empty
    adata.layers["other"][types == "1", 0], adata.layers["other"][types == "2", 1] = 2, 1
    table = audit_groups(adata, "type", key="other")
    assert table[["gene", "group"]].to_numpy().tolist() == [["gene1", "2"], ["gene0", "1"]]
    expected = [
        1e4 * compute_fractions(values, [1])[types == "2"].mean()
        for values in (X, adata.layers["other"])
    ]
    assert_close(table.loc[0, ["raw", "imputed"]].to_numpy(float), expected)
    with pytest.raises(ValueError, match="groupby='kind' not found"):
        audit_groups(adata, "kind", key="other")


@pytest.mark.parametrize(
    "denoiser", [StackingDenoiser(), StackingDenoiser(["gene9", "gene2"], target_sum=10.0)]
)
def test_denoiser_passes_the_audit_and_a_changed_result_does_not(denoiser):
    adata = impute(make_small_adata(600), denoiser, copy=True)
    assert audit_groups(adata, "type").empty
    if denoiser.genes:
        adata.obsm["imputed"]["gene2"] *= 5
    else:
        adata.layers["imputed"][:, 2] *= 5
    assert set(audit_groups(adata, "type")["gene"]) == {"gene2"}


def test_correlations_are_the_estimators_and_are_labelled_as_asked():
    adata = impute(make_small_adata(300), batch_key=None, copy=True)
    adata.var["symbol"] = adata.var_names.str.upper()
    table = correlate_genes(adata, ["GENE7", "GENE2"], groupby="type").loc["1"]
    assert list(table) == list(table.index) == ["GENE7", "GENE2"]
    denoiser = StackingDenoiser(random_state=0).fit(adata.X)
    assert_close(
        table, denoiser.estimate_gene_correlation(adata[adata.obs["type"] == "1"].X, [7, 2])
    )


def make_experiment(is_paired):
    (X, groups), donors = make_small_counts(900, 60), np.arange(900) % 6
    is_treated = np.arange(900) // 6 % 2 == 0 if is_paired else donors < 3
    obs = {
        "donor_id": donors,
        "arm": np.where(is_treated, "drug", "none"),
        "type": np.where(groups == 0, "A", "B"),
    }
    obs["sample"], obs["type"][:12] = (
        [f"{d}-{arm}" for d, arm in zip(donors, obs["arm"], strict=True)],
        "C",
    )
    return anndata.AnnData(
        append_null_genes(X, 3, min_mean=1, fold_change=1 + 3 * is_treated, random_state=0), obs
    )


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*dispersion")
@pytest.mark.parametrize("is_paired", [True, False])
def test_pvalues_are_those_of_pydeseq2_on_the_raw_sums(is_paired):
    dds, ds = (pytest.importorskip(f"pydeseq2.{name}") for name in ("dds", "ds"))
    adata = make_experiment(is_paired)
    cells = adata[adata.obs["type"] == "A"]
    sums = (
        cells.to_df()
        .groupby([cells.obs["donor_id"].astype(str), cells.obs["arm"]], observed=True)
        .sum()
    )
    dataset = dds.DeseqDataSet(
        counts=sums.reset_index(drop=True).rename(index=str).astype(int),
        metadata=sums.index.to_frame(index=False).rename(index=str),
        design="~donor_id + arm" if is_paired else "~arm",
        n_cpus=1,
        quiet=True,
    )
    dataset.deseq2()
    (expected := ds.DeseqStats(dataset, ["arm", "drug", "none"], n_cpus=1, quiet=True)).summary()
    adata.layers["counts"], adata.X = adata.X, TRANSFORMS["log1p"](adata.X)
    impute(adata)
    with pytest.warns(UserWarning, match="'C' has 6 test and 6 reference cells"):
        table = find_differential_genes(adata, "arm", "drug", "none", groupby="type")
    assert (table.attrs["replicate"], list(table.attrs["skipped"])) == ("donor_id", ["C"])
    actual = table[table["group"] == "A"].set_index("gene")
    np.testing.assert_allclose(
        actual["pvalue"], expected.results_df.loc[actual.index, "pvalue"], rtol=1e-4
    )
    assert set(actual.index[:3]) == {"60", "61", "62"}
    assert (actual["log2_fold_change"][:3] > 1).all()


def test_cell_level_test_is_welchs_on_fractions_and_warns():
    adata = make_experiment(True)
    with pytest.warns(UserWarning, match="these cells only"):
        table = find_differential_genes(adata, "arm", "drug", "none", replicate=None).set_index(
            "gene"
        )
    fractions, is_treated = compute_fractions(adata.X, [60]), adata.obs["arm"] == "drug"
    control = fractions[~is_treated]
    assert table.loc["60", "log2_fold_change"] == pytest.approx(
        np.log2(fractions[is_treated].mean() / control.mean()), abs=0.01
    )
    fractions = compute_fractions(adata.X, slice(60))
    expected = pd.Series(
        ttest_ind(fractions[is_treated], fractions[~is_treated], equal_var=False).pvalue
    ).rename(str)
    # Only a gene whose variance is below Poisson's has another p-value, and that is larger.
    ratios = (table["pvalue"] / expected).dropna()
    assert ratios.min() > 0.999
    assert ratios.median() == pytest.approx(1, abs=1e-3)


@ignore_cell_warning
def test_cell_level_test_holds_when_depths_differ():
    rng, is_deep = np.random.default_rng(0), np.arange(600) < 450
    counts = rng.poisson(np.outer(np.where(is_deep, 5, 0.5), rng.lognormal(-2, 2, 2000)))
    table = find_differential_genes(anndata.AnnData(counts, {"deep": is_deep}), "deep", True, False)
    assert (table["qvalue"] < 0.05).mean() < 0.002


def test_unknown_value_is_named():
    with pytest.raises(ValueError, match=r"test='Drug'.*\['drug', 'none'\]"):
        find_differential_genes(make_experiment(True), "arm", "Drug", "none")
