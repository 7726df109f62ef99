"""One table of several imputers and the controls."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import pandas as pd

from skimpute.model_selection._controls import ConstantFiller
from skimpute.model_selection._evaluation import UNIMPUTED, evaluate_estimators
from skimpute.utils import Estimator, Matrix, Seed

CONSTANT = "constant fill"


def compare(
    imputers: Mapping[str, Estimator] | Sequence[tuple[str, Estimator]],
    X: Matrix,
    y: Any = None,
    *,
    truth: Matrix | None = None,
    scoring: str | Sequence[str] | Mapping[str, Callable[..., float]] | None = None,
    measures: Mapping[str, Callable[[Matrix], float]] | None = None,
    n_seeds: int = 3,
    random_state: Seed = 0,
    n_jobs: int | None = None,
    batch: Any = None,
) -> pd.DataFrame:
    """Score imputers side by side with two controls: no imputation, and zeros filled with 1.

    Data are hidden before each fit, and no imputer is shown ``y`` or ``truth``.

    Parameters
    ----------
    imputers : dict of str to transformer, or list of such pairs
        Each takes counts and returns counts of the same shape. They are cloned. One that
        takes no sparse input gets a dense copy.
    X : matrix of shape (n_cells, n_genes)
        Raw counts. Some controls are dense, so take a sample of a very large matrix.
    y : array of shape (n_cells,), optional
        Known groups; adds the k-means ``ari``.
    truth : matrix of shape (n_cells, n_genes), optional
        Adds ``gene_correlation``, ``cell_correlation``, ``dropout_f1`` and ``rmse``.
    scoring : str, list of str or dict of str to scorer, optional
        Any of ``"molecule_gain"``, ``"masking_gain"``, ``"held_out_silhouette"``,
        ``"silhouette"``, ``"neg_null_genes"`` and ``"neg_pair_leak"``.
        By default the held-out silhouette, and molecules for UMI counts or
        masking for others. A scorer of your own gets a third of the cells, and an imputer
        fitted on the rest.
    measures : dict of str to callable, optional
        Further columns, each a function of the imputed matrix. One that returns a dict gives a
        column for each key.
    n_seeds : int, default=3
        Each seed replaces the imputers' own, and draws what is hidden anew.
    random_state : int, RandomState or None, default=0
    n_jobs : int or None, default=None
        Processes.
    batch : array-like, optional
        Passed to skimpute's estimators.

    Returns
    -------
    DataFrame
        One row per ``method``. Each measure has a column of means; these come first. ``_std``
        is the spread over seeds. There are always ``zeros_filled`` (a fraction), ``total_ratio``
        (imputed over observed counts) and ``seconds`` (of fitting and transforming). ``_diff`` is a
        measure's difference from no imputation, seed by seed, and ``_diff_low`` and ``_diff_high``
        bound its 95% interval over the seeds. ``error`` has the message of an imputer that failed.

    Examples
    --------
    >>> from skimpute import TsImputer
    >>> from skimpute.datasets import make_counts
    >>> X, truth, _ = make_counts(100, 300, random_state=0)
    >>> table = compare({"tsImpute": TsImputer()}, X, truth=truth, n_seeds=1)
    >>> table.sort_values("rmse")["method"].tolist()
    ['tsImpute', 'constant fill', 'unimputed']
    """
    return evaluate_estimators(
        {UNIMPUTED: "passthrough", CONSTANT: ConstantFiller()},
        imputers,
        X,
        y,
        truth=truth,
        scoring=scoring,
        measures=measures,
        n_seeds=n_seeds,
        random_state=random_state,
        n_jobs=n_jobs,
        batch=batch,
    )
