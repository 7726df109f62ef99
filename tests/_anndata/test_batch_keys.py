"""``batch_key`` in ``skimpute.impute``."""

import json

import anndata
import numpy as np
import pytest
import scipy.sparse as sp
from sklearn.base import clone
from sklearn.cluster import KMeans

from skimpute import CPARIImputer, TsImputer, impute
from skimpute.adapters import METHODS
from skimpute.batches import is_design_name
from skimpute.datasets import make_counts
from tests.helpers import assert_close, get_reference_path, make_small_adata, make_small_counts
from tests.measures import compute_fractions, compute_retained_effects


def get_batch_key(adata):
    return impute(adata, copy=True).uns["imputed"]["batch_key"]


@pytest.mark.parametrize(
    "name",
    [
        "batch",
        "Sample",
        "donor_id",
        "orig.ident",
        "sampleID",
        "Treatment Group",
        "stim",
        "time_point",
        "perturbations",
        "sgRNA",
        "diagnosis",
        "hash.ID",
    ],
)
def test_sample_and_condition_names_are_recognized(name):
    assert is_design_name(name)


@pytest.mark.parametrize(
    "name",
    [
        "leiden",
        "cell_type",
        "seurat_clusters",
        "sample_cluster",
        "donor_celltype",
        "label",
        "group",
        "ident",
        "batch_score",
    ],
)
def test_cluster_names_are_not(name):
    assert not is_design_name(name)


def test_auto_skips_unusable_columns_and_reports_its_choice(caplog):
    adata = make_small_adata()
    adata.obs["sample"], adata.obs["donor"] = adata.obs_names, "only"
    adata.obs["condition"], adata.obs["lane"] = np.resize([1, 1, np.nan], 150), adata.obs["batch"]
    assert get_batch_key(adata) == "batch,condition"
    assert "sample: 'batch'; treatment of single cells: 'condition'" in caplog.text
    assert impute(adata, batch_key=None, copy=True).uns["imputed"]["batch_key"] == ""


def test_auto_decides_from_the_data_and_records_why():
    adata, rng = make_small_adata(600), np.random.default_rng(0)
    adata.obs["xyz"], adata.obs["age"] = rng.choice(list("pqr"), 600), rng.uniform(20, 80, 600)
    adata.obs["cohort_code"], adata.obs["score"] = (
        adata.obs["batch"].map({"a": 1.5, "b": 2.5}),
        rng.random(600),
    )
    first = impute(adata, copy=True)
    assert set(first.uns["imputed"]["batch_key"].split(",")) == {"batch", "age", "xyz"}
    assert "predict" in json.loads(first.uns["imputed"]["batch_key_skipped"])["type"]
    first.obs["abc"] = KMeans(8, random_state=0).fit_predict(first.obsm["X_imputed"]).astype(str)
    np.testing.assert_array_equal(
        impute(first, copy=True).layers["imputed"], first.layers["imputed"]
    )


def test_velocyto_names_give_the_samples():
    adata, rng = make_small_adata(), np.random.default_rng(0)
    del adata.obs["batch"]
    adata.obs_names = [f"run{i % 2}:{''.join(rng.choice(list('ACGT'), 16))}x" for i in range(150)]
    assert get_batch_key(adata) == "barcode suffix"


@pytest.mark.slow
def test_knockouts_of_a_real_screen_are_kept_without_options():
    adata = anndata.read_h5ad(get_reference_path("data", "papalexi_crispr.h5ad"))
    targets = adata.obs["label"].to_numpy(str)
    adata.obs = adata.obs[[]].assign(gene=targets)
    impute(adata)
    raw, kept = compute_retained_effects(adata.X, adata.layers["imputed"], targets, "non-targeting")
    assert raw @ kept / (raw @ raw) > 0.9


def test_auto_falls_back_on_barcode_suffixes():
    adata, rng = make_small_adata(), np.random.default_rng(0)
    del adata.obs["batch"]
    assert get_batch_key(adata) == ""
    adata.obs_names = ["".join(rng.choice(list("ACGT"), 16)) + f"-{1 + i % 2}" for i in range(150)]
    assert get_batch_key(adata) == "barcode suffix"


@pytest.mark.filterwarnings("error:.*empty droplets")
@pytest.mark.slow
def test_droplets_and_count_type_are_decided_per_batch():
    shallow = make_small_counts(300)[0]
    deep = make_counts(100, 240, random_state=0).counts
    adata = anndata.AnnData(sp.vstack([shallow, deep], format="csr"))
    adata.obs["sample"] = np.repeat(["10x", "smart-seq"], [300, 100])
    impute(adata)
    assert adata.obs["imputed_group"].notna().all()
    assert adata.uns["imputed"]["count_type"] == "reads"
    assert (adata.layers["imputed"][:300] != shallow).nnz > 0


@pytest.mark.filterwarnings("ignore:Nothing was filled")
@pytest.mark.parametrize(
    "imputer",
    [TsImputer("passthrough", repartitioner="passthrough"), CPARIImputer("passthrough")],
    ids=str,
)
def test_named_column_gives_the_groups_when_partitioners_are_off(imputer):
    adata = make_small_adata()
    adata.obs["type"] = ["lone", *adata.obs["type"][1:]]
    assert impute(adata, imputer, copy=True).obs["imputed_group"].nunique() == 1
    impute(adata, imputer, batch_key="type")
    assert adata.obs["imputed_group"].str.partition(":")[0].tolist() == adata.obs["type"].tolist()
    genes = clone(imputer).fit(adata.X).genes_
    cells = adata[adata.obs["type"] == "1"]
    alone = clone(imputer).set_params(n_top_genes=0, extra_genes=genes, random_state=0)
    assert_close(cells.layers["imputed"], alone.fit_transform(cells.X))


@pytest.mark.slow
@pytest.mark.parametrize("method", METHODS)
def test_interferon_response_is_kept_without_options(method):
    adata = anndata.read_h5ad(get_reference_path("data", "kang_ifnb.h5ad"))
    impute(adata, method)
    gene = [adata.var_names.get_loc("ISG15")]
    is_stimulated = (adata.obs["batch"] == "STIM").to_numpy()
    raw, imputed = (
        fractions[is_stimulated].mean() / fractions[~is_stimulated].mean()
        for fractions in (compute_fractions(X, gene) for X in (adata.X, adata.layers["imputed"]))
    )
    assert imputed == pytest.approx(raw, rel=0.15) if method == "stacking" else imputed >= 20
