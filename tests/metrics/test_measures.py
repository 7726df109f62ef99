"""The measures, against independent computations."""

import numpy as np
import pytest
import scipy.sparse as sp
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import pearsonr, somersd
from sklearn.metrics import f1_score, recall_score

from skimpute import metrics
from skimpute.datasets import make_counts
from skimpute.metrics import append_null_genes, null_gene_rate, off_target_level
from skimpute.model_selection import mask_nonzeros, split_molecules
from tests.helpers import make_small_counts, to_array

rng = np.random.default_rng(0)
TRUTH = rng.poisson(1.5, (40, 25)).astype(float)
OBSERVED = TRUTH * (rng.random(TRUTH.shape) > 0.4)
IMPUTED = np.where(OBSERVED > 0, OBSERVED, rng.poisson(0.8, TRUTH.shape) * 1.5)
A, B = np.log1p(TRUTH), np.log1p(IMPUTED)


@pytest.mark.parametrize("container", [to_array, sp.csr_matrix])
def test_recovery_measures(container):
    truth, observed, imputed = map(container, (TRUTH, OBSERVED, IMPUTED))
    is_dropout, filled = TRUTH[OBSERVED == 0] > 0, IMPUTED[OBSERVED == 0] > 0
    actual = [
        metrics.dropout_f1(truth, observed, imputed),
        metrics.dropout_sensitivity(truth, observed, imputed),
        metrics.dropout_specificity(truth, observed, imputed),
        metrics.gene_correlation(truth, imputed),
        metrics.cell_correlation(truth, imputed),
        metrics.rmse(truth, imputed),
        metrics.mae(truth, imputed, mask=container(OBSERVED == 0)),
    ]
    assert actual == pytest.approx(
        [
            f1_score(is_dropout, filled),
            recall_score(is_dropout, filled),
            recall_score(~is_dropout, ~filled),
            pearsonr(A, B, axis=0).statistic.mean(),
            pearsonr(A, B, axis=1).statistic.mean(),
            np.sqrt(np.mean((A - B) ** 2)),
            np.abs(A - B)[OBSERVED == 0].mean(),
        ]
    )


@pytest.mark.parametrize("of", ["genes", "cells"])
def test_correlation_matrix_distance(of):
    a, b = (np.corrcoef(values, rowvar=of == "cells") for values in (A, B))
    expected = 1 - np.trace(a @ b) / np.linalg.norm(a) / np.linalg.norm(b)
    assert metrics.correlation_matrix_distance(TRUTH, IMPUTED, of) == pytest.approx(expected)


@given(st.lists(st.tuples(st.integers(0, 3), st.integers(0, 5)), max_size=20))
def test_pos_counts_every_pair(cells):
    cells = [*cells, (0, 1), (1, 1)]
    signs = [np.sign(q - p) for s, p in cells for t, q in cells if s < t]
    assert metrics.pseudotime_ordering_score(*zip(*cells, strict=True)) == pytest.approx(
        np.mean(signs)
    )


def test_differential_expression_f1():
    groups = np.arange(200) % 2
    flat = np.repeat(np.random.default_rng(0).poisson(1000, (100, 10)), 2, axis=0)
    truth, imputed = flat.copy(), flat.copy()
    # Opposite shifts keep the totals, so the other genes are equal in both groups.
    truth[groups == 1] += [200, -200, 200, -200, 0, 0, 0, 0, 0, 0]
    imputed[groups == 1] += [200, -200, 0, 0, 0, 0, 0, 0, 0, 0]
    assert metrics.differential_expression_f1(truth, imputed, groups) == pytest.approx(2 / 3)


def test_false_pairs_counts_the_linked_genes():
    X = to_array(make_counts(1500, 100, setting="unstructured", depth=3000, random_state=0).counts)
    linked = X.copy()
    linked[:, 1:10] = X[:, [0]] / 100
    assert metrics.false_pairs(X, linked) - metrics.false_pairs(X, X) == pytest.approx(
        45 / 4950, abs=0.001
    )


def test_molecule_gain():
    kept, held = map(to_array, split_molecules(make_small_counts()[0], random_state=0))
    genes = (kept + held > 0).sum(axis=0) >= 10
    imputed = kept + 0.3
    q = imputed[:, genes] / imputed[:, genes].sum(axis=1, keepdims=True)
    b = (kept[:, genes].sum(axis=0) + 0.5) / (kept[:, genes].sum(axis=0) + 0.5).sum()
    expected = 1000 * np.average(np.log(0.99 * q / b + 0.01), weights=held[:, genes])
    assert metrics.molecule_gain(kept, held, imputed) == pytest.approx(expected, abs=0.01)


@pytest.mark.parametrize("container", [to_array, sp.csr_matrix])
def test_masking_gain_penalizes_other_zeros(container):
    masked, hidden = mask_nonzeros(TRUTH, 0.3, random_state=0)
    error = np.mean((A - B)[hidden > 0] ** 2) + np.mean(B[TRUTH == 0] ** 2)
    expected = 1 - error / np.mean(A[hidden > 0] ** 2)
    assert metrics.masking_gain(masked, hidden, container(IMPUTED)) == pytest.approx(
        expected, rel=1e-4
    )


def test_matrices_of_different_shapes_are_rejected():
    with pytest.raises(ValueError, match="one shape"):
        metrics.rmse(TRUTH, TRUTH.T)


def test_pos_is_somers_d():
    time, pseudotime = np.random.default_rng(0).integers([[4], [20]], size=(2, 60))
    assert metrics.pseudotime_ordering_score(time, pseudotime) == pytest.approx(
        somersd(time, pseudotime).statistic
    )


def test_negative_controls_detect_a_spread():
    X, groups = make_small_counts(400)
    counts = to_array(append_null_genes(X, 50, random_state=0))
    shifted = counts + np.outer(groups, np.arange(290) >= 270)
    assert [null_gene_rate(values, groups, 50) for values in (counts, shifted)] == pytest.approx(
        [0, 0.4], abs=0.05
    )
    markers = np.tile(
        [[100, 0], [100, 0], [100, 0], [100, 2], [0, 100], [0, 100], [0, 100], [2, 100]], (20, 1)
    )
    spread = np.where(markers > 2, markers - 1, markers + 1)
    assert off_target_level(markers, spread, markers[:, 0] > 2) == pytest.approx(
        ((1 / 100 + 3 / 102) / (2 / 102), 0)
    )
