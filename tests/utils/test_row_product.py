"""`RowProduct` against NumPy."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from skimpute.utils import RowProduct, RowTerm


def make_term(rng, n_rows, n_columns, kind):
    table = rng.normal(size=(rng.integers(1, 40), n_columns))
    indices = rng.integers(len(table), size=(n_rows, 3)) if rng.random() < 0.5 else None
    weights = rng.normal(size=(n_rows, len(table) if indices is None else 3))
    floor = rng.normal(size=n_columns) if kind == "clipped" else None
    term = RowTerm(table, weights, indices, floor, rng.random(n_columns), kind == "factor")
    values = (
        weights @ table if indices is None else np.einsum("ik,ikj->ij", weights, table[indices])
    )
    return term, (values if floor is None else np.maximum(values, floor)) * term.scale


@settings(max_examples=60, deadline=None, derandomize=True)
@given(
    st.integers(0, 1000),
    st.integers(1, 7),
    st.sampled_from([1, 31, 32, 33, 100]),
    st.lists(st.sampled_from(["plain", "clipped", "factor"]), min_size=1, max_size=8),
    st.booleans(),
)
def test_terms_are_applied_in_order(seed, n_rows, n_columns, kinds, has_initial):
    rng = np.random.default_rng(seed)
    initial = rng.normal(size=(n_rows, n_columns)).astype(np.float32) * has_initial
    terms, expected = [], initial.astype(float)
    for kind in kinds:
        term, values = make_term(rng, n_rows, n_columns, kind)
        terms.append(term)
        expected = expected * values if kind == "factor" else expected + values
    row_scales = rng.random(n_rows)
    actual = RowProduct(terms, row_scales).evaluate(initial=initial if has_initial else None)
    tolerance = 1e-5 * np.abs(expected).max() + 1e-5
    np.testing.assert_allclose(actual, expected * row_scales[:, None], atol=tolerance)


def test_row_is_equal_in_any_slice():
    rng = np.random.default_rng(0)
    product = RowProduct(
        [make_term(rng, 9, 70, kind)[0] for kind in ("plain", "clipped", "factor")]
    )
    rows = [product.evaluate(slice(i, i + 1)) for i in range(9)]
    np.testing.assert_array_equal(np.vstack(rows), product.evaluate())


@pytest.mark.parametrize("index", [-1, 2])
def test_index_outside_the_table_is_rejected(index):
    with pytest.raises(ValueError, match="indices below 2"):
        RowTerm(np.ones((2, 5)), np.ones((1, 1)), np.array([[index]])).evaluate()
