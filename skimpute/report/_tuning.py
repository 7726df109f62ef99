"""The default search of ``skimpute tune``."""

import tempfile
import warnings
from typing import Any

import pandas as pd
from sklearn.base import clone
from sklearn.model_selection import GridSearchCV, KFold, ParameterGrid
from sklearn.pipeline import Pipeline
from sklearn.utils import get_tags

from skimpute._anndata import AnnDataSource
from skimpute.imputers import NoGainWarning, NothingFilledWarning
from skimpute.metrics import held_out_silhouette_scorer, molecule_scorer
from skimpute.model_selection import PooledBaseline
from skimpute.preprocessing import is_integer_valued
from skimpute.utils import Estimator, make_rng

MAX_TUNING_CELLS = 2000
NO_IMPUTATION = "no imputation"
#: Each method's grid, over the parameters that change its result most. It includes the defaults.
_GRIDS: dict[str, dict[str, list[Any]]] = {
    "tsimpute": {
        "detector__quantile": [0.2, 0.5],
        "smoother__n_neighbors": [None, 5],
        "smoother__n_passes": [10, 1],
    },
    "cpari": {"detector__quantile": [0.5, 0.25, 0.75], "n_neighbors": [4, 0]},
    "stacking": {"neighbors__n_neighbors": [24, 8], "low_rank__n_components": [32, 12, 64]},
}


def search_parameters(
    source: AnnDataSource, imputer: Estimator, method: str, seed: int, n_jobs: int | None
) -> pd.DataFrame:
    """Cross-validate the method's grid and no imputation on a sample; best row first."""
    sample = source.draw_sample(MAX_TUNING_CELLS, make_rng(seed))
    X, settings = sample.X, list(ParameterGrid(_GRIDS[method]))
    is_molecular = (
        not get_tags(imputer).preserves_observed
        and source.count_type == "umi"
        and is_integer_valued(X.data)
    )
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
            {"impute": [*candidates, PooledBaseline() if is_molecular else "passthrough"]},
            scoring=molecule_scorer if is_molecular else held_out_silhouette_scorer,
            cv=KFold(3, shuffle=True, random_state=seed),
            refit=False,
            n_jobs=n_jobs,
            error_score="raise",
        ).fit(X)
    options = [
        " ".join(f"--set {name}={value}" for name, value in setting.items()) for setting in settings
    ]
    results = search.cv_results_
    table = pd.DataFrame(
        {
            "setting": [*options, NO_IMPUTATION],
            "molecule_gain" if is_molecular else "held_out_silhouette": results["mean_test_score"],
            "std": results["std_test_score"],
        }
    )
    return table.sort_values(table.columns[1], ascending=False, kind="stable")
