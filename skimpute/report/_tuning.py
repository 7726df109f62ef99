"""The default search of ``skimpute tune``."""

import tempfile
import warnings
from typing import Any

import numpy as np
import pandas as pd
from sklearn.base import clone
from sklearn.model_selection import GridSearchCV, KFold, ParameterGrid
from sklearn.pipeline import Pipeline
from sklearn.utils.parallel import Parallel, delayed

from skimpute._anndata import AnnDataSource
from skimpute.denoiser import NoGainWarning
from skimpute.imputers import NothingFilledWarning
from skimpute.metrics import (
    MAX_NULL_RATE,
    MAX_PAIR_LEAK,
    find_control_groups,
    held_out_silhouette_scorer,
    molecule_scorer,
    null_gene_scorer,
    pair_leak_scorer,
)
from skimpute.model_selection import (
    compute_interval,
    get_fold_scores,
    select_within_standard_error,
)
from skimpute.preprocessing import is_integer_valued
from skimpute.report._assess import select_baseline
from skimpute.utils import CSR, Array, Estimator, make_rng

MAX_TUNING_CELLS = 2000
NO_IMPUTATION = "no imputation"
DEFAULTS = "defaults"
_N_FOLDS = 5
#: The probability with which any setting may be called better than an equivalent one.
_FALSE_WINNER_RATE = 0.02
#: Each method's settings: the parameters that change its result most, one at a time.
_GRIDS: dict[str, list[dict[str, list[Any]]]] = {
    "tsimpute": [
        {"min_neighbor_fraction": [0.25, 0.5]},
        {
            "min_neighbor_fraction": [0.25],
            "detector__quantile": [0.2, 0.5],
            "smoother__n_neighbors": [5],
            "smoother__n_passes": [1],
        },
    ],
    "cpari": [
        {"min_neighbor_fraction": [0.25, 0.5]},
        {"detector__quantile": [0.25, 0.75]},
        {"n_neighbors": [0]},
    ],
    "stacking": [{"keep_zeros": [False]}, {"low_rank__n_components": [12, 64]}],
}


def search_parameters(
    source: AnnDataSource, imputer: Estimator, method: str, seed: int, n_jobs: int | None
) -> tuple[pd.DataFrame, str]:
    """Cross-validate no imputation, the defaults and the method's grid on a sample.

    Returns the table, and the advice in words.
    """
    X = source.draw_sample(MAX_TUNING_CELLS, make_rng(seed)).X
    settings: list[dict[str, Any]] = [{}, *ParameterGrid(_GRIDS[method])]
    is_molecular = (
        not imputer.describe_outputs().preserves_observed
        and source.count_type == "umi"
        and is_integer_valued(X.data)
    )
    names = [
        " ".join(f"--set {name}={value}" for name, value in setting.items()) or DEFAULTS
        for setting in settings
    ]
    with (
        tempfile.TemporaryDirectory(prefix="skimpute-tune-") as directory,
        warnings.catch_warnings(),
    ):
        warnings.simplefilter("ignore", NothingFilledWarning)
        warnings.simplefilter("ignore", NoGainWarning)
        shared = {"memory": directory} if "memory" in imputer.get_params() else {}
        candidates = [clone(imputer).set_params(**setting, **shared) for setting in settings]
        search = GridSearchCV(
            Pipeline([("impute", imputer)]),
            # Raw counts always lose at predicting molecules, so there the baseline stands for them.
            {
                "impute": [
                    select_baseline(X, "molecule_gain", seed) if is_molecular else "passthrough",
                    *candidates,
                ]
            },
            scoring=molecule_scorer if is_molecular else held_out_silhouette_scorer,
            cv=KFold(min(_N_FOLDS, X.shape[0]), shuffle=True, random_state=seed),
            refit=False,
            n_jobs=n_jobs,
            error_score="raise",
        ).fit(X)
        labels = find_control_groups(X)
        controls = Parallel(n_jobs)(
            delayed(_run_controls)(step, X, labels, seed) for step in ["passthrough", *candidates]
        )
    scores = get_fold_scores(search.cv_results_)
    table = pd.DataFrame(
        {
            "setting": [NO_IMPUTATION, *names],
            "molecule_gain" if is_molecular else "held_out_silhouette": scores.mean(axis=1),
            "std": scores.std(axis=1),
        }
    ).join(pd.DataFrame(controls))
    is_valid = ~(
        (table["null_genes"] > MAX_NULL_RATE) | (table["pair_leak"] > MAX_PAIR_LEAK)
    ).to_numpy()
    is_valid[0] = True
    return table, _format_advice(
        table["setting"][select_setting(scores, is_valid)], is_valid, method
    )


def _run_controls(estimator: Estimator, X: CSR, labels: Array, seed: int) -> dict[str, float]:
    return {
        "null_genes": abs(null_gene_scorer(estimator, X, labels, random_state=seed)),
        "pair_leak": abs(pair_leak_scorer(estimator, X, labels, random_state=seed)),
    }


def select_setting(scores: Array, is_valid: Array) -> int:
    """Return the row to advise, of settings x folds ``scores``; row 0 is no imputation.

    The best of many equivalent settings is often a standard error ahead of an earlier one. So the
    pick must also beat the first valid setting, and then no imputation, beyond chance.
    """
    results = {
        f"split{fold}_test_score": np.where(is_valid, column, np.nan)
        for fold, column in enumerate(scores.T)
    }
    pick = select_within_standard_error(results)
    for simpler in [*np.flatnonzero(is_valid[1:])[:1] + 1, 0]:
        lower = compute_interval(
            scores[pick] - scores[simpler], 1 - 2 * _FALSE_WINNER_RATE / (len(scores) - 1)
        )[0]
        if simpler < pick and not lower > 0:
            pick = int(simpler)
    return pick


def _format_advice(setting: str, is_valid: Array, method: str) -> str:
    failed = (
        f" {np.count_nonzero(~is_valid[1:])} setting(s) fail the null genes or the pair leak, and "
        f"are not advised." * (not is_valid[1:].all())
    )
    if setting == NO_IMPUTATION:
        return f"A tie: no valid setting beats no imputation. Use the raw counts.{failed}"
    if setting == DEFAULTS:
        return f"A tie: nothing beats the defaults. Use --method {method}.{failed}"
    return f"Best: --method {method} {setting}\n{failed.strip()}".strip()
