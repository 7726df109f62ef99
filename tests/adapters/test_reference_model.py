"""Fitting on a reference, and applying the model to a new sample."""

from functools import cache

import anndata
import dask.array as da
import numpy as np
import pandas as pd
import pytest
from sklearn.frozen import FrozenEstimator

from skimpute import StackingDenoiser, fit, impute, read
from skimpute.adapters import METHODS
from skimpute.metrics import append_null_genes, molecule_gain
from skimpute.model_selection import split_molecules
from tests.helpers import assert_close, make_small_adata, make_small_counts, to_array

ADATA = make_small_adata(700)
del ADATA.obs["batch"]
ADATA.var["gene_ids"] = [f"ENSG{j:011d}" for j in range(ADATA.n_vars)]
REFERENCE, NEW = ADATA[:550].copy(), ADATA[550:].copy()
parametrize_methods = pytest.mark.parametrize("method", METHODS)


@cache
def get_model(method="stacking"):
    return fit(REFERENCE, method)


def apply_model(adata, method="stacking", **options):
    return impute(adata, model=get_model(method), copy=True, **options)


@parametrize_methods
def test_frozen_model_is_applied_unchanged(method, monkeypatch):
    model = get_model(method)
    monkeypatch.setattr(type(model), "_fit_sample", lambda *_: pytest.fail("refitted"))
    assert_close(
        impute(NEW, FrozenEstimator(model), copy=True).layers["imputed"],
        model.transform(NEW.to_df()),
    )


def measure_gain(sample, **options):
    kept, held = split_molecules(sample.X, random_state=0)
    result = impute(anndata.AnnData(kept, var=sample.var), copy=True, **options)
    return molecule_gain(kept, held, result.layers["imputed"]), result


@pytest.mark.filterwarnings("ignore:No gain")
@pytest.mark.parametrize("n_cells", [5, 20, 150])
def test_similar_sample_gains_as_much_as_from_the_frozen_model(n_cells):
    gain, result = measure_gain(NEW[:n_cells], model=get_model())
    assert gain > 0.9 * measure_gain(NEW[:n_cells], imputer=FrozenEstimator(get_model()))[0] > 0
    assert not result.obs["imputed_outlier"].any()
    assert result.obs["imputed_reference_weight"].mean() > 0.5


@pytest.mark.filterwarnings("ignore:No gain")
def test_single_cell_gains():
    assert measure_gain(NEW[:1], model=get_model())[0] > max(measure_gain(NEW[:1])[0], 0)


def test_unrelated_sample_is_flagged_and_as_good_as_its_own_fit():
    other = anndata.AnnData(make_small_counts(300, seed=5)[0], var=NEW.var)
    gain, result = measure_gain(
        other, model=fit(REFERENCE, StackingDenoiser(target_sum=100.0)), extra_layers=["std"]
    )
    own_gain, own = measure_gain(other)
    assert gain > 0.98 * own_gain
    assert result.obs["imputed_outlier"].mean() > 0.9
    assert result.uns["imputed"]["gain_without_reference"] == own.uns["imputed"]["gain"]
    np.testing.assert_allclose(result.layers["imputed"].sum(axis=1), 100, rtol=1e-3)
    assert (result.layers["imputed_std"].sum(axis=1) > 0).all()


@parametrize_methods
def test_flags_do_not_depend_on_the_order_of_the_rows(method):
    model = fit(REFERENCE[REFERENCE.obs["type"] != "0"], method)
    forward, backward = (
        impute(sample, model=model, copy=True).obs["imputed_outlier"] for sample in (NEW, NEW[::-1])
    )
    assert forward.equals(backward[::-1])


def test_row_numbers_do_not_identify_genes():
    reference, sample = REFERENCE.copy(), NEW[:, ::-1].copy()
    reference.var_names = sample.var_names = np.arange(240).astype(str)
    actual = impute(sample, FrozenEstimator(fit(reference)), copy=True).layers["imputed"]
    assert_close(actual[:, ::-1], get_model().transform(NEW.to_df()))


def test_fitted_imputer_is_cloned_with_a_warning():
    with pytest.warns(UserWarning, match="model="):
        result = impute(NEW, get_model(), copy=True)
    assert_close(result.layers["imputed"], impute(NEW, copy=True).layers["imputed"])


@parametrize_methods
def test_genes_are_matched_by_id_in_any_order(method):
    order = np.random.default_rng(0).permutation(290)
    names = np.array(
        [*(f"{name}.7" for name in NEW.var["gene_ids"]), *(f"new{j}" for j in range(50))]
    )
    counts = append_null_genes(NEW.X, 50, random_state=0)
    result = apply_model(
        anndata.AnnData(counts[:, order], var=pd.DataFrame(index=names[order])),
        method,
        extra_layers=["log1p"],
    )
    imputed = to_array(result.layers["imputed"])[:, np.argsort(order)]
    expected = to_array(apply_model(NEW, method).layers["imputed"])
    assert np.corrcoef(imputed[:, :240].ravel(), expected.ravel())[0, 1] > 0.995
    # The denoiser takes the genes that the reference lacks from the sample's own fit.
    assert (imputed[:, 240:] != counts[:, 240:].toarray()).any() == (method == "stacking")
    np.testing.assert_allclose(
        np.expm1(to_array(result.layers["imputed_log1p"])).sum(axis=1), 1e4, rtol=0.03
    )


def test_missing_genes_are_unobserved_rather_than_zero():
    is_present = np.arange(240) % 5 > 0
    kept, held = split_molecules(NEW.X, random_state=0)
    sample = anndata.AnnData(kept, var=NEW.var)
    gains = [
        molecule_gain(kept[:, is_present], held[:, is_present], values)
        for values in (
            apply_model(sample[:, is_present]).layers["imputed"],
            apply_model(sample).layers["imputed"][:, is_present],
        )
    ]
    assert gains[0] >= 0.95 * gains[1] > 0


def test_too_little_overlap_gives_counts_and_examples():
    with pytest.raises(
        ValueError, match=r"Only 0 of the model's 240 genes.*gene0, gene1.*the sample 0, 1"
    ):
        apply_model(anndata.AnnData(NEW.X))


@parametrize_methods
def test_new_cell_type_is_flagged(method):
    model = fit(REFERENCE[REFERENCE.obs["type"] != "0"], method)
    result = impute(NEW, model=model, copy=True)
    is_new = (NEW.obs["type"] == "0").to_numpy()
    is_flagged = result.obs["imputed_outlier"].to_numpy()
    assert is_flagged[is_new].mean() > 0.9
    assert is_flagged[~is_new].mean() < 0.05
    is_changed = to_array(result.layers["imputed"][is_flagged]) != to_array(NEW.X[is_flagged])
    assert is_changed.any() == (method == "stacking")


def test_new_sample_keeps_its_own_levels():
    reference, sample = (
        anndata.AnnData(append_null_genes(a.X, 10, min_mean=0.5, fold_change=fold, random_state=0))
        for a, fold in ((REFERENCE, 1), (NEW, 0.3))
    )
    impute(sample, model=fit(reference))
    assert sample.layers["imputed"][:, -10:].mean() == pytest.approx(
        sample.X[:, -10:].mean(), rel=0.15
    )


def test_backed_dask_and_gene_subset(tmp_path):
    expected = apply_model(NEW).layers["imputed"]
    NEW.write_h5ad(tmp_path / "new.h5ad")
    backed, lazy = anndata.read_h5ad(tmp_path / "new.h5ad", backed="r"), NEW.copy()
    lazy.X = da.from_array(lazy.X, chunks=(40, -1), asarray=False)
    for adata in (backed, lazy):
        impute(adata, model=get_model())
        assert_close(np.asarray(adata.layers["imputed"]), expected)
    subset = impute(NEW, model=fit(REFERENCE, StackingDenoiser(["gene9", "gene2"])), copy=True)
    assert list(subset.obsm["imputed"]) == ["gene9", "gene2"]
    assert_close(subset.obsm["imputed"], expected[:, [9, 2]])


def test_fit_and_model_commands(run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    REFERENCE.write_h5ad("reference.h5ad")
    NEW.write_h5ad("new.h5ad")
    assert run("fit reference.h5ad -o reference.skimpute").status == 0
    assert "exists" in run("fit reference.h5ad -o reference.skimpute").err
    assert run("impute new.h5ad -o out.h5ad --model reference.skimpute").status == 0
    assert_close(read("out.h5ad").layers["imputed"], apply_model(NEW).layers["imputed"])
    assert (
        "as it was fitted"
        in run("impute new.h5ad -o a.h5ad --model reference.skimpute --method cpari").err
    )
