"""``skimpute.impute`` on AnnData."""

import json

import anndata
import dask.array as da
import numpy as np
import pytest
import scipy.sparse as sp
from sklearn.base import clone
from sklearn.cluster import KMeans
from sklearn.decomposition import PCA
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer

import skimpute
from skimpute import LogNormalizer, StackingDenoiser, TsImputer, impute
from skimpute.adapters import METHODS
from skimpute.datasets import make_counts
from skimpute.io import _backed_matrix
from skimpute.metrics import masking_scorer
from tests.helpers import TRANSFORMS, assert_close, make_small_adata, to_array

parametrize_methods = pytest.mark.parametrize("method", METHODS)


@parametrize_methods
def test_fields_are_written_and_can_be_saved(method, tmp_path):
    adata = make_small_adata()
    before = adata.X.copy()
    assert impute(adata, method) is None
    adata.write_h5ad(tmp_path / "out.h5ad")
    saved = anndata.read_h5ad(tmp_path / "out.h5ad")
    model = METHODS[method](random_state=0).fit(before, batch=adata.obs["batch"])
    assert (before != saved.X).nnz == 0
    assert_close(saved.layers["imputed"], model.transform(before, batch=adata.obs["batch"]))
    assert set(np.flatnonzero(saved.var["imputed"])) == set(model.genes_)
    assert saved.obs["imputed_group"].astype(int).tolist() == model.labels_.tolist()
    record = saved.uns["imputed"]
    assert (record["method"], record["seed"], record["version"]) == (
        method,
        0,
        skimpute.__version__,
    )
    assert json.loads(record["params"])["max_cells"] == model.max_cells


def test_default_suits_the_data_and_says_why(caplog):
    deep = anndata.AnnData(make_counts(100, 300, random_state=0).counts)
    assert impute(make_small_adata(), copy=True).uns["imputed"]["method"] == "stacking"
    assert impute(deep, copy=True).uns["imputed"]["method"] == "cpari"
    assert "look like UMI counts" in caplog.text
    assert "look like read counts or TPM" in caplog.text
    assert not any(deep.layers)


def test_view_leaves_its_parent_alone():
    adata = make_small_adata()
    view = adata[:100]
    with pytest.warns(anndata.ImplicitModificationWarning):
        impute(view, "tsimpute", key_added="ts")
    assert_close(view.layers["ts"], TsImputer(random_state=0).fit_transform(adata.X[:100]))
    assert not any(adata.layers)
    assert not adata.uns


@pytest.mark.parametrize("container", [sp.csr_matrix, sp.csc_matrix, to_array])
@pytest.mark.slow
def test_backed_files(tmp_path, container, monkeypatch):
    monkeypatch.setattr(_backed_matrix, "_CACHED_NNZ", 4000)
    adata, imputer = make_small_adata(), TsImputer(max_cells=100)
    expected = impute(adata, imputer, copy=True).layers["imputed"]
    adata.X = container(adata.X)
    adata.write_h5ad(tmp_path / "in.h5ad")
    backed = anndata.read_h5ad(tmp_path / "in.h5ad", backed="r")
    assert_close(impute(backed, imputer, copy=True).layers["imputed"], expected)
    impute(backed, imputer)
    assert backed.isbacked
    assert_close(backed.layers["imputed"], expected)
    assert sp.issparse(backed.layers["imputed"]) == (container is not to_array)


def test_layer_of_counts_is_used_or_named(caplog):
    adata = make_small_adata()
    expected = impute(adata, "tsimpute", copy=True).layers["imputed"]
    adata.raw, adata.X = adata.copy(), LogNormalizer().fit_transform(adata.X)
    assert_close(impute(adata, "tsimpute", copy=True).layers["imputed"], expected)
    assert "using .raw" in caplog.text
    subset = impute(adata[:, ::-2], "tsimpute", layer="raw", copy=True).layers["imputed"]
    counts = to_array(adata.raw.X)[:, ::-2]
    np.testing.assert_array_equal(to_array(subset)[counts > 0], counts[counts > 0])
    adata.layers["spliced"], adata.X = adata.raw.X, to_array(adata.X) - 1
    assert impute(adata, copy=True).uns["imputed"]["layer"] == "raw"
    del adata.raw
    with pytest.raises(ValueError, match=r"Negative values.*layer='spliced'"):
        impute(adata)


@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.parametrize("lazy", [False, True])
@pytest.mark.slow
def test_counts_are_recovered_and_x_is_unchanged(transform, lazy, caplog):
    adata = make_small_adata()
    expected = impute(adata, copy=True).layers["imputed"]
    values = TRANSFORMS[transform](adata.X)
    adata.X = da.from_array(values, chunks=(40, -1), asarray=False) if lazy else values.copy()
    # The second run must not take the first one's result for counts.
    for _ in range(2):
        impute(adata)
    assert_close(np.asarray(adata.layers["imputed"]), expected)
    assert ((adata.X.compute() if lazy else adata.X) != values).nnz == 0
    assert "recovered" in caplog.text


@pytest.mark.parametrize("count_type", ["auto", "umi"])
def test_unrecoverable_logs_are_rejected(count_type):
    adata = make_small_adata()
    adata.X = LogNormalizer().fit_transform(adata.X.multiply(np.linspace(0.5, 2, 240)).tocsr())
    with pytest.raises(ValueError, match="does not convert back to integer counts"):
        impute(adata, count_type=count_type)


def test_count_type_overrides_the_default_method():
    assert (
        impute(make_small_adata(), count_type="reads", copy=True).uns["imputed"]["method"]
        == "cpari"
    )
    with pytest.raises(ValueError, match="count_type='tpm'"):
        impute(make_small_adata(), count_type="tpm")


@pytest.mark.parametrize(
    ("slot", "name"),
    [
        ("layers", "key"),
        ("uns", "key"),
        ("var", "key"),
        ("obs", "key_group"),
        ("layers", "key_log1p"),
    ],
)
def test_existing_field_is_not_replaced(slot, name):
    adata = make_small_adata()
    getattr(adata, slot)[name] = adata.X if slot == "layers" else "mine"
    with pytest.raises(ValueError, match=f"already has a field '{name}' in {slot}"):
        impute(adata, key_added="key", extra_layers=["log1p"])


def test_extra_layers_match_the_estimator_and_are_removed_by_a_rerun():
    adata = make_small_adata()
    impute(adata, batch_key=None, extra_layers=["std", "sample", "log1p"])
    denoiser = StackingDenoiser(random_state=0).fit(adata.X)
    assert_close(adata.layers["imputed_std"], denoiser.predict_std(adata.X))
    assert_close(adata.var["imputed_qvalue"], denoiser.gene_qvalues_)
    assert adata.layers["imputed_sample"].sum() == pytest.approx(adata.X.sum(), rel=0.02)
    logs = LogNormalizer().fit_transform(adata.layers["imputed"])
    impute(adata, StackingDenoiser(["gene3", "gene1"]), batch_key=None, extra_layers="log1p")
    assert_close(adata.obsm["imputed_log1p"], logs[:, [3, 1]])
    impute(adata, "tsimpute", extra_layers=["log1p"])
    assert_close(
        adata.layers["imputed_log1p"], LogNormalizer().fit_transform(adata.layers["imputed"])
    )
    assert (list(adata.obsm), list(adata.var)) == ([], ["imputed"])
    with pytest.raises(ValueError, match="'std' is not available for TsImputer"):
        impute(adata, "tsimpute", extra_layers=["std"])


@pytest.mark.slow
def test_pipeline_and_search_apply_the_steps_that_return_counts():
    adata = make_small_adata()
    pipeline = make_pipeline(TsImputer(random_state=0), LogNormalizer(), PCA(5), KMeans(3))
    search = GridSearchCV(pipeline, {"tsimputer__n_top_genes": [50]}, scoring=masking_scorer, cv=2)
    expected = TsImputer(n_top_genes=50, random_state=0).fit_transform(adata.X)
    for imputer in (
        search,
        clone(search).fit(adata.X),
        clone(pipeline).set_params(tsimputer__n_top_genes=50),
    ):
        assert_close(impute(adata, imputer, copy=True).layers["imputed"], expected)
    assert_close(
        impute(adata, pipeline.set_params(tsimputer="passthrough"), copy=True).layers["imputed"],
        adata.X,
    )


def test_third_party_transformer():
    from sklearn.impute import SimpleImputer

    adata, imputer = make_small_adata(), SimpleImputer(missing_values=0, keep_empty_features=True)
    adata.X = to_array(adata.X)
    assert_close(
        impute(adata, imputer, copy=True).layers["imputed"], imputer.fit_transform(adata.X)
    )
    with pytest.raises(ValueError, match="depends on the other cells"):
        impute(adata, FunctionTransformer(lambda X: X + X.mean(axis=0)))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"layer": "spliced"}, r"available layers: \['counts'\]"),
        ({"layer": "counts", "key_added": "counts"}, "would be lost"),
        ({"batch_key": "donor"}, "batch_key='donor' not found"),
        ({"imputer": "magic"}, "choose from"),
        ({"imputer": TsImputer(extra_genes=["Gene7"])}, "did you mean 'gene7'"),
    ],
)
def test_invalid_arguments_are_named_and_change_nothing(options, message):
    adata = make_small_adata()
    adata.layers["counts"], adata.obs["gaps"] = adata.X, np.resize([1, np.nan], adata.n_obs)
    with pytest.raises(ValueError, match=message):
        impute(adata, **options)
    assert list(filter(None, adata.layers)) == ["counts"]


def test_subset_of_genes_goes_to_obsm():
    adata = make_small_adata()
    impute(adata, "stacking")
    complete = adata.layers["imputed"]
    impute(adata, StackingDenoiser(genes=["gene9", "gene2"]))
    assert list(adata.obsm["imputed"]) == ["gene9", "gene2"]
    assert_close(adata.obsm["imputed"], complete[:, [9, 2]])
    assert not any(adata.layers)
    assert adata.var["imputed"].sum() == 2


@parametrize_methods
def test_antibodies_and_droplets_are_left_as_they_are(method):
    cells = make_small_adata()
    rng = np.random.default_rng(0)
    genes = sp.vstack([cells.X, sp.csr_matrix(rng.poisson(0.02, (1000, 240)))])
    counts = sp.hstack([sp.csr_matrix(rng.poisson(1, (1150, 2)) * 900), genes], format="csr")
    adata = anndata.AnnData(counts)
    adata.var["feature_types"] = ["Antibody Capture"] * 2 + ["Gene Expression"] * 240
    with pytest.warns(UserWarning, match="1,000 of 1,150 rows look like empty droplets"):
        impute(adata, method)
    expected = to_array(counts).astype(float)
    expected[:150, 2:] = to_array(impute(cells, method, copy=True).layers["imputed"])
    assert_close(adata.layers["imputed"], expected)
    assert adata.obs["imputed_group"].isna().sum() == 1000


@parametrize_methods
@pytest.mark.parametrize("container", [sp.csr_matrix, to_array])
@pytest.mark.slow
def test_dask_arrays_give_a_lazy_layer_of_the_same_values(method, container, tmp_path):
    adata, imputer = make_small_adata(300), METHODS[method](max_cells=100)
    expected = impute(adata, imputer, batch_key="batch", copy=True)
    adata.X = da.from_array(container(adata.X), chunks=(70, 100), asarray=False)
    impute(adata, imputer, batch_key="batch")
    assert isinstance(adata.layers["imputed"], da.Array)
    assert adata.obs["imputed_group"].equals(expected.obs["imputed_group"])
    del adata.X
    adata.write_h5ad(tmp_path / "out.h5ad")
    assert_close(
        anndata.read_h5ad(tmp_path / "out.h5ad").layers["imputed"], expected.layers["imputed"]
    )


@pytest.mark.parametrize("imputer", [TsImputer(), StackingDenoiser(genes=["gene9", "gene2"])])
@pytest.mark.slow
def test_lazily_read_file_can_be_imputed_and_saved(imputer, tmp_path):
    adata = make_small_adata()
    adata.var["feature_types"] = "Gene Expression"
    adata.write_zarr(tmp_path / "in.zarr")
    lazy = anndata.experimental.read_lazy(tmp_path / "in.zarr")
    for each in (adata, lazy):
        impute(each, imputer, batch_key="batch")
    lazy.obs, lazy.var = lazy.obs.to_memory(), lazy.var.to_memory()
    lazy.write_zarr(tmp_path / "out.zarr")
    out = anndata.read_zarr(tmp_path / "out.zarr")
    assert_close(*({**each.layers, **each.obsm}["imputed"] for each in (out, adata)))
    assert out.obs["imputed_group"].tolist() == adata.obs["imputed_group"].tolist()
    assert out.var["imputed"].tolist() == adata.var["imputed"].tolist()


@pytest.mark.slow
def test_result_too_large_for_memory_is_rejected_before_fitting():
    counts = sp.csr_matrix(
        (np.ones(1000, np.float32), (range(1000), range(1000))), (500_000, 500_000)
    )
    with pytest.raises(MemoryError, match=r"needs 1,000\.0 GB.*--genes"):
        impute(anndata.AnnData(counts), "stacking")
