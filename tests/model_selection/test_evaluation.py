"""Splitting, comparing and ablating."""

from functools import partial

import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays
from sklearn.cluster import KMeans

from skimpute import CPARIImputer, StackingDenoiser, TsImputer, plot
from skimpute.datasets import make_counts
from skimpute.metrics import masking_scorer
from skimpute.model_selection import ablate, compare, mask_nonzeros, split_molecules
from tests.helpers import Memorizer, make_small_counts, to_array

X, GROUPS = make_small_counts(100, 120)


@pytest.mark.parametrize("split", [split_molecules, mask_nonzeros])
@given(
    arrays(np.int64, array_shapes(min_dims=2, max_dims=2), elements=st.integers(0, 10**9)),
    st.floats(0, 1),
)
def test_split_sums_to_input(split, counts, fraction):
    first, second = split(counts, fraction, random_state=0)
    np.testing.assert_array_equal(first + second, counts)
    assert min(first.min(), second.min()) >= 0


def test_molecules_split_binomially_and_masks_take_complete_entries():
    ones, tens = (split_molecules(np.full((200, 200), n), 0.2, random_state=0)[1] for n in (1, 10))
    assert [ones.mean(), tens.mean(), tens.var()] == pytest.approx([0.2, 2, 1.6], rel=0.04)
    masked, hidden = mask_nonzeros(sp.csr_array(X), 0.25, random_state=0)
    assert isinstance(hidden, sp.csr_array)
    assert hidden.nnz == round(X.nnz / 4)
    assert masked.multiply(hidden).nnz == 0
    with pytest.raises(ValueError, match="fractional values"):
        split_molecules(X / 3)


@pytest.mark.slow
def test_compare_adds_the_controls_and_does_not_depend_on_n_jobs():
    table = compare({"denoiser": StackingDenoiser()}, X, GROUPS, n_seeds=2)
    assert table["method"].tolist() == ["denoiser", "unimputed", "constant fill"]
    assert table["molecule_gain"].idxmax() == 0
    assert (table["molecule_gain_std"] > 0).all()
    assert table["zeros_filled"][1:].tolist() == [0, 1]
    assert table["total_ratio"][2] == pytest.approx(1 + (to_array(X) == 0).sum() / X.sum())
    assert table["seconds"][0] > 0
    again = compare([("denoiser", StackingDenoiser())], X, GROUPS, n_seeds=2, n_jobs=2)
    pd.testing.assert_frame_equal(
        *(t.filter(regex="^(?!seconds)") for t in (table, again)), rtol=1e-2
    )


def test_memorizer_scores_like_no_imputation():
    scoring = ["molecule_gain", "masking_gain", "held_out_silhouette", "silhouette"]
    fitted = Memorizer().fit(X)
    table = compare({"memoriser": fitted}, X, GROUPS, scoring=scoring, n_seeds=1)[[*scoring, "ari"]]
    np.testing.assert_allclose(table.iloc[0], table.iloc[1], atol=1e-4)
    own = {"own": lambda *arguments: masking_scorer(*arguments)}
    assert compare({"memoriser": fitted}, X, scoring=own, n_seeds=1)["own"][0] <= 1e-6


@pytest.mark.slow
def test_ablating_tsimpute_gives_table_1():
    counts, truth, _ = make_counts(100, 200, 3, de_strength=1.5, random_state=0)
    swaps = {"k-means": {"partitioner": KMeans(3)}}
    table = ablate(TsImputer(), counts, truth=truth, swaps=swaps, n_seeds=1).set_index("method")
    assert table.index.str.contains("Louvain").sum() == 3
    assert {"full", "no smoother", "no detector", "k-means", "unimputed"} <= set(table.index)
    assert (
        table.loc["full", "rmse"]
        < table.loc["no detector", "rmse"]
        < table.loc["unimputed", "rmse"]
    )
    assert table.loc["unimputed", "masking_gain"] == pytest.approx(0, abs=1e-6)


@pytest.mark.slow
def test_ablating_cpari_and_the_denoiser():
    table = ablate(CPARIImputer(), X, scoring=[], n_seeds=1)
    filled = dict(zip(table["method"].str[:4], table["zeros_filled"], strict=True))
    assert 0 < filled["NBNR"] < filled["NBYR"]
    assert 0 < filled["YBNR"] < filled["full"]
    table = ablate(StackingDenoiser(), X, scoring="molecule_gain", n_seeds=1)
    assert "no low_rank" in table["method"].tolist()
    shown = plot.ablation(table).containers[0][0].get_xdata()
    np.testing.assert_array_equal(shown, table["molecule_gain"])


def test_invalid_arguments_are_named():
    with pytest.raises(ValueError, match="Names must differ"):
        compare({"unimputed": TsImputer()}, X)
    with pytest.raises(ValueError, match="one label for each"):
        compare({}, X, GROUPS[:5])
    assert "do not limit its output" in compare({"few": StackingDenoiser(genes=[1])}, X)["error"][0]
    with pytest.raises(TypeError, match="Use compare"):
        ablate(Memorizer(), X)


def test_scorers_with_equal_names_are_all_kept():
    scoring = [partial(masking_scorer, random_state=seed) for seed in (1, 2)]
    table = compare({}, X, scoring=scoring, n_seeds=1)
    assert table["masking_scorer"][1] != table["masking_scorer_2"][1]
