"""One gene in one cell type: leaks, zeros, calls, and cells that the model does not fit."""

import anndata
import numpy as np
import pytest
import scipy.sparse as sp

from skimpute import StackingDenoiser, TsImputer, impute
from skimpute.datasets import make_counts
from skimpute.metrics import pair_leak
from tests.helpers import (
    IMPUTER_CLASSES,
    SEEDS,
    get_reference_path,
    load_reference_dataset,
    make_rare_population,
    make_small_counts,
    to_array,
)
from tests.measures import compute_call_agreement, compute_fractions, compute_truth_coverage

X, GROUPS = make_small_counts(900)
#: A weak marker of group 0, which is absent elsewhere.
MARKER = np.random.default_rng(0).poisson(0.5 * (GROUPS == 0))
MARKED = sp.hstack([X, sp.csr_matrix(MARKER[:, None])], format="csr")


def test_weak_marker_stays_zero_where_it_is_off_and_is_called_where_it_is_on():
    denoiser = StackingDenoiser(random_state=0).fit(MARKED)
    assert np.mean((denoiser.transform(MARKED)[:, -1] > 0) == (GROUPS == 0)) > 0.97
    calls = denoiser.predict_detected(MARKED)
    assert (calls.format, calls.dtype, calls.shape) == ("csr", bool, MARKED.shape)
    assert np.mean(to_array(calls)[:, -1] == (GROUPS == 0)) > 0.97
    has_no_evidence = denoiser.gene_qvalues_ > 0.01
    np.testing.assert_array_equal(
        to_array(calls)[:, has_no_evidence], to_array(MARKED)[:, has_no_evidence] > 0
    )
    stored = impute(anndata.AnnData(MARKED), extra_layers=["detected"], copy=True)
    assert (stored.layers["imputed_detected"] != calls).nnz == 0
    assert StackingDenoiser(keep_zeros=False, random_state=0).fit_transform(MARKED)[:, -1].all()


@pytest.mark.slow
@pytest.mark.parametrize("seed", SEEDS)
def test_markers_and_calls_of_real_cells(seed):
    adata = anndata.read_h5ad(get_reference_path("data", "cite_pbmc.h5ad"))
    impute(adata, StackingDenoiser(random_state=seed), extra_layers=["detected"])
    denoised, labels = adata.layers["imputed"], adata.obs["label"].to_numpy(str)
    assert (
        1e4
        * compute_fractions(denoised, [adata.var_names.get_loc("CD3D")])[
            labels == "NK cells"
        ].mean()
        <= 0.6
    )
    assert pair_leak(adata.X, denoised, labels) <= 0.01
    assert compute_call_agreement(adata, adata.layers["imputed_detected"]) >= 0.68
    assert compute_call_agreement(adata, denoised) > compute_call_agreement(adata, adata.X)


def test_cells_of_another_species_get_no_foreign_genes():
    human, mouse = (load_reference_dataset(name, 3)[0] for name in ("pbmc3k", "mouse_bladder_2100"))
    counts = sp.block_diag([human[:600], mouse[:15]], format="csr")
    denoised = StackingDenoiser(random_state=0).fit_transform(counts)[600:]
    assert denoised[:, : human.shape[1]].sum() <= 0.02 * denoised.sum()


@pytest.mark.parametrize("seed", SEEDS)
def test_three_cells_keep_their_markers(seed):
    counts, rare, markers = make_rare_population(3000, 0.001, seed=seed)
    denoised = StackingDenoiser(random_state=seed).fit(counts).transform(counts[rare])
    assert denoised[:, markers].sum() >= 0.7 * counts[rare][:, markers].sum()


@pytest.mark.filterwarnings("ignore:No gain")
def test_bootstrap_of_noise_has_no_structure():
    noise = make_counts(600, 600, setting="unstructured", random_state=0).counts
    denoiser = StackingDenoiser(random_state=0).fit(
        noise[np.random.default_rng(0).integers(600, size=600)]
    )
    assert np.mean(denoiser.gene_qvalues_ <= 0.01) <= 0.01
    assert denoiser.gain_ == 0


@pytest.mark.filterwarnings("ignore:No gain")
def test_intervals_hold_at_five_molecules_per_cell():
    counts, truth, _ = make_counts(3000, 300, 5, setting="umi", depth=5, random_state=0)
    assert (
        0.85
        <= np.mean(
            compute_truth_coverage(StackingDenoiser(random_state=0).fit(counts), counts, truth)
        )
        <= 0.95
    )


@pytest.mark.parametrize("estimator_class", IMPUTER_CLASSES)
def test_guard_only_removes_fills(estimator_class):
    plain, guarded = (
        to_array(
            estimator_class(min_neighbor_fraction=fraction, random_state=0).fit_transform(MARKED)
        )
        for fraction in (0, 0.5)
    )
    assert np.count_nonzero(plain) > np.count_nonzero(guarded) > MARKED.nnz
    np.testing.assert_array_equal(guarded[guarded > 0], plain[guarded > 0])


@pytest.mark.slow
def test_guard_stops_the_leak_of_tsimpute_and_impute_warns_without_it():
    counts, labels = load_reference_dataset("darmanis")
    with pytest.warns(UserWarning, match=r"The worst.*in cluster \d"):
        plain = impute(anndata.AnnData(counts), "tsimpute", copy=True).layers["imputed"]
    guarded = TsImputer(min_neighbor_fraction=0.25, random_state=0).fit_transform(counts)
    assert pair_leak(counts, guarded, labels) <= 0.02 < 0.1 < pair_leak(counts, plain, labels)
