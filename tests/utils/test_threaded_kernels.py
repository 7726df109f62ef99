"""Kernels that split a large matrix among threads, against NumPy and scikit-learn."""

import numpy as np
import pytest
import scipy.sparse as sp
from hypothesis import given
from hypothesis import strategies as st
from sklearn.decomposition import PCA

from skimpute.preprocessing import invert_log_normalize, log_normalize
from skimpute.utils import (
    PCAProjection,
    compute_gene_moments,
    hash_rows,
    map_row_slices,
    mask_zeros,
    regress_out,
    sparse_dense_matmul,
    sparse_transpose_matmul,
    take_columns,
    take_entries,
    to_csr,
    to_dense,
    use_threads,
)
from skimpute.utils.sparsefuncs import clip_columns, scale_entries

RNG = np.random.default_rng(0)
#: Large enough for four tasks, with empty rows at both ends.
COUNTS = np.pad(RNG.poisson(0.8, (2001, 1000)), ((3, 3), (0, 0))).astype(np.float32)
X = to_csr(COUNTS)
ROW_FACTORS, COLUMN_FACTORS = RNG.random(len(COUNTS)), to_dense(RNG.random(1000) * 3)
LEFT, RIGHT = RNG.random((len(COUNTS), 37)), RNG.random((1000, 37))
COLUMNS = np.flatnonzero(COLUMN_FACTORS > 2)


def compute_residuals():
    residuals = COUNTS.copy()
    regress_out(residuals, LEFT)
    return residuals


OPERATIONS = {
    "to_dense": (lambda: to_dense(X), lambda: COUNTS),
    "mean": (
        lambda: compute_gene_moments(X, ROW_FACTORS).mean,
        lambda: ROW_FACTORS @ COUNTS / len(COUNTS),
    ),
    "matmul": (lambda: sparse_dense_matmul(X, RIGHT), lambda: COUNTS @ RIGHT),
    "transposed": (lambda: sparse_transpose_matmul(X, LEFT), lambda: COUNTS.T @ LEFT),
    "columns": (lambda: take_columns(X, COLUMNS).toarray(), lambda: COUNTS[:, COLUMNS]),
    "scale": (
        lambda: scale_entries(X, ROW_FACTORS, COLUMN_FACTORS).toarray(),
        lambda: COUNTS * np.outer(ROW_FACTORS, COLUMN_FACTORS),
    ),
    "clip": (
        lambda: clip_columns(X, COLUMN_FACTORS).toarray(),
        lambda: np.minimum(COUNTS, COLUMN_FACTORS),
    ),
    "residuals": (compute_residuals, lambda: COUNTS - LEFT @ np.linalg.lstsq(LEFT, COUNTS)[0]),
}


@pytest.mark.parametrize("name", OPERATIONS)
def test_result_matches_numpy_for_any_thread_count(name):
    compute, compute_expected = OPERATIONS[name]
    results = []
    for n_jobs in (1, 3):
        with use_threads(n_jobs):
            results.append(compute())
    np.testing.assert_array_equal(*results)
    np.testing.assert_allclose(results[0], compute_expected(), rtol=1e-5, atol=1e-5)


def test_large_matrix_is_split_and_hashes_do_not_depend_on_it():
    assert len(map_row_slices(lambda rows: rows, X.shape[0], X.nnz)) == 4
    np.testing.assert_array_equal(hash_rows(X)[995:1010], hash_rows(X[995:1010]))


@given(st.integers(1, 70), st.integers(0, 100))
def test_products_of_any_width(width, seed):
    rng = np.random.default_rng(seed)
    counts, right = rng.poisson(0.5, (9, 9)), rng.integers(-9, 9, (9, width))
    np.testing.assert_array_equal(sparse_dense_matmul(to_csr(counts), right), counts @ right)
    np.testing.assert_array_equal(sparse_transpose_matmul(to_csr(counts), right), counts.T @ right)


@given(st.integers(0, 100))
def test_entries_and_zeros_match_dense_indexing(seed):
    values, pattern = np.random.default_rng(seed).poisson(0.6, (2, 6, 7))
    for matrix in (values, to_csr(values)):
        np.testing.assert_array_equal(take_entries(matrix, to_csr(pattern)), values[pattern > 0])
    genes = pattern[0] > 0
    np.testing.assert_array_equal(mask_zeros(to_csr(values), genes), (values == 0) & genes)


@pytest.mark.parametrize("level", [0.03, 30], ids=["sparse", "dense"])
@pytest.mark.parametrize("standardize", [False, True])
def test_principal_components_match_scikit_learn(level, standardize):
    rng = np.random.default_rng(0)
    counts = rng.poisson(level * rng.lognormal(0, 1.5, (4, 200))[rng.integers(4, size=900)])
    counts[:, 0] = 7
    projection = PCAProjection(
        to_csr(counts), 3, 0, genes=np.arange(200), standardize=standardize, n_iter=8
    )
    values = counts
    if standardize:
        values = np.minimum(counts, counts.mean(axis=0) + 10 * counts.std(axis=0, ddof=1))
        values = values[:, values.std(axis=0) > 0]
        values = values / values.std(axis=0)
    expected = PCA(3, svd_solver="full").fit_transform(values)
    np.testing.assert_allclose(
        abs(projection.transform(to_csr(counts))), abs(expected), atol=1e-3 * expected.std()
    )


@pytest.mark.parametrize("container", [np.array, sp.csr_matrix])
def test_logarithms_are_accurate_over_all_magnitudes(container):
    values = np.geomspace(1e-12, 1e4, 200_000, dtype=np.float32).reshape(100, -1)
    logs = to_dense(log_normalize(container(values), 1e4, np.full(100, 1e4)))
    np.testing.assert_allclose(logs, np.log1p(values.astype(float)), rtol=1e-6)
    restored = invert_log_normalize(logs, 1e4, np.full(100, 1e4))
    np.testing.assert_allclose(restored, values, rtol=3e-6, atol=3e-7)
