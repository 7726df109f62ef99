"""The shared numerics and the simulator."""

import numpy as np
import pytest
import scipy.sparse as sp
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays
from scipy.spatial.distance import cdist
from sklearn.metrics import silhouette_score

from skimpute.components.partitioners._jaccard import build_top_gene_sets
from skimpute.imputers._model import merge_fills
from skimpute.utils import (
    ChunkedMatrix,
    cluster_ward,
    compute_gene_moments,
    compute_row_totals,
    draw_sample,
    find_nearest_neighbors,
    hash_rows,
    lookup_row_hashes,
    sample_unbiased_mask,
    sparse_dense_matmul,
    to_csr,
)
from tests.helpers import make_rare_population, to_array

COUNTS = arrays(
    np.float32, array_shapes(min_dims=2, max_dims=2), elements=st.sampled_from([0, 0, 1, 2, 7.5])
)


@given(COUNTS)
def test_sparse_kernels_match_numpy(counts):
    X = to_csr(counts)
    np.testing.assert_array_equal(X.toarray(), counts)
    np.testing.assert_array_equal(compute_row_totals(X), counts.sum(axis=1))
    np.testing.assert_array_equal(sparse_dense_matmul(X, counts.T), counts @ counts.T)
    detected, mean, variance = compute_gene_moments(X)
    np.testing.assert_array_equal(detected, (counts > 0).sum(axis=0))
    np.testing.assert_allclose(mean, counts.mean(axis=0), rtol=1e-6)
    if len(counts) > 1:
        np.testing.assert_allclose(variance, counts.var(axis=0, ddof=1), rtol=1e-5)


@given(COUNTS, st.randoms())
def test_merge_changes_only_zeros(counts, random):
    genes = np.array(random.sample(range(counts.shape[1]), random.randint(1, counts.shape[1])))
    fills = np.float32([[random.choice([0, 0.25]) * (j + 1) for j in genes] for _ in counts])
    expected = counts.copy()
    expected[:, genes] = np.where(counts[:, genes] > 0, counts[:, genes], fills)
    merged = merge_fills(to_csr(counts), genes, fills)
    np.testing.assert_array_equal(merged.toarray(), expected)
    assert merged.has_canonical_format
    assert merged.nnz == np.count_nonzero(expected)


@given(COUNTS, st.integers(1, 5))
def test_top_sets_match_a_stable_sort(counts, size):
    rank = np.argsort(np.argsort(-counts, axis=1, kind="stable"), axis=1)
    np.testing.assert_array_equal(
        to_array(build_top_gene_sets(counts, size)), (rank < size) & (counts > 0)
    )


@given(COUNTS)
def test_row_hashes_match_equal_rows(counts):
    ids = hash_rows(sp.coo_matrix(counts.astype(np.float64)))
    expected = (counts[:, None] == counts).all(axis=2).argmax(axis=1)
    np.testing.assert_array_equal(lookup_row_hashes(ids, hash_rows(counts)), expected)
    assert (lookup_row_hashes(ids, hash_rows(counts + 100)) == -1).all()


def test_nearest_matches_all_distances():
    points = np.random.default_rng(0).normal(size=(600, 7))
    ids = np.arange(600, dtype=np.uint64)
    actual, distances = find_nearest_neighbors(points, points, 5, exclude=(ids, ids))
    np.testing.assert_array_equal(actual, np.argsort(cdist(points, points), axis=1)[:, 1:6])
    np.testing.assert_allclose(distances, np.sort(cdist(points, points), axis=1)[:, 1:6], rtol=1e-5)


def test_silhouettes_match_scikit_learn():
    points = np.random.default_rng(0).normal(size=(60, 2)) + np.repeat([[0], [9], [20]], 20, axis=0)
    labels, scores = cluster_ward(cdist(points, points), 20)
    assert len(set(labels)) == 3
    assert scores[2] == pytest.approx(silhouette_score(points, labels))


def test_sample_ignores_chunk_size_and_empty_cells_and_is_unbiased():
    X, rare, _ = make_rare_population(20_000, 0.002, n_genes=300)
    sample = draw_sample(ChunkedMatrix(X), 1000, np.random.default_rng(0))
    again = draw_sample(
        ChunkedMatrix(sp.vstack([X[:5] * 0, X]), chunk_size=333), 1000, np.random.default_rng(0)
    )
    np.testing.assert_array_equal(sample.indices + 5, again.indices)
    selected = rare[sample.indices]
    assert selected.mean() > 5 * rare.mean()
    assert np.average(selected, weights=sample.weight) == pytest.approx(rare.mean(), rel=0.3)
    thinned = sample_unbiased_mask(sample.weight, np.random.default_rng(0))
    assert selected[thinned].mean() < 3 * rare.mean()
    assert sample_unbiased_mask(sample.weight[selected], np.random.default_rng(0)).mean() > 0.7
