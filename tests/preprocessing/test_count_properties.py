"""Count type, zero inflation, empty droplets and normalisation."""

import numpy as np
import pytest
import scipy.sparse as sp
from hypothesis import given
from hypothesis import strategies as st

from skimpute import LogNormalizer
from skimpute.datasets import make_counts
from skimpute.preprocessing import (
    estimate_excess_zero_rate,
    find_count_recovery,
    find_droplets,
    is_log_transformed,
    is_transformed,
    is_umi_like,
    log_normalize,
    rank_by_vst,
)
from skimpute.utils import (
    compute_gene_moments,
    compute_row_totals,
    replace_data,
    safe_divide,
    to_csr,
)
from tests.helpers import TRANSFORMS, load_reference_dataset, make_small_counts, to_array

UMI = ["pbmc3k", "worm_neuron", "mouse_bladder_2100", "kang_ifnb", "pbmc4k_top2000"]


@pytest.mark.parametrize("name", [*UMI, "darmanis", "ting", "lps_timecourse"])
@pytest.mark.slow
def test_count_type_of_reference_data(name):
    X = to_csr(load_reference_dataset(name)[0])
    assert is_umi_like(X) == (name in UMI)
    assert not is_log_transformed(X)
    assert is_log_transformed(log_normalize(X, 1e4))
    assert is_log_transformed(log_normalize(X, 1e6) / np.log(2))
    assert is_transformed(X.log1p())
    assert not find_droplets(compute_row_totals(X)).any()


def test_only_real_dropout_counts_as_excess():
    assert (
        estimate_excess_zero_rate(make_small_counts(1000)[0][make_small_counts(1000)[1] == 0])
        < 0.01
    )
    lossy = make_counts(500, 500, 1, setting="uniform", dropout_rate=0.4, random_state=0).counts
    assert estimate_excess_zero_rate(lossy) == pytest.approx(0.4, abs=0.02)


@pytest.mark.parametrize(("depth", "ambient"), [(3000, 2), (3000, 60), (100, 1), (30_000, 500)])
def test_droplets_are_found_at_any_depth(depth, ambient):
    rng = np.random.default_rng(0)
    cells = rng.poisson(depth * rng.lognormal(0, 0.4, 300))
    droplets = rng.poisson(ambient * rng.lognormal(0, 0.3, 5000))
    actual = find_droplets(np.concatenate([cells, droplets]).astype(float))
    assert actual[:300].mean() < 0.01
    assert actual[300:].mean() > 0.999


@pytest.mark.parametrize("depth", [3, 30, 3000])
@pytest.mark.parametrize("spread", [0.2, 1, 1.8])
def test_filtered_matrix_keeps_its_cells_however_shallow(depth, spread):
    rng = np.random.default_rng(0)
    assert not find_droplets(
        rng.poisson(depth * rng.lognormal(0, spread, 3000)).astype(float)
    ).any()


def test_log_normalizer_keeps_sparsity_and_matches_the_formula():
    X, _ = make_small_counts()
    out = LogNormalizer().fit_transform(X)
    assert sp.issparse(out)
    np.testing.assert_allclose(
        to_array(out), np.log1p(to_array(X) / to_array(X.sum(axis=1)) * 1e4), rtol=1e-5
    )


@pytest.mark.parametrize(
    "name", [*UMI, "cite_pbmc", "pbmc1k_v3", "darmanis", "ting", "lps_timecourse"]
)
@pytest.mark.slow
def test_count_type_after_selecting_variable_genes(name):
    X = to_csr(load_reference_dataset(name)[0])
    _, mean, variance = compute_gene_moments(X)
    for order in (
        np.argsort(-variance),
        np.argsort(-safe_divide(variance, mean)),
        rank_by_vst(X, np.ones(X.shape[0]), 3),
    ):
        for n_genes in (500, 2000):
            assert is_umi_like(X[:, np.sort(order[:n_genes])]) == (
                name not in ("darmanis", "ting", "lps_timecourse")
            )


@pytest.mark.slow
@pytest.mark.parametrize("name", [*UMI, "cite_pbmc", "pbmc1k_v3"])
@pytest.mark.parametrize("transform", TRANSFORMS)
def test_reference_counts_are_recovered_exactly(name, transform):
    X = load_reference_dataset(name)[0]
    values = to_csr(TRANSFORMS[transform](X))
    assert (find_count_recovery(values[:300])(values, range(X.shape[0])) != X).nnz == 0


@given(st.sampled_from(list(TRANSFORMS)), st.integers(0, 999))
def test_recovery_is_exact_when_a_cell_has_no_count_of_one(transform, seed):
    counts = np.random.default_rng(seed).poisson(0.7, (30, 40))
    counts[0] = np.resize([2, 3, 0, 7], 40)
    values = to_csr(TRANSFORMS[transform](sp.csr_matrix(counts)))
    np.testing.assert_array_equal(find_count_recovery(values)(values, range(30)).toarray(), counts)


def test_rounded_logs_are_recovered_and_a_deviating_row_is_named():
    X = make_small_counts()[0]
    values = to_csr(np.round(to_array(TRANSFORMS["log1p"](X)), 3))
    recovery = find_count_recovery(values)
    assert (recovery(values, range(150)) != X).nnz == 0
    values.data[values.indptr[7] : values.indptr[8]] += np.linspace(0, 0.1, values[7].nnz)
    with pytest.raises(ValueError, match=r"row \(cell\) 7 does not convert"):
        recovery(values, range(150))


def test_ambient_corrected_counts_and_scaled_reads_are_left_alone():
    X = make_counts(80, 120, setting="umi", depth=90, random_state=0).counts
    corrected = replace_data(
        X, X.data * np.random.default_rng(0).uniform(0.8, 1, X.nnz).astype(np.float32)
    )
    assert (
        find_count_recovery(corrected),
        is_log_transformed(corrected),
        is_umi_like(corrected),
    ) == (None, False, True)
    assert (
        find_count_recovery(to_csr(TRANSFORMS["cpm"](make_counts(50, 300, random_state=0).counts)))
        is None
    )
