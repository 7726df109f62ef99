"""Every public estimator, through scikit-learn's checks, the promises and users' values."""

import copy
import pickle
import tracemalloc
import warnings
from functools import cache

import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays
from sklearn import config_context
from sklearn.base import BaseEstimator, clone, is_clusterer
from sklearn.metrics import adjusted_rand_score
from sklearn.utils.estimator_checks import parametrize_with_checks

import skimpute
from skimpute import CPARIImputer, LogNormalizer, NothingFilledWarning, StackingDenoiser, TsImputer
from skimpute.datasets import make_counts
from skimpute.metrics import false_pairs
from skimpute.model_selection import ConstantFiller, PooledBaseline
from tests.helpers import (
    ESTIMATOR_CLASSES,
    IMPUTER_CLASSES,
    SEEDS,
    assert_close,
    make_continuous_counts,
    make_small_counts,
    to_array,
)

PUBLIC = [
    estimator_class
    for estimator_class in (getattr(skimpute, name) for name in skimpute.__all__)
    if isinstance(estimator_class, type) and issubclass(estimator_class, BaseEstimator)
]
PARTITIONERS = [estimator_class for estimator_class in PUBLIC if is_clusterer(estimator_class())]
X, GROUPS = make_small_counts()

parametrize_public = pytest.mark.parametrize("estimator_class", PUBLIC)
parametrize_estimators = pytest.mark.parametrize("estimator_class", ESTIMATOR_CLASSES)
parametrize_imputers = pytest.mark.parametrize("estimator_class", IMPUTER_CLASSES)
quiet = pytest.mark.filterwarnings(
    "ignore:X looks log-normalised", "ignore:Nothing was filled", "ignore:No gain"
)


def make_seeded(estimator_class, **params):
    estimator = estimator_class(**params)
    return (
        estimator.set_params(random_state=0)
        if "random_state" in estimator.get_params()
        else estimator
    )


def apply_estimator(estimator, X):
    return to_array(estimator.predict(X) if is_clusterer(estimator) else estimator.transform(X))


@cache
def get_fitted_estimator(estimator_class):
    return make_seeded(estimator_class).fit(X[:120])


def list_expected_failures(estimator):
    reason = "feeds negative values, although the estimator is tagged positive_only"
    return {"check_clustering": reason} if is_clusterer(estimator) else {}


@quiet
@parametrize_with_checks(
    [estimator_class() for estimator_class in [*PUBLIC, ConstantFiller, PooledBaseline]],
    expected_failed_checks=list_expected_failures,
)
@pytest.mark.slow
def test_scikit_learn_checks(estimator, check):
    check(estimator)


# Promises 1 to 3: what goes in and comes out.


@parametrize_imputers
@pytest.mark.parametrize("container", [sp.csr_matrix, sp.csr_array, to_array])
def test_only_zeros_change_and_the_container_is_kept(estimator_class, container):
    original = container(X)
    out = get_fitted_estimator(estimator_class).transform(original)
    assert type(out) is type(original)
    before, after = to_array(X), to_array(out)
    np.testing.assert_array_equal(after[before > 0], before[before > 0])
    assert (after[before == 0] > 0).any()
    assert (after >= 0).all()
    assert np.isfinite(after).all()


def test_denoiser_gives_dense_expected_counts():
    out = get_fitted_estimator(StackingDenoiser).transform(X)
    assert isinstance(out, np.ndarray)
    assert out.shape == X.shape
    assert out.sum() == pytest.approx(X.sum(), rel=0.03)


@parametrize_public
def test_input_is_not_modified(estimator_class):
    original = X.copy()
    original.data[::7] = 0
    parts = [part.copy() for part in (original.data, original.indices, original.indptr)]
    apply_estimator(make_seeded(estimator_class).fit(original), original)
    for part, before in zip((original.data, original.indices, original.indptr), parts, strict=True):
        np.testing.assert_array_equal(part, before)


@parametrize_estimators
def test_pandas_output_and_feature_names(estimator_class):
    frame = pd.DataFrame(to_array(X)).add_prefix("g").rename(index=lambda i: f"c{i}")
    with config_context(transform_output="pandas"):
        out = make_seeded(estimator_class).fit_transform(frame)
    assert out.columns.equals(frame.columns)
    assert out.index.equals(frame.index)
    assert_close(out, make_seeded(estimator_class).fit_transform(X))


@quiet
@parametrize_estimators
@settings(max_examples=25)
@given(
    arrays(
        float,
        array_shapes(min_dims=2, max_dims=2, max_side=14),
        elements=st.sampled_from([0, 0, 1, 2, 0.5, 40, 3e7]),
    )
)
@pytest.mark.slow
def test_any_counts_give_finite_counts(estimator_class, counts):
    counts[0, 0] = 1
    out = make_seeded(estimator_class).fit_transform(counts)
    assert out.shape == counts.shape
    assert np.isfinite(out).all()
    assert (out >= 0).all()
    assert not out[:, ~counts.any(axis=0)].any()
    assert not out[~counts.any(axis=1)].any()
    if estimator_class in IMPUTER_CLASSES:
        np.testing.assert_array_equal(out[counts > 0], counts[counts > 0])


# Promise 4: each row on its own.


@parametrize_public
def test_any_split_of_the_rows_gives_the_same_values(estimator_class):
    estimator = get_fitted_estimator(estimator_class)
    complete = apply_estimator(get_fitted_estimator(estimator_class), X)
    order = np.random.default_rng(0).permutation(X.shape[0])
    for rows in np.split(order, [1, 3, 40]):
        assert_close(apply_estimator(estimator, X[rows]), complete[rows])
    assert_close(apply_estimator(estimator, to_array(X)), complete)


@parametrize_public
def test_fitting_and_applying_at_once_is_the_same(estimator_class):
    method = "fit_predict" if estimator_class in PARTITIONERS else "fit_transform"
    combined = getattr(make_seeded(estimator_class), method)(X[:120])
    np.testing.assert_array_equal(
        to_array(combined), apply_estimator(get_fitted_estimator(estimator_class), X[:120])
    )


@parametrize_public
def test_pickle_and_clone(estimator_class):
    complete = apply_estimator(get_fitted_estimator(estimator_class), X)
    np.testing.assert_array_equal(
        apply_estimator(pickle.loads(pickle.dumps(get_fitted_estimator(estimator_class))), X),
        complete,
    )
    np.testing.assert_array_equal(
        apply_estimator(clone(get_fitted_estimator(estimator_class)).fit(X[:120]), X), complete
    )


@pytest.mark.parametrize(
    "method", ["transform", "predict_std", "predict_detected", "predict_embedding"]
)
def test_promises_hold_when_every_candidate_has_weight(method):
    counts = make_continuous_counts()
    denoiser = StackingDenoiser(random_state=0, n_jobs=1).fit(counts)
    assert all(weight.max() > 0 for weight in denoiser.weights_.values())
    complete = to_array(getattr(denoiser, method)(counts))
    for rows in np.split(np.random.default_rng(0).permutation(600), [1, 3, 40]):
        assert_close(getattr(denoiser, method)(counts[rows]), complete[rows])
    for other in (
        pickle.loads(pickle.dumps(denoiser)),
        clone(denoiser).set_params(n_jobs=2).fit(to_array(counts)),
    ):
        np.testing.assert_array_equal(to_array(getattr(other, method)(counts)), complete)


# Promise 5: a bounded fit.


@parametrize_estimators
@pytest.mark.slow
def test_fit_is_bounded_and_never_makes_the_input_dense(estimator_class):
    subset_counts, _ = make_small_counts(1000, 200)
    many = sp.hstack(
        [sp.vstack([subset_counts] * 20), sp.csr_matrix((20_000, 20_000))], format="csr"
    )
    get_fitted_estimator(estimator_class)
    tracemalloc.start()
    estimator = make_seeded(estimator_class, max_cells=400).fit(many)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(estimator.sample_indices_) == 400
    assert peak < 0.1 * 4 * np.prod(many.shape)


# Promise 6: one seed.


@parametrize_estimators
def test_seed_fixes_the_result_whatever_n_jobs_and_y(estimator_class):
    many, groups = make_small_counts(2500, 100)
    one = make_seeded(estimator_class, n_jobs=1, max_cells=300).fit_transform(many)
    two = make_seeded(estimator_class, n_jobs=2, max_cells=300).fit_transform(many, groups)
    other = estimator_class(random_state=1, max_cells=300).fit_transform(many)
    np.testing.assert_array_equal(to_array(one), to_array(two))
    assert not np.array_equal(to_array(one), to_array(other))


# Promise 7: no invented structure.


@pytest.mark.parametrize("seed", SEEDS)
@parametrize_estimators
@pytest.mark.slow
def test_no_false_pairs_in_data_without_structure(estimator_class, seed):
    noise = make_counts(1500, 2000, setting="unstructured", random_state=seed).counts
    out = estimator_class(random_state=seed).fit_transform(noise)
    assert (to_array(out)[to_array(noise) == 0] > 0).any()
    assert false_pairs(noise, out) <= 0.01


@pytest.mark.parametrize("estimator_class", PARTITIONERS)
@pytest.mark.parametrize("shape", [(30, 50), (100, 3000), (800, 300)])
def test_partitioners_find_one_group_without_structure(estimator_class, shape):
    noise = make_counts(*shape, setting="unstructured", depth_spread=0.7, random_state=0).counts
    assert not make_seeded(estimator_class).fit(noise).labels_.any()


# Promise 9: inspection.


@parametrize_estimators
def test_groups_can_be_inspected(estimator_class):
    estimator = get_fitted_estimator(estimator_class)
    groups = estimator.predict_groups(X)
    np.testing.assert_array_equal(groups[estimator.sample_indices_], estimator.labels_)
    assert adjusted_rand_score(groups, GROUPS) > 0.9


# Promise 10: a fit succeeds whole.


@parametrize_estimators
def test_failed_refit_changes_nothing(estimator_class):
    estimator, wide = copy.deepcopy(get_fitted_estimator(estimator_class)), np.ones((150, 3000))
    expected = to_array(estimator.transform(X))
    with pytest.raises(ValueError, match="NaN"):
        estimator.fit(np.where(np.eye(150, 3000), np.nan, wide))
    np.testing.assert_array_equal(to_array(estimator.transform(X)), expected)
    with pytest.raises(ValueError, match="3000 features"):
        estimator.transform(wide)
    with pytest.raises(ValueError, match="240"):
        estimator.model_.transform_chunk(sp.csr_matrix(wide))


# The values that users bring.


@parametrize_estimators
def test_empty_and_constant_genes_and_empty_cells(estimator_class):
    counts = to_array(X).copy()
    counts[:, 0], counts[:, 1], counts[5] = 0, 3, 0
    counts[5, 9] = 1
    padded = np.insert(counts, [0, 50], 0, axis=0)
    out = make_seeded(estimator_class).fit_transform(padded)
    assert np.isfinite(out).all()
    assert not out[:, 0].any()
    assert not out[[0, 51]].any()
    assert_close(
        np.delete(out, [0, 51], axis=0), make_seeded(estimator_class).fit_transform(counts)
    )


@parametrize_estimators
def test_duplicate_cells_come_out_equal(estimator_class):
    out = to_array(make_seeded(estimator_class).fit_transform(sp.vstack([X, X[:30], X[:1]])))
    assert np.isfinite(out).all()
    assert_close(out[150:180], out[:30])


@parametrize_estimators
@pytest.mark.parametrize("size", [1, 2])
def test_group_of_one_or_two_cells(estimator_class, size):
    odd = np.random.default_rng(0).poisson(
        500 * (np.arange(X.shape[1]) % 9 == 0), (size, X.shape[1])
    )
    out = make_seeded(estimator_class).fit_transform(np.vstack([to_array(X), odd]))
    assert np.isfinite(out).all()
    assert out[-1].sum() == pytest.approx(odd[-1].sum(), rel=0.5)


@parametrize_estimators
def test_thirty_cells_of_fifty_genes(estimator_class):
    panel = to_array(make_small_counts(30, 50)[0])
    assert (make_seeded(estimator_class).fit_transform(panel)[panel == 0] > 0).any()


@parametrize_imputers
@pytest.mark.parametrize("scale", [37.123456789, 30_000_001])
def test_fractions_and_millions_come_back_exactly(estimator_class, scale):
    counts = to_array(X).astype(np.int64) * scale
    out = make_seeded(estimator_class).fit_transform(counts)
    np.testing.assert_array_equal(out[counts > 0], counts[counts > 0])
    assert (out[counts == 0] > 0).any()


def make_noncanonical_csr(X):
    """CSR with stored zeros and unsorted indices."""
    width = X.shape[1]
    indices = np.tile(np.arange(width)[::-1], X.shape[0])
    return sp.csr_matrix((to_array(X)[:, ::-1].ravel(), indices, np.arange(X.shape[0] + 1) * width))


@parametrize_public
@pytest.mark.parametrize(
    "convert",
    [
        lambda X: X.astype(np.uint16),
        lambda X: to_array(X).astype(np.int64),
        lambda X: np.asfortranarray(to_array(X), np.float64),
        sp.csc_matrix,
        sp.coo_array,
        make_noncanonical_csr,
    ],
)
def test_storage_does_not_matter(estimator_class, convert):
    assert_close(
        apply_estimator(make_seeded(estimator_class).fit(convert(X[:120])), convert(X)),
        apply_estimator(get_fitted_estimator(estimator_class), X),
    )


@parametrize_public
@pytest.mark.parametrize("bad", [-0.5, np.nan, np.inf])
@pytest.mark.parametrize("container", [sp.csc_matrix, to_array])
def test_bad_values_are_located(estimator_class, bad, container):
    counts = to_array(X).copy()
    counts[7, 11] = counts[9, 2] = bad
    for call in (
        make_seeded(estimator_class).fit,
        lambda original: apply_estimator(get_fitted_estimator(estimator_class), original),
    ):
        with pytest.raises(ValueError, match=r"row \(cell\) 7, column \(gene\) 11.*raw counts"):
            call(container(counts))


@parametrize_estimators
def test_log_values_are_warned_about_and_counts_are_not(estimator_class):
    with pytest.warns(UserWarning, match="looks log-normalised"):
        make_seeded(estimator_class).fit(LogNormalizer().fit_transform(X))
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        make_seeded(estimator_class).fit_transform(X * 0.73)


@parametrize_imputers
def test_nothing_filled_is_explained(estimator_class):
    with pytest.warns(NothingFilledWarning, match="have no zeros"):
        make_seeded(estimator_class).fit(to_array(X) + 1)
    with pytest.warns(NothingFilledWarning, match="neither the detector nor the smoother"):
        make_seeded(estimator_class, detector="passthrough", smoother="passthrough").fit(X)
    with pytest.warns(NothingFilledWarning, match="no gene is seen in enough cells"):
        out = make_seeded(estimator_class, n_top_genes=50).fit_transform(np.eye(100))
    np.testing.assert_array_equal(out, np.eye(100))


@parametrize_imputers
def test_imputed_genes_are_listed_and_can_be_extended(estimator_class):
    frame = pd.DataFrame(to_array(X)).add_prefix("g")
    few = make_seeded(estimator_class, n_top_genes=50).fit(frame)
    changed = frame.columns[few.filled_mask(frame).any(axis=0)]
    assert set(changed) <= set(few.get_imputed_genes())
    others = frame.drop(columns=few.get_imputed_genes())
    expected = others.columns[((others == 0).mean() - 0.3).abs().argsort()[:10]]
    more = make_seeded(estimator_class, n_top_genes=50, extra_genes=list(expected)).fit(frame)
    assert len(more.genes_) == 60
    assert more.filled_mask(frame)[:, frame.columns.get_indexer(expected)].any()
    assert (
        len(make_seeded(estimator_class, n_top_genes=None).fit(X).genes_)
        == (X.getnnz(axis=0) > 0).sum()
    )
    with pytest.raises(ValueError, match="'G7' not found; did you mean 'g7'"):
        make_seeded(estimator_class, extra_genes=["G7"]).fit(frame)


@parametrize_imputers
def test_filled_mask_marks_imputed_entries(estimator_class):
    mask = get_fitted_estimator(estimator_class).filled_mask(X)
    assert mask.dtype == bool
    np.testing.assert_array_equal(
        to_array(mask), to_array(get_fitted_estimator(estimator_class).transform(X)) != to_array(X)
    )


@parametrize_public
def test_genes_in_another_order_are_rejected(estimator_class):
    frame = pd.DataFrame(to_array(X)).add_prefix("g")
    with pytest.raises(ValueError, match="same order"):
        apply_estimator(make_seeded(estimator_class).fit(frame), frame.iloc[:, ::-1])


@pytest.mark.parametrize(
    ("estimator", "error", "message"),
    [
        (TsImputer(n_top_genes=-1), ValueError, "n_top_genes=-1"),
        (TsImputer(smoother="idw"), ValueError, "smoother='idw'.*'passthrough'"),
        (TsImputer(partitioner=LogNormalizer()), TypeError, "partitioner=.*predict"),
        (TsImputer().set_params(detector__quantile=2), ValueError, "quantile=2"),
        (CPARIImputer(n_neighbors=1.5), TypeError, "n_neighbors=1.5"),
        (CPARIImputer(discount="all"), ValueError, "discount='all'"),
        (CPARIImputer().set_params(smoother__device="gpu9"), ValueError, "device='gpu9'"),
        (StackingDenoiser(genes=[999]), ValueError, "index 999"),
        (StackingDenoiser(genes=["CD4"]), ValueError, "no gene names"),
    ],
)
def test_bad_parameters_are_named(estimator, error, message):
    with pytest.raises(error, match=message):
        estimator.fit(X)
