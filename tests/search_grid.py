"""A grid of valid and degenerate settings, and simulations on which their ARI differs."""

import numpy as np
import pandas as pd
from sklearn.base import clone
from sklearn.model_selection import GridSearchCV, KFold
from sklearn.pipeline import Pipeline

from skimpute import CPARIImputer, IDWSmoother, StackingDenoiser, TsImputer
from skimpute.metrics import held_out_silhouette_scorer, kmeans_ari
from skimpute.model_selection import ConstantFiller, select_within_standard_error
from tests.helpers import Collapser

_SIZE = {"n_cells": 600, "n_genes": 1000, "n_groups": 4}
SIMULATIONS = {
    "logistic dropout": _SIZE | {"setting": "logistic", "dropout_mid": 3, "de_strength": 0.6},
    "uniform dropout": _SIZE | {"setting": "uniform", "dropout_rate": 0.4, "de_strength": 0.6},
    "shallow UMI": _SIZE | {"setting": "umi", "depth": 400, "de_strength": 0.6},
}
OFF = "passthrough"
SETTINGS = {
    "unimputed": OFF,
    "tsimpute": TsImputer(),
    "tsimpute, one group": TsImputer(OFF, repartitioner=OFF),
    "tsimpute, no detector": TsImputer(detector=OFF),
    "tsimpute, no smoother": TsImputer(smoother=OFF),
    "tsimpute, 100 genes": TsImputer(n_top_genes=100),
    "tsimpute, local": TsImputer(smoother=IDWSmoother(n_passes=1, n_neighbors=5)),
    "cpari": CPARIImputer(),
    "cpari, paper's loss": CPARIImputer(discount=0),
    "stacking": StackingDenoiser(),
    "collapser": Collapser(),
    "constant": ConstantFiller(),
}


def build_settings(seed):
    settings = [s if s == OFF else clone(s) for s in SETTINGS.values()]
    for setting in settings:
        if hasattr(setting, "random_state"):
            setting.set_params(random_state=seed)
    return settings


def run_grid_search(X, labels, seed):
    """Return each setting's cross-validated score, its true ARI, and whether it is the pick."""
    settings = build_settings(seed)
    search = GridSearchCV(
        Pipeline([("impute", OFF)]),
        {"impute": settings},
        scoring=held_out_silhouette_scorer,
        cv=KFold(3, shuffle=True, random_state=seed),
        refit=False,
        error_score="raise",
    ).fit(X)
    ari = [kmeans_ari(X if s == OFF else s.fit_transform(X), labels, n_seeds=1) for s in settings]
    return pd.DataFrame(
        {
            "score": search.cv_results_["mean_test_score"],
            "ari": ari,
            "is_pick": np.arange(len(ari)) == select_within_standard_error(search.cv_results_),
        },
        SETTINGS,
    )
