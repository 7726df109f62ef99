"""Ties in searches, paired differences, failing estimators, and the cache."""

import importlib
import sys
from contextlib import suppress
from functools import partial

import numpy as np
import pytest
from IPython import InteractiveShell
from scipy.stats import ttest_rel
from sklearn.decomposition import PCA
from sklearn.impute import KNNImputer
from sklearn.model_selection import GridSearchCV

from skimpute import TsImputer, plot
from skimpute.metrics import masking_scorer, null_gene_scorer, pair_leak_scorer
from skimpute.model_selection import ConstantFiller, compare, select_within_standard_error
from skimpute.model_selection._ties import compute_interval
from skimpute.report._tuning import select_setting
from skimpute.utils import check_component
from tests.helpers import make_small_counts, to_array

X, GROUPS = make_small_counts()


def build_results(scores, metric="score"):
    return {
        f"split{fold}_test_{metric}": column for fold, column in enumerate(np.transpose(scores))
    }


@pytest.mark.parametrize(
    ("scores", "expected"),
    [
        # The folds differ far more than the settings, but the second setting wins in each.
        ([[1, 5, 9], [1.1, 5.1, 9.1]], 1),
        ([[1, 5, 9], [2, 4, 9.3]], 0),
        ([[2, 2, 2], [2, 2, 2]], 0),
        ([[np.nan, 9, 9], [0, 0, 0], [1, 1, 1]], 2),
        ([[1], [2]], 1),
    ],
)
def test_earliest_setting_within_a_paired_standard_error(scores, expected):
    assert select_within_standard_error(build_results(scores)) == expected


def test_interval_is_that_of_the_paired_t_test():
    first, second = np.random.default_rng(0).normal(size=(2, 5))
    assert compute_interval(first - second) == pytest.approx(
        tuple(ttest_rel(first, second).confidence_interval())
    )


def test_equivalent_settings_tie_and_a_better_one_wins():
    noise, is_valid = np.random.default_rng(0).normal(size=(200, 6, 5)), np.ones(6, bool)
    assert np.mean([select_setting(scores, is_valid) == 0 for scores in noise]) >= 0.95
    noise[:, 1:] += 30
    assert np.mean([select_setting(scores, is_valid) == 1 for scores in noise]) >= 0.95
    noise[0, 4] += 30
    assert select_setting(noise[0], is_valid) == 4
    assert select_setting(noise[0], np.arange(6) != 4) == 1


def test_search_sees_the_controls():
    counts = to_array(X) * (np.arange(240) % 3 == GROUPS[:, None])
    scoring = {"masking": masking_scorer, "leak": pair_leak_scorer, "null": null_gene_scorer}
    rule = partial(select_within_standard_error, metric="null", min_scores={"leak": -0.03})
    search = GridSearchCV(
        ConstantFiller(), {"value": [5, 0]}, scoring=scoring, refit=rule, cv=2
    ).fit(counts)
    assert search.cv_results_["mean_test_leak"][0] < -0.5
    assert search.best_params_ == {"value": 0}
    assert plot.search_results(search).get_xlabel() == "null"
    assert plot.search_results(search.set_params(refit="leak")).get_xlabel() == "leak"


def test_any_estimator_is_compared_and_a_failure_is_a_row():
    counts = X.multiply(np.arange(240) > 0).tocsr()
    table = compare(
        {"knn": KNNImputer(missing_values=0), "broken": ConstantFiller(-1)},
        counts,
        scoring="masking_gain",
    ).set_index("method")
    assert table["error"].notna().tolist() == [False, True, False, False]
    assert "value=-1" in table.loc["broken", "error"]
    assert table.loc["knn", "zeros_filled"] > 0.9
    low, difference, high = table.loc[
        "knn", ["masking_gain_diff_low", "masking_gain_diff", "masking_gain_diff_high"]
    ]
    assert low < difference < high
    assert difference == pytest.approx(
        table.loc["knn", "masking_gain"] - table.loc["unimputed", "masking_gain"]
    )


def test_pca_as_a_smoother_is_explained():
    with pytest.raises(ValueError, match=r"smoother.*same shape"):
        check_component(PCA(5), "smoother")
    with pytest.raises(ValueError, match=r"smoother.*same shape"):
        check_component(PCA(), "smoother")


COMPONENT = """
from skimpute.base import BaseSmoother
LEVEL = {constant}
def compute_level():
    return LEVEL * {factor}
class Flat(BaseSmoother):
    def fit(self, X, y=None):
        self.level_ = compute_level()
        return self
    def transform(self, X):
        return X * 0 + self.level_
"""


def test_cache_follows_the_code_of_a_component(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    levels, n_entries = [], []
    for constant, factor in ((1, 1), (1, 1), (2, 1), (2, 3)):
        (tmp_path / "edited.py").write_text(COMPONENT.format(constant=constant, factor=factor))
        monkeypatch.delitem(sys.modules, "edited", raising=False)
        imputer = TsImputer(
            "passthrough",
            repartitioner="passthrough",
            smoother=importlib.import_module("edited").Flat(),
            memory=tmp_path / "cache",
            random_state=0,
        )
        levels.append(imputer.fit(X).smoothers_[0].level_)
        n_entries.append(len(list(tmp_path.rglob("output.pkl"))))
    assert levels == [1, 1, 2, 6]
    assert np.diff(n_entries).tolist() == [0, 1, 1]


def test_cache_follows_the_cells_of_a_notebook(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "__main__", sys.modules["__main__"])
    shell, levels = InteractiveShell(), []
    shell.run_cell(COMPONENT.format(constant=1, factor=1), store_history=True)
    for cell in (
        "",
        "",
        "def compute_level():\n    return 5",
        "Flat.fit = lambda self, X, y: self",
    ):
        shell.run_cell(cell, store_history=True)
        smoother = shell.user_ns["Flat"]()
        imputer = TsImputer(
            "passthrough", None, "passthrough", smoother, memory=tmp_path, random_state=0
        )
        with suppress(AttributeError):
            levels.append(
                (imputer.fit(X).smoothers_[0].level_, len(list(tmp_path.rglob("output.pkl"))))
            )
    assert [level for level, _ in levels] == [1, 1, 5]
    assert np.diff([count for _, count in levels]).tolist() == [0, 1]
