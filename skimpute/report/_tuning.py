"""The default search of ``skimpute tune``."""

import tempfile
import warnings
from typing import Any

import numpy as np
import pandas as pd
from sklearn.base import clone
from sklearn.exceptions import UndefinedMetricWarning
from sklearn.model_selection import ParameterGrid
from sklearn.utils.parallel import Parallel, delayed

from skimpute._anndata import AnnDataSource
from skimpute.denoiser import NoGainWarning
from skimpute.imputers import NothingFilledWarning
from skimpute.metrics import (
    SCORERS,
    TOO_FEW_PAIRS,
    find_control_groups,
    null_gene_scorer,
    pair_leak_scorer,
)
from skimpute.model_selection import (
    compute_interval,
    find_ties,
)
from skimpute.preprocessing import compute_structure_ratio, is_integer_valued
from skimpute.report._advice import NO_STRUCTURE, list_failures
from skimpute.report._assess import BASELINE, select_baseline
from skimpute.utils import CSR, Array, Estimator, make_rng

MAX_TUNING_CELLS = 2000
NO_IMPUTATION = "no imputation"
DEFAULTS = "defaults"
#: Each split hides other molecules or genes of the same cells, as a seed of `compare` does.
_N_SPLITS = 5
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
    """Score no imputation, the defaults and the method's grid on a sample.

    Returns the table, and the advice in words.
    """
    X = source.draw_sample(MAX_TUNING_CELLS, make_rng(seed)).X
    is_molecular = (
        not imputer.describe_outputs().preserves_observed
        and source.count_type == "umi"
        and is_integer_valued(X.data)
    )
    score = "molecule_gain" if is_molecular else "held_out_silhouette"
    controls: dict[str, Any] = {NO_IMPUTATION: "passthrough"}
    if is_molecular:
        # Raw counts always lose at predicting molecules, so a setting must beat this too.
        controls[BASELINE] = select_baseline(X, score, seed)
    labels, steps = find_control_groups(X), dict(controls)
    with tempfile.TemporaryDirectory(prefix="skimpute-tune-") as directory:
        shared = {"memory": directory} if "memory" in imputer.get_params() else {}
        for setting in [dict[str, Any](), *ParameterGrid(_GRIDS[method])]:
            name = " ".join(f"--set {key}={value}" for key, value in setting.items()) or DEFAULTS
            steps[name] = clone(imputer).set_params(**setting, **shared)
        rows = Parallel(n_jobs)(
            delayed(_evaluate_setting)(step, X, labels, score, seed) for step in steps.values()
        )
    scores = np.array([row.pop("scores") for row in rows])
    table = pd.DataFrame(
        {"setting": list(steps), score: scores.mean(axis=1), "std": scores.std(axis=1)}
    ).join(pd.DataFrame(rows))
    ratio, threshold = compute_structure_ratio(X)
    if ratio <= threshold:
        return table, NO_STRUCTURE
    # The best control stands for them all.
    control = int(scores[: len(controls)].mean(axis=1).argmax())
    compared = [control, *range(len(controls), len(steps))]
    return table, _format_advice(table.iloc[compared], scores[compared], method)


def _evaluate_setting(
    estimator: Estimator, X: CSR, labels: Array, score: str, seed: int
) -> dict[str, Any]:
    with warnings.catch_warnings():
        # The table shows these.
        for category in (NothingFilledWarning, NoGainWarning, UndefinedMetricWarning):
            warnings.simplefilter("ignore", category)
        return {
            "scores": [
                SCORERS[score](estimator, X, random_state=seed + i) for i in range(_N_SPLITS)
            ],
            "null_genes": abs(null_gene_scorer(estimator, X, labels, random_state=seed)),
            "pair_leak": abs(pair_leak_scorer(estimator, X, labels, random_state=seed)),
        }


def select_setting(scores: Array, is_valid: Array) -> int:
    """Return the row to advise, of settings x splits ``scores``; row 0 is the control.

    The best of many equivalent settings is often a standard error ahead of an earlier one. So the
    pick must also beat the first valid setting, and then the control, beyond chance.
    """
    pick = int(np.argmax(find_ties(scores, is_valid)))
    for simpler in [*np.flatnonzero(is_valid[1:])[:1] + 1, 0]:
        lower = compute_interval(
            scores[pick] - scores[simpler], 1 - 2 * _FALSE_WINNER_RATE / (len(scores) - 1)
        )[0]
        if simpler < pick and not lower > 0:
            pick = int(simpler)
    return pick


def _format_advice(table: pd.DataFrame, scores: Array, method: str) -> str:
    names, failures = list(table["setting"]), [list_failures(row) for _, row in table.iterrows()]
    is_valid = np.array([True, *(not failure for failure in failures[1:])])
    pick, best = select_setting(scores, is_valid), int(scores.mean(axis=1).argmax())
    if pick == 0 or names[pick] == DEFAULTS:
        ties = find_ties(scores, np.ones(len(scores), bool))
        is_tie = ties[pick] and ties.sum() > 1
        text = (
            f"{'A tie: no' if is_tie else 'No'} valid setting beats '{names[pick]}' beyond chance. "
            f"Use {f'--method {method}' if pick else 'the raw counts'}."
        )
    else:
        text = f"Best: --method {method} {names[pick]}"
    if not is_valid[best]:
        text += f"\n'{names[best]}' has the best score, but {' and '.join(failures[best])}."
    elif np.isnan(table["pair_leak"].iloc[pick]):
        text += f"\n{TOO_FEW_PAIRS}."
    return text
