"""Any component in any slot."""

import numpy as np
import pytest
from sklearn.base import BaseEstimator, ClusterMixin, clone
from sklearn.cluster import HDBSCAN, AgglomerativeClustering, KMeans
from sklearn.decomposition import PCA
from sklearn.metrics import adjusted_rand_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer

from skimpute import (
    BlockAutoencoder,
    CPARIImputer,
    FuzzyConsensusPartitioner,
    IDWSmoother,
    JaccardPartitioner,
    LogNormalizer,
    MedianDropoutDetector,
    StackingDenoiser,
    TsImputer,
    UMAPPartitioner,
    ZINBDropoutDetector,
)
from skimpute.base import BaseCandidate, BaseDetector, BasePartitioner
from skimpute.datasets import make_counts
from skimpute.utils import check_component
from tests.helpers import (
    IMPUTER_CLASSES,
    assert_close,
    make_small_counts,
    make_tenfold_depth_counts,
    to_array,
)

OFF = "passthrough"
PARTITIONERS = [
    JaccardPartitioner(),
    UMAPPartitioner(),
    FuzzyConsensusPartitioner(),
    KMeans(3, n_init=5),
    AgglomerativeClustering(3),
    make_pipeline(PCA(5), KMeans(3, n_init=5)),
]
X, _ = make_small_counts(100, 120)


@pytest.mark.filterwarnings("ignore:Nothing was filled")
@pytest.mark.parametrize("estimator_class", IMPUTER_CLASSES)
@pytest.mark.parametrize("partitioner", [*PARTITIONERS, OFF], ids=str)
@pytest.mark.parametrize("detector", [ZINBDropoutDetector(), MedianDropoutDetector(), OFF], ids=str)
@pytest.mark.parametrize("smoother", [IDWSmoother(), BlockAutoencoder(max_epochs=2), OFF], ids=str)
@pytest.mark.slow
def test_all_component_combinations(estimator_class, partitioner, detector, smoother):
    imputer = estimator_class(
        partitioner=partitioner, detector=detector, smoother=smoother, random_state=0
    )
    if estimator_class is TsImputer:
        imputer.set_params(repartitioner=partitioner)
    before, after = to_array(X), to_array(imputer.fit(X[:80]).transform(X))
    np.testing.assert_array_equal(after[before > 0], before[before > 0])
    has_values = smoother != OFF or isinstance(detector, ZINBDropoutDetector)
    assert (after[80:] != before[80:]).any() == has_values
    assert_close(imputer.transform(X[75:85]), after[75:85])


@pytest.mark.parametrize("partitioner", PARTITIONERS, ids=str)
@pytest.mark.parametrize(
    ("estimator_class", "slot"),
    [(TsImputer, "partitioner"), (TsImputer, "repartitioner"), (CPARIImputer, "partitioner")],
)
@pytest.mark.slow
def test_groups_are_recovered_across_tenfold_depths(estimator_class, slot, partitioner):
    counts, groups = make_tenfold_depth_counts()
    imputer = estimator_class(smoother=IDWSmoother(), random_state=0).set_params(
        **{slot: partitioner}
    )
    imputer.fit(counts[:300])
    assert adjusted_rand_score(groups[:300], getattr(imputer, f"{slot}_").labels_) > 0.95
    assert adjusted_rand_score(groups[300:], imputer.predict_groups(counts[300:])) > 0.95


def test_foreign_clusterers_get_dense_logs_of_at_most_2000_genes():
    class Spy(ClusterMixin, BaseEstimator):
        def fit(self, X, y=None):
            self.input_, self.labels_ = X, np.arange(len(X)) % 2 - 1
            return self

    wide, _ = make_small_counts(40, 12_000)
    imputer = CPARIImputer(Spy(), smoother=IDWSmoother()).fit(wide)
    received = imputer.partitioner_.estimator_.input_
    assert isinstance(received, np.ndarray)
    assert received.shape == (40, 2000)
    assert received.max() < np.log1p(wide.sum(axis=1).max())
    assert set(imputer.labels_) == {0, 1}


def test_noise_label_is_a_group_like_any_other():
    imputer = TsImputer(HDBSCAN(min_cluster_size=60, copy=True), repartitioner=OFF).fit(X)
    assert imputer.transform(X).nnz > X.nnz


def test_nested_parameters_reach_default_components():
    imputer = clone(TsImputer().set_params(partitioner__n_top_genes=30, smoother__power=3))
    imputer.fit(X)
    assert imputer.partitioner_.n_top_genes == 30
    assert {smoother.power for smoother in imputer.smoothers_} == {3}
    assert TsImputer().partitioner is None
    with pytest.raises(ValueError, match="because smoother='passthrough'"):
        TsImputer(smoother=OFF).set_params(smoother__power=1)


@pytest.mark.parametrize(
    "params",
    [{"smoother__device": "gpu9"}, {"detector__quantile": 2}, {"smoother": IDWSmoother(-1)}],
)
def test_bad_component_is_rejected_before_any_other_is_fitted(params):
    imputer = CPARIImputer().set_params(**params)
    with pytest.raises(ValueError, match=r"device='gpu9'|quantile=2|power=-1"):
        imputer.fit(X)
    assert not hasattr(imputer, "partitioner_")


def test_components_are_seeded_unless_they_have_a_seed():
    imputer = TsImputer(KMeans(3), repartitioner=KMeans(3, random_state=5), random_state=0).fit(X)
    assert isinstance(imputer.partitioner_.estimator_.random_state, int)
    assert imputer.repartitioner_.estimator_.random_state == 5
    assert imputer.partitioner.random_state is None


@pytest.mark.parametrize(
    ("smoother", "message"),
    [(PCA(2), "must keep the shape"), (FunctionTransformer(lambda X: X * np.nan), "gave NaN")],
)
def test_invalid_smoother_is_named(smoother, message):
    with pytest.raises(ValueError, match=message):
        TsImputer(smoother=smoother).fit_transform(X)


def test_relative_imputation_follows_the_most_correlated_other_cells():
    imputer = CPARIImputer(OFF, smoother=IDWSmoother(), random_state=0).fit(X)
    absolute = to_array(clone(imputer).set_params(n_neighbors=0).fit_transform(X))
    source = to_array(imputer.fill_source(X))
    np.testing.assert_array_equal(source == imputer.ABSOLUTE, absolute != to_array(X))
    np.testing.assert_array_equal(source > 0, to_array(imputer.filled_mask(X)))

    correlations = np.corrcoef(imputer.model_.stages.correlated.points)
    np.fill_diagonal(correlations, -np.inf)
    nearby = (absolute[np.argsort(-correlations, axis=1)[:, :4]] > 0).any(axis=1)
    np.testing.assert_array_equal(source == imputer.RELATIVE, nearby & (absolute == 0))


class ProbabilityDetector(BaseDetector):
    def fit(self, X, y=None):
        return self

    def transform(self, X):
        return np.full(X.shape, 0.01)


class GappedPartitioner(BasePartitioner):
    def fit(self, X, y=None):
        self.labels_ = self.predict(X)
        return self

    def predict(self, X):
        return np.full(X.shape[0], 5)


class NegativeCandidate(BaseCandidate):
    def learn(self, cells, weight, columns):
        return self

    def shares(self, cells):
        return -to_array(cells.counts)


@pytest.mark.parametrize(
    ("role", "component", "message"),
    [
        ("detector", ProbabilityDetector(), "Threshold probabilities"),
        ("partitioner", GappedPartitioner(), "consecutively from 0"),
        ("smoother", PCA(2), "must keep the shape"),
        ("candidate", NegativeCandidate(), "negative fractions"),
    ],
)
def test_invalid_output_is_rejected_by_the_estimator_and_by_check_component(
    role, component, message
):
    estimator = (
        StackingDenoiser(candidates={"own": component})
        if role == "candidate"
        else TsImputer(**{role: component})
    )
    for call in (lambda: estimator.fit(X), lambda: check_component(component, role)):
        with pytest.raises(ValueError, match=message):
            call()


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda X: X - X.mean(axis=0), "depends on the other rows"),
        (lambda X: np.multiply(X, 0, out=X), "modifies its input"),
        (lambda X: X + np.random.default_rng().random(), "random_state"),
    ],
)
def test_check_component_names_the_broken_rule(function, message):
    with pytest.raises(ValueError, match=message):
        check_component(FunctionTransformer(function), "smoother")


def test_built_in_components_pass_check_component():
    roles = {
        "partitioner": PARTITIONERS,
        "detector": [ZINBDropoutDetector(), MedianDropoutDetector()],
        "smoother": [IDWSmoother(), BlockAutoencoder(max_epochs=2)],
        "candidate": StackingDenoiser.default_candidates().values(),
    }
    assert [check_component(component, role) for role in roles for component in roles[role]] == [
        None
    ] * 13


def test_pipeline_forwards_first_values_and_entry_weight():
    counts = make_counts(100, 120, setting="uniform", random_state=0).counts
    components = {"detector": ZINBDropoutDetector(), "smoother": IDWSmoother()}
    wrapped = {slot: make_pipeline(FunctionTransformer(), c) for slot, c in components.items()}
    assert_close(
        *(
            CPARIImputer(**slots, random_state=0).fit_transform(counts)
            for slots in (components, wrapped)
        )
    )
    with pytest.raises(ValueError, match="would not return counts"):
        TsImputer(detector=make_pipeline(LogNormalizer(), ZINBDropoutDetector())).fit(counts)


@pytest.mark.parametrize("estimator_class", IMPUTER_CLASSES)
def test_memory_skips_unchanged_stages_and_gives_the_same_values(
    estimator_class, tmp_path, monkeypatch
):
    imputer = estimator_class(random_state=0).set_params(detector__quantile=0.7)
    expected = imputer.fit_transform(X)
    clone(imputer).set_params(memory=tmp_path, detector__quantile=0.3).fit(X)
    monkeypatch.setattr(type(imputer.partitioner_), "_cluster", lambda *_: pytest.fail("refitted"))
    np.testing.assert_array_equal(
        to_array(imputer.set_params(memory=tmp_path).fit_transform(X)), to_array(expected)
    )


@pytest.mark.parametrize(
    ("slot", "parent"), [("detector", MedianDropoutDetector), ("smoother", BlockAutoencoder)]
)
def test_subclass_of_a_built_in_component_gets_dense_input(slot, parent):
    input_types = set()

    class Subclass(parent):
        def fit(self, X, y=None):
            input_types.add(type(X))
            return super().fit(X)

        def transform(self, X):
            input_types.add(type(X))
            return super().transform(X)

    dense, sparse = (
        CPARIImputer(**{slot: component()}, discount=0, random_state=0).fit_transform(X)
        for component in (Subclass, parent)
    )
    assert input_types == {np.ndarray}
    assert_close(dense, sparse)
