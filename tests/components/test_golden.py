"""Each stage of tsImpute against the arrays stored from the authors' R package."""

from functools import cache

import numpy as np
import pytest
from sklearn.metrics import adjusted_rand_score

from skimpute import (
    IDWSmoother,
    JaccardPartitioner,
    LogNormalizer,
    TsImputer,
    UMAPPartitioner,
    ZINBDropoutDetector,
)
from skimpute.components.partitioners._jaccard import build_top_gene_sets
from tests.helpers import SEEDS, get_reference_path, load_reference_dataset, to_array

pytestmark = pytest.mark.parametrize("name", ["darmanis", "ting"])


@cache
def load_golden(name):
    arrays = dict(np.load(get_reference_path("golden", f"{name}.npz")))
    if name == "darmanis":
        arrays |= np.load(get_reference_path("golden", "darmanis_final.npz"))
    return to_array(load_reference_dataset(name)[0])[:, arrays["gene_idx"]], arrays


def compute_agreement(counts, ours, theirs):
    """Return the Jaccard index of the filled entries, and r of the values that both filled."""
    a, b = (ours > 0) & (counts == 0), (theirs > 0) & (counts == 0)
    return (a & b).sum() / (a | b).sum(), np.corrcoef(np.log1p([ours[a & b], theirs[a & b]]))[0, 1]


@pytest.mark.slow
def test_genes_and_their_order(name):
    genes = TsImputer(*["passthrough", None] * 2).fit(load_reference_dataset(name)[0]).genes_
    expected = load_golden(name)[1]["gene_idx"]
    assert set(genes) == set(expected)
    assert np.corrcoef(np.argsort(genes), np.argsort(expected))[0, 1] > 0.999


def test_top_gene_sets(name):
    counts, arrays = load_golden(name)
    np.testing.assert_array_equal(to_array(build_top_gene_sets(counts, 200)), arrays["top_binary"])


def test_first_partition(name):
    counts, arrays = load_golden(name)
    partitioner = JaccardPartitioner(random_state=0).fit(counts)
    assert adjusted_rand_score(partitioner.labels_, arrays["labels1"]) == 1
    np.testing.assert_allclose(partitioner.silhouettes_[:8], arrays["silhouette1"][:8], atol=1e-3)


def test_zinb_fits_and_first_values(name):
    counts, arrays = load_golden(name)
    initial = np.zeros(counts.shape)
    for group in np.unique(arrays["labels1"]):
        rows = arrays["labels1"] == group
        detector = ZINBDropoutDetector().fit(counts[rows])
        initial[rows] = detector.first_values(counts[rows])
        pi, mean, size = (arrays[f"zinb_{part}"][group] for part in ("pi", "mean", "size"))
        # Where the variance equals the mean, rounding decides in R whether a gene is fitted.
        decided = ~np.isclose(counts[rows].var(axis=0, ddof=1), counts[rows].mean(axis=0))
        np.testing.assert_array_equal(np.isnan(detector.pi_)[decided], np.isnan(pi)[decided])
        both = np.isfinite(detector.pi_ + pi)
        # R starts from a random draw and stops early, so single genes differ.
        assert np.median(np.abs(detector.pi_ - pi)[both]) < 0.1
        assert np.median(np.abs(np.log(detector.mean_ / mean))[both]) < 0.2
        assert np.median(np.abs(np.log(detector.size_ / size))[both]) < 0.3
    overlap, r = compute_agreement(counts, initial, arrays["initial"])
    assert overlap > 0.8
    assert r > 0.8


def test_second_partition(name):
    _, arrays = load_golden(name)
    labels = UMAPPartitioner(random_state=0).fit_predict(arrays["initial"])
    assert adjusted_rand_score(labels, arrays["labels2"]) > 0.9


def test_smoothing(name):
    _, arrays = load_golden(name)
    logs = LogNormalizer(1e6).fit_transform(arrays["initial"])
    expected = np.log1p(arrays["final"] / arrays["initial"].sum(axis=1, keepdims=True) * 1e6)
    for group in np.unique(arrays["labels2"]):
        rows = arrays["labels2"] == group
        errors = np.abs(IDWSmoother().fit_transform(logs[rows]) - expected[rows])
        assert errors[arrays["dropout_mask"][rows]].mean() < 0.03


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.slow
def test_final_result(name, seed):
    counts, arrays = load_golden(name)
    imputed = to_array(TsImputer(random_state=seed).fit_transform(load_reference_dataset(name)[0]))
    overlap, r = compute_agreement(counts, imputed[:, arrays["gene_idx"]], arrays["final"])
    assert overlap >= {"darmanis": 0.80, "ting": 0.90}[name]
    assert r >= {"darmanis": 0.75, "ting": 0.88}[name]
