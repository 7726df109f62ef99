"""Figures of searches, tables and training."""

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from skimpute.plot._axes import BLUE, GREY, escape_labels, prepare_axes
from skimpute.utils import Estimator


def _plot_error_bars(names: Any, means: Any, deviations: Any, label: str, ax: Axes | None) -> Axes:
    texts = escape_labels(names)
    ax = prepare_axes(ax, 4 + 0.07 * max(map(len, texts)), 1.2 + 0.3 * len(texts))
    ax.errorbar(means, range(len(texts)), xerr=deviations, fmt="o", color=BLUE)
    ax.set_yticks(range(len(texts)), texts)
    ax.set(xlabel=escape_labels([label])[0], ylim=(len(texts) - 0.5, -0.5))
    ax.grid(axis="y", linewidth=0.3)
    return ax


def ablation(table: pd.DataFrame, measure: str | None = None, *, ax: Axes | None = None) -> Axes:
    """Plot one measure of a table from `ablate` or `compare`, by default its first.

    Bars are the spread over seeds, and a line marks the unimputed data.

    Examples
    --------
    >>> table = pd.DataFrame({"method": ["full", "unimputed"], "ari": [0.8, 0.6], "ari_std": 0.02})
    >>> ablation(table).get_xlabel()
    'ari'
    """
    measures = [name for name in table if f"{name}_std" in table]
    measure = measure or measures[0]
    if measure not in measures:
        raise ValueError(f"measure={measure!r} is not in the table; choose from {measures}.")
    ax = _plot_error_bars(table["method"], table[measure], table[f"{measure}_std"], measure, ax)
    for value in table.loc[table["method"] == "unimputed", measure]:
        ax.axvline(value, color=GREY, linestyle="--", linewidth=1)
    return ax


def search_results(search: Estimator, metric: str | None = None, *, ax: Axes | None = None) -> Axes:
    """Plot the 25 best settings of a fitted search, with their spread over folds.

    Of several scorers, ``metric`` is by default the one that ``refit`` names, or else the first.

    Examples
    --------
    >>> from sklearn.model_selection import GridSearchCV
    >>> from skimpute.model_selection import ConstantFiller
    >>> from skimpute.metrics import masking_scorer
    >>> search = GridSearchCV(ConstantFiller(), {"value": [0, 1]}, scoring=masking_scorer, cv=2)
    >>> len(search_results(search.fit(np.arange(60).reshape(6, 10))).get_yticks())
    2
    """
    results = search.cv_results_
    known = [key.removeprefix("mean_test_") for key in results if key.startswith("mean_test_")]
    refit = getattr(search.refit, "keywords", {}).get("metric", search.refit)
    metric = metric or (refit if refit in known else known[0])
    if metric not in known:
        raise ValueError(f"metric={metric!r} is not in the search; choose from {known}.")
    means, deviations = results[f"mean_test_{metric}"], results[f"std_test_{metric}"]
    best = np.argsort(-means, kind="stable")[:25]
    names = [
        ", ".join(
            f"{key}={' '.join(str(value).split())}" for key, value in results["params"][i].items()
        )
        for i in best
    ]
    return _plot_error_bars(names, means[best], deviations[best], metric, ax)


def loss_curves(estimator: Estimator, *, ax: Axes | None = None) -> Axes:
    """Plot the training (solid) and validation (dashed) loss of fitted autoencoders.

    ``estimator`` is a `BlockAutoencoder`, or an imputer that has one for each block.

    Examples
    --------
    >>> from skimpute import CPARIImputer
    >>> from skimpute.datasets import make_counts
    >>> imputer = CPARIImputer(random_state=0).fit(make_counts(60, 100, random_state=0).counts)
    >>> loss_curves(imputer).get_xlabel()
    'Epoch'
    """
    smoothers = getattr(estimator, "smoothers_", [estimator])
    if not any(getattr(smoother, "loss_curve_", None) for smoother in smoothers):
        raise ValueError(
            f"{type(estimator).__name__} has no trained BlockAutoencoder; fit one first."
        )
    ax = prepare_axes(ax)
    for block, smoother in enumerate(smoothers):
        training, validation = smoother.loss_curve_, smoother.validation_curve_
        (line,) = ax.plot(range(1, len(training) + 1), training, label=f"block {block}")
        ax.plot(range(1, len(validation) + 1), validation, "--", color=line.get_color())
    ax.set(xlabel="Epoch", ylabel="Loss, relative to the gene means")
    ax.legend(frameon=False)
    return ax
