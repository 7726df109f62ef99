"""Batch factors: real differences are kept, and none is invented."""

from types import SimpleNamespace

import numpy as np
import pandas as pd
import psutil
import pytest
from sklearn import config_context
from sklearn.frozen import FrozenEstimator
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline

from skimpute import LogNormalizer, StackingDenoiser
from skimpute.metrics import append_null_genes, masking_scorer
from tests.helpers import (
    ESTIMATOR_CLASSES,
    assert_close,
    load_reference_dataset,
    make_small_counts,
    to_array,
)
from tests.measures import compute_log2_fold_change, compute_same_batch_fraction

X, GROUPS = make_small_counts(900)
IS_TREATED = np.random.default_rng(0).random(900) < 0.5
SHIFTED = append_null_genes(X, 30, min_mean=0.3, fold_change=1 + IS_TREATED, random_state=0)
parametrize_estimators = pytest.mark.parametrize("estimator_class", ESTIMATOR_CLASSES)


@parametrize_estimators
@pytest.mark.parametrize("n_batches", [2, 20])
@pytest.mark.slow
def test_random_batches_change_nothing(estimator_class, n_batches):
    """The test for batch effects has the level 1%, so one of the labellings may pass by chance."""
    estimator = estimator_class(random_state=0)
    expected = to_array(estimator.fit_transform(X))
    is_unchanged = [
        np.allclose(to_array(estimator.fit_transform(X, batch=batch)), expected, 2e-4, 1e-5)
        for batch in np.random.default_rng(1).integers(n_batches, size=(4, 900))
    ]
    assert sum(is_unchanged) >= 3


@parametrize_estimators
@pytest.mark.slow
def test_twofold_genes_are_kept_and_rows_stay_independent(estimator_class):
    donors = np.arange(900) % 9
    batch = pd.DataFrame({"donor": donors, "condition": np.where(IS_TREATED, "drug", "none")})
    estimator = estimator_class(random_state=0).fit(SHIFTED, batch=batch)
    imputed = estimator.transform(SHIFTED, batch=batch)
    lower_bound = 0.85
    if estimator_class is not StackingDenoiser:
        # Filling zeros compresses a fold change even if each condition has a model of its own.
        separate = np.empty(SHIFTED.shape)
        for rows in (IS_TREATED, ~IS_TREATED):
            separate[rows] = estimator_class(random_state=0).fit_transform(SHIFTED[rows]).toarray()
        lower_bound = compute_log2_fold_change(separate, IS_TREATED, ~IS_TREATED) - 0.1
    assert lower_bound < compute_log2_fold_change(imputed, IS_TREATED, ~IS_TREATED) < 1.15
    assert_close(estimator.transform(SHIFTED[5:8], batch=batch[5:8]), imputed[5:8])


def test_effect_in_one_cell_type_stays_in_that_type():
    in_type = GROUPS == 0
    counts = append_null_genes(
        X, 30, min_mean=0.5, fold_change=1 + (IS_TREATED & in_type), random_state=0
    )
    denoised = StackingDenoiser(random_state=0).fit_transform(counts, batch=IS_TREATED)
    changes = [
        compute_log2_fold_change(denoised, IS_TREATED & rows, ~IS_TREATED & rows)
        for rows in (in_type, ~in_type)
    ]
    assert changes == pytest.approx([1, 0], abs=0.2)


def test_gene_absent_from_a_batch_stays_absent():
    counts = append_null_genes(X, 30, min_mean=0.1, fold_change=1.0 * IS_TREATED, random_state=0)
    denoised = StackingDenoiser(random_state=0).fit_transform(counts, batch=IS_TREATED)[:, -30:]
    levels = denoised[~IS_TREATED].mean(axis=0) / denoised[IS_TREATED].mean(axis=0)
    assert np.quantile(levels, 0.85) <= 0.02
    # These conditions form separate clusters, so the little that remains is not significant.
    assert levels.max() <= 0.1


def test_batch_outside_the_sample_keeps_its_effect():
    is_rare = np.arange(900) < 20
    counts = append_null_genes(X, 30, min_mean=1, fold_change=1 + 5 * is_rare, random_state=0)
    denoised = StackingDenoiser(max_cells=100, random_state=0).fit_transform(counts, batch=is_rare)
    raw, kept = (
        compute_log2_fold_change(values, is_rare, ~is_rare) for values in (counts, denoised)
    )
    assert kept == pytest.approx(raw, rel=0.15)


def test_effect_in_one_cell_type_is_kept_beside_many_donors():
    donors, in_type = np.random.default_rng(1).integers(60, size=900), GROUPS == 0
    is_treated = donors % 2 == 0
    counts = append_null_genes(
        X, 30, min_mean=0.5, fold_change=1 - 0.75 * (is_treated & in_type), random_state=0
    )
    denoised = StackingDenoiser(random_state=0).fit_transform(
        counts, batch=np.column_stack([donors, is_treated])
    )
    for rows, tolerance in ((in_type, 0.3), (~in_type, 0.1)):
        raw, kept = (
            compute_log2_fold_change(values, is_treated & rows, ~is_treated & rows)
            for values in (counts, denoised)
        )
        assert kept == pytest.approx(raw, abs=tolerance)


def test_numeric_covariate_is_kept_for_values_that_fit_did_not_see():
    age = np.random.default_rng(1).uniform(20, 80, 900)
    counts = append_null_genes(
        X, 30, min_mean=0.5, fold_change=2 ** ((age - 50) / 30), random_state=0
    )
    denoised = (
        StackingDenoiser(random_state=0).fit(counts, batch=age).transform(counts, batch=age + 0.001)
    )
    raw, kept = (
        compute_log2_fold_change(values, age > 50, age <= 50) for values in (counts, denoised)
    )
    assert kept == pytest.approx(raw, rel=0.15)


@pytest.mark.parametrize("n_levels", [90, 300])
def test_small_random_levels_and_single_cells_make_no_factor(n_levels):
    counts = to_array(append_null_genes(X, 30, min_mean=0.01, random_state=0))
    counts[np.arange(30), np.arange(-30, 0)] += counts[:, -30:].sum(axis=0)
    batch = np.random.default_rng(1).integers(n_levels, size=(900, 3))
    plain, batched = (
        StackingDenoiser(random_state=0).fit_transform(counts, batch=labels)[30:] + 1e-4
        for labels in (None, batch)
    )
    assert np.abs(np.log(batched / plain)).max() < np.log(1.5)


def test_memory_for_the_batches_is_checked_before_the_fit(monkeypatch):
    monkeypatch.setattr(StackingDenoiser, "_fit_sample", lambda *_: pytest.fail("fitted"))
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=1000))
    with pytest.raises(MemoryError, match="batch"):
        StackingDenoiser().fit(X, batch=np.arange(900) % 200)


def test_frozen_estimator_receives_batch_through_routing():
    denoiser = StackingDenoiser(random_state=0).fit(SHIFTED, batch=IS_TREATED)
    with config_context(enable_metadata_routing=True):
        pipeline = make_pipeline(FrozenEstimator(denoiser), "passthrough")
        actual = pipeline.fit(SHIFTED, batch=IS_TREATED).transform(SHIFTED, batch=IS_TREATED)
    assert_close(actual, denoiser.transform(SHIFTED, batch=IS_TREATED))


@pytest.mark.filterwarnings("error:.*was fitted with batch")
@parametrize_estimators
@pytest.mark.slow
def test_metadata_routing_through_a_pipeline_and_a_search(estimator_class):
    estimator = estimator_class(random_state=0)
    with config_context(enable_metadata_routing=True):
        pipeline = make_pipeline(estimator, LogNormalizer())
        search = GridSearchCV(pipeline, {}, scoring=masking_scorer, cv=2, error_score="raise")
        actual = search.fit(SHIFTED, batch=IS_TREATED).best_estimator_.transform(
            SHIFTED, batch=IS_TREATED
        )
        GridSearchCV(estimator, {}, cv=2, refit=False, error_score="raise").fit(
            SHIFTED, batch=IS_TREATED
        )
    assert_close(
        actual, LogNormalizer().fit_transform(estimator.fit_transform(SHIFTED, batch=IS_TREATED))
    )


def test_invalid_batches_are_named():
    denoiser = StackingDenoiser(random_state=0)
    with pytest.raises(ValueError, match="for each of the 900 cells"):
        denoiser.fit(X, batch=[0, 1])
    with pytest.raises(ValueError, match="fit had none"):
        denoiser.fit(X).transform(X, batch=IS_TREATED)
    denoiser.fit(SHIFTED, batch=IS_TREATED)
    with pytest.warns(UserWarning, match="labels that fit did not see"):
        denoiser.transform(SHIFTED[:2], batch=["new", "new"])
    with pytest.warns(UserWarning, match="none is given now"):
        denoiser.transform(SHIFTED[:2])


@pytest.mark.slow
@parametrize_estimators
def test_random_batches_do_not_separate_real_cells(estimator_class):
    counts = load_reference_dataset("kang_ifnb", 10)[0]
    batch = np.random.default_rng(0).integers(4, size=counts.shape[0])
    imputed = estimator_class(random_state=0).fit_transform(counts, batch=batch)
    assert compute_same_batch_fraction(imputed, batch) == pytest.approx(0.25, abs=0.03)
