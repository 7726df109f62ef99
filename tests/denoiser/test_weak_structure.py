"""The estimate within a cell type, and the parameters that select genes."""

import anndata
import numpy as np
import pytest

from skimpute import StackingDenoiser, impute, load_model, save_model
from skimpute.datasets import make_counts
from skimpute.metrics import append_null_genes
from skimpute.preprocessing import select_within_batches
from tests.helpers import assert_close, get_reference_path
from tests.measures import compute_truth_measures, compute_unsupported_calls, split_deep_counts

X, _, GROUPS = make_counts(400, 500, 3, setting="umi", depth=1000, random_state=0)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "default_gain", "gain", "correlation"),
    [("rna_mixtures_celseq2", 9, 14, 0.2), ("cell_lines_bulk", 97, 106, 0.43)],
)
def test_agreement_with_deep_counts(name, default_gain, gain, correlation):
    counts = split_deep_counts(name, 0)
    default, best = (
        compute_truth_measures(
            *counts, StackingDenoiser(random_state=0, **options).fit_transform(counts[0])
        )
        for options in ({}, {"false_discovery_rate": 1, "keep_zeros": False})
    )
    assert default["Molecule gain"] >= default_gain
    assert best["Molecule gain"] >= gain
    assert best["Gene correlation"] >= correlation


def test_false_discovery_rate_decides_which_genes_get_structure():
    counts = append_null_genes(X, 100, random_state=0)
    fits = [
        StackingDenoiser(false_discovery_rate=rate, random_state=0).fit(counts)
        for rate in (0.01, 1)
    ]
    fractions = [np.mean(fit.weights_["pooled"][-100:] < 1) for fit in fits]
    assert fractions[0] <= 0.03
    assert fractions[1] == 1
    with pytest.raises(ValueError, match="false_discovery_rate"):
        StackingDenoiser(false_discovery_rate=5).fit(X)


def test_top_genes_are_columns_of_the_whole_result():
    denoiser = StackingDenoiser([7], n_top_genes=30, random_state=0)
    values = denoiser.fit_transform(X)
    assert denoiser.genes_[0] == 7
    assert len(denoiser.genes_) in (30, 31)
    assert np.mean(denoiser.gene_qvalues_ <= 0.01) > 0.8
    assert_close(values, StackingDenoiser(random_state=0).fit_transform(X)[:, denoiser.genes_])
    adata = impute(anndata.AnnData(X), StackingDenoiser([7], n_top_genes=30), copy=True)
    assert_close(adata.obsm["imputed"].to_numpy(), values)


def test_embedding_ignores_genes_that_differ_only_between_batches(tmp_path):
    batch = np.arange(1000) % 2
    counts = make_counts(1000, 4000, 3, setting="umi", depth=2000, random_state=0).counts
    counts = append_null_genes(counts, 100, min_mean=1, fold_change=1 + 4 * batch, random_state=0)
    fits = [StackingDenoiser(random_state=0).fit(counts, batch=labels) for labels in (None, batch)]
    points = [fit.predict_embedding(counts) for fit in fits]
    assert not np.array_equal(*points)
    within, pooled = (select_within_batches(counts, labels, 300) for labels in (batch, 0 * batch))
    assert np.sum(within >= 4000) < np.sum(pooled >= 4000) / 2
    save_model(fits[1], tmp_path / "a.skimpute")
    assert_close(load_model(tmp_path / "a.skimpute").predict_embedding(counts), points[1])


@pytest.mark.slow
def test_calls_agree_with_the_counts():
    adata = anndata.read_h5ad(get_reference_path("data", "mouse_bladder_2100.h5ad"))
    impute(adata, extra_layers=["detected"])
    calls = adata.layers["imputed_detected"]
    assert compute_unsupported_calls(adata.X, calls, adata.obs["label"].to_numpy(str)) <= 0.002
    assert ((adata.X >= 5) > calls).nnz == 0
    is_counted = (adata.var["imputed_call_rule"] == "counted").to_numpy()
    assert (calls[:, is_counted] != (adata.X[:, is_counted] > 0)).nnz == 0
