"""The scorers: in searches, against cheats, and against leaks."""

import numpy as np
import pandas as pd
import pytest
from sklearn.base import clone
from sklearn.cluster import AgglomerativeClustering, KMeans
from sklearn.decomposition import PCA
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import silhouette_score
from sklearn.mixture import GaussianMixture
from sklearn.model_selection import GridSearchCV, KFold, cross_val_score, train_test_split
from sklearn.pipeline import Pipeline, make_pipeline

from skimpute import CPARIImputer, IDWSmoother, LogNormalizer, StackingDenoiser, TsImputer
from skimpute.datasets import make_counts
from skimpute.metrics import (
    held_out_silhouette_scorer,
    masking_gain,
    masking_scorer,
    molecule_scorer,
    silhouette_scorer,
)
from skimpute.model_selection import ConstantFiller, mask_nonzeros
from tests.helpers import (
    ESTIMATOR_CLASSES,
    IMPUTER_CLASSES,
    Collapser,
    Memorizer,
    load_reference_dataset,
    make_small_counts,
    to_array,
)
from tests.search_grid import SIMULATIONS, run_grid_search

SCORERS = [silhouette_scorer, held_out_silhouette_scorer, molecule_scorer, masking_scorer]
parametrize_scorers = pytest.mark.parametrize("scorer", SCORERS)
X, GROUPS = make_small_counts()
FOLDS = KFold(2, shuffle=True, random_state=0)


def score_held_out(scorer, imputer, X):
    train, test = train_test_split(X, test_size=1 / 3, random_state=0)
    return scorer(imputer if imputer == "passthrough" else imputer.fit(train), test)


@pytest.mark.slow
def test_searches_over_parameters_and_components():
    grids = {
        TsImputer: [
            {"partitioner__n_top_genes": [20, 60], "smoother__n_passes": [1]},
            {"partitioner": [KMeans(3), "passthrough"]},
        ],
        CPARIImputer: [{"smoother__max_epochs": [2, 5]}, {"smoother": [IDWSmoother()]}],
        StackingDenoiser: [{"neighbors__n_neighbors": [3, 30]}],
    }
    scoring = {scorer.__name__: scorer for scorer in SCORERS}
    for estimator_class, grid in grids.items():
        search = GridSearchCV(
            estimator_class(),
            grid,
            scoring=scoring,
            refit="masking_scorer",
            cv=FOLDS,
            n_jobs=2,
            error_score="raise",
        ).fit(X)
        scores = pd.DataFrame(search.cv_results_).filter(like="mean_test")
        assert np.isfinite(scores).all(axis=None)
        assert scores["mean_test_molecule_scorer"].nunique() == len(scores)


@pytest.mark.parametrize("estimator_class", ESTIMATOR_CLASSES)
def test_classifier_after_the_imputer(estimator_class):
    model = make_pipeline(
        estimator_class(random_state=0), LogNormalizer(), PCA(10), LogisticRegression()
    )
    assert cross_val_score(model, X, GROUPS, cv=FOLDS, error_score="raise").min() > 0.95


@parametrize_scorers
@pytest.mark.parametrize(
    "last", [[], [KMeans(3, random_state=0)], [AgglomerativeClustering(3)]], ids=str
)
@pytest.mark.slow
def test_pipelines_and_containers(scorer, last):
    model = make_pipeline(TsImputer(random_state=0), LogNormalizer(), PCA(5, random_state=0), *last)
    frame = pd.DataFrame(to_array(X)).add_prefix("g")
    scores = [
        scorer(clone(model).fit(counts[:100]), counts[100:]) for counts in (X, to_array(X), frame)
    ]
    assert scores == pytest.approx([scores[0]] * 3, rel=1e-3)
    if not last:
        assert scores[0] == pytest.approx(scorer(model[0].fit(X[:100]), X[100:]))


@parametrize_scorers
@pytest.mark.parametrize("n_cells", [1, 2, 5, 50])
@pytest.mark.parametrize("last", [KMeans(1), AgglomerativeClustering(3), "passthrough"], ids=str)
def test_one_cluster_or_a_small_fold_has_a_score(scorer, n_cells, last):
    steps = {"impute": ConstantFiller(0.1), "log": LogNormalizer(), "pca": PCA(3), "last": last}
    assert np.isfinite(scorer(Pipeline(list(steps.items())).fit(X[:100]), X[-n_cells:]))


def test_silhouette_is_the_usual_one_and_can_be_fooled():
    points = PCA(30).fit_transform(to_array(LogNormalizer().fit_transform(X)))
    usual = silhouette_score(points, GROUPS)
    assert silhouette_scorer("passthrough", X, GROUPS) == pytest.approx(usual, abs=0.005)
    assert score_held_out(silhouette_scorer, Collapser(), X) > 0.99


@pytest.mark.parametrize("name", ["pbmc3k", "darmanis"])
@pytest.mark.slow
def test_collapser_loses_on_held_out_genes(name):
    counts = load_reference_dataset(name)[0]
    valid_imputers = [
        "passthrough",
        *(estimator_class(random_state=0) for estimator_class in ESTIMATOR_CLASSES),
    ]
    degenerate, *others = (
        score_held_out(held_out_silhouette_scorer, i, counts)
        for i in [Collapser(), *valid_imputers]
    )
    assert degenerate < 0.1 * min(others)


@pytest.mark.parametrize("degenerate", [Collapser(), ConstantFiller()], ids=str)
@pytest.mark.slow
def test_degenerate_imputers_gain_no_molecules(degenerate):
    assert score_held_out(molecule_scorer, degenerate, load_reference_dataset("pbmc3k")[0]) <= 0


@pytest.mark.parametrize("setting", ["logistic", "uniform"])
def test_constant_loses_on_masking(setting):
    counts = make_counts(setting=setting, random_state=0).counts
    constant = score_held_out(masking_scorer, ConstantFiller(), counts)
    assert all(
        score_held_out(masking_scorer, estimator_class(random_state=0), counts) > constant
        for estimator_class in IMPUTER_CLASSES
    )


@parametrize_scorers
@pytest.mark.parametrize("cells", [slice(100, None), slice(100)], ids=["new", "memorised"])
def test_memorising_gains_nothing(scorer, cells):
    score, unimputed = (
        scorer(model, X[cells]) for model in (Memorizer().fit(X[:100]), "passthrough")
    )
    assert score <= unimputed + 1e-6


@pytest.mark.parametrize("scorer", SCORERS[1:])
@pytest.mark.slow
def test_our_estimators_are_refitted_on_cells_that_they_saw(scorer):
    denoiser = StackingDenoiser(random_state=0)
    assert scorer(clone(denoiser).fit(X), X) == scorer(denoiser, X)


def test_memoriser_would_gain_if_it_could_leak():
    masked, hidden = mask_nonzeros(X, random_state=0)
    assert masking_gain(masked, hidden, Memorizer().fit(X).transform(masked)) > 0.9


@pytest.mark.parametrize("name", SIMULATIONS)
@pytest.mark.slow
def test_grid_search_selects_near_best_ari(name):
    counts, _, groups = make_counts(**SIMULATIONS[name], random_state=0)
    table = run_grid_search(counts, groups, seed=0)
    assert np.isfinite(table["score"]).all()
    assert table["score"].idxmax() not in ("collapser", "constant")
    assert table["ari"].drop("collapser").max() - table["ari"].drop("collapser").min() > 0.1
    assert table["ari"][table["score"].idxmax()] >= table["ari"].max() - 0.05


def test_fractions_cannot_be_scored_by_molecules():
    with pytest.raises(ValueError, match="fractional values, such as TPM"):
        molecule_scorer("passthrough", X * 0.37)


@pytest.mark.parametrize("scorer", SCORERS[:2])
def test_any_last_step_with_fit_predict_is_the_clusterer(scorer):
    models = [
        make_pipeline(
            ConstantFiller(0), LogNormalizer(), PCA(5), GaussianMixture(k, random_state=0)
        )
        for k in (1, 3, 10)
    ]
    one, three, ten = (scorer(model, X) for model in models)
    assert one == 0 < ten < three


@pytest.mark.parametrize("scorer", SCORERS[:2])
def test_clusterer_error_on_a_small_fold_is_raised(scorer):
    model = make_pipeline(
        ConstantFiller(0), LogNormalizer(), AgglomerativeClustering(3, metric="cosine")
    )
    with pytest.raises(ValueError, match="Ward can only work"):
        scorer(model, X[:40])


def test_frozen_memorizer_is_refitted():
    assert masking_scorer(FrozenEstimator(Memorizer().fit(X)), X) <= 1e-6


@pytest.mark.parametrize("estimator_class", ESTIMATOR_CLASSES)
def test_score_is_the_held_out_silhouette(estimator_class):
    estimator = estimator_class(random_state=0).fit(X[:100])
    assert estimator.score(X[100:]) == held_out_silhouette_scorer(estimator, X[100:]) > 0
