"""Running imputers over several seeds, into the table of `compare` and `ablate`."""

import time
import warnings
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import scipy.sparse as sp
from sklearn.base import clone
from sklearn.utils import _safe_indexing
from sklearn.utils.parallel import Parallel, delayed

from skimpute import metrics
from skimpute.core import PipelineAdapter
from skimpute.denoiser import NoGainWarning
from skimpute.imputers import NothingFilledWarning
from skimpute.metrics import SCORERS
from skimpute.model_selection._ties import compute_interval
from skimpute.preprocessing import is_integer_valued, is_umi_like
from skimpute.utils import (
    CSR,
    Estimator,
    Matrix,
    Seed,
    check_counts,
    check_imputed,
    check_number,
    clone_with_seed,
    compute_row_totals,
    draw_seed,
    make_rng,
    safe_divide,
    take_entries,
    use_threads,
)

UNIMPUTED = "unimputed"
#: Columns that describe a result, and are not compared with those of no imputation.
_DESCRIPTIVE_COLUMNS = ("zeros_filled", "total_ratio", "seconds")


def select_scorer_name(counts: CSR) -> str:
    """Name the score that suits the counts: molecules for UMIs, otherwise masking."""
    return (
        "molecule_gain"
        if is_integer_valued(counts.data) and is_umi_like(counts)
        else "masking_gain"
    )


class _Evaluation(NamedTuple):
    """The data, and what to measure of each imputer."""

    X: Matrix
    y: Any
    batch: Any
    truth: Matrix
    scoring: Mapping[str, Callable[..., float]]
    measures: Mapping[str, Callable[[Matrix], float]]

    def run(self, imputer: Estimator, seed: int) -> dict[str, Any]:
        """Return the measures, or the ``error``; an error without any imputer is raised."""
        try:
            return self._measure(imputer, seed)
        except Exception as error:
            if isinstance(imputer, str):
                raise
            return {"error": f"{type(error).__name__}: {error}"}

    def _measure(self, imputer: Estimator, seed: int) -> dict[str, float]:
        if hasattr(imputer, "get_params"):
            imputer = clone_with_seed(imputer, seed, override=True)
        with warnings.catch_warnings():
            # The table's columns show both.
            warnings.simplefilter("ignore", NothingFilledWarning)
            warnings.simplefilter("ignore", NoGainWarning)
            scores = {name: self._score(s, imputer, seed) for name, s in self.scoring.items()}
            start = time.perf_counter()
            imputed = PipelineAdapter(imputer, self.X, self.batch).impute(self.X)
        seconds = time.perf_counter() - start
        with use_threads(None):
            return scores | self._compute_measures(check_imputed(imputed)) | {"seconds": seconds}

    def _score(self, scorer: Callable[..., float], imputer: Estimator, seed: int) -> float:
        if scorer in SCORERS.values():
            # Given an unfitted imputer, these hide their data before they fit it.
            return scorer(imputer, self.X, self.y, random_state=seed, batch=self.batch)
        order = np.random.default_rng(seed).permutation(self.X.shape[0])
        test, train = np.sort(order[::3]), np.setdiff1d(order, order[::3])
        if not isinstance(imputer, str):
            imputer = clone(imputer, safe=False).fit(_safe_indexing(self.X, train), None)
        y = None if self.y is None else self.y[test]
        return scorer(imputer, _safe_indexing(self.X, test), y)

    def _compute_measures(self, imputed: Matrix) -> dict[str, float]:
        row: dict[str, Any] = {}
        for name, measure in self.measures.items():
            value = measure(imputed)
            row |= value if isinstance(value, Mapping) else {name: float(value)}
        if self.y is not None:
            row["ari"] = metrics.kmeans_ari(imputed, self.y)
        if self.truth is not None:
            row["gene_correlation"] = metrics.gene_correlation(self.truth, imputed)
            row["cell_correlation"] = metrics.cell_correlation(self.truth, imputed)
            row["dropout_f1"] = metrics.dropout_f1(self.truth, self.X, imputed)
            row["rmse"] = metrics.rmse(self.truth, imputed)
        counts = check_counts(self.X)
        stored = np.count_nonzero(imputed != 0) if isinstance(imputed, np.ndarray) else imputed.nnz
        filled = stored - np.count_nonzero(take_entries(imputed, counts))
        row["zeros_filled"] = float(safe_divide(float(filled), np.prod(counts.shape) - counts.nnz))
        row["total_ratio"] = float(
            safe_divide(compute_row_totals(imputed).sum(), compute_row_totals(counts).sum())
        )
        return row


def evaluate_estimators(
    controls: Mapping[str, Estimator],
    imputers: Any,
    X: Matrix,
    y: Any,
    *,
    truth: Matrix = None,
    scoring: Any = None,
    measures: Any = None,
    n_seeds: int = 3,
    random_state: Seed = 0,
    n_jobs: int | None = None,
    batch: Any = None,
) -> pd.DataFrame:
    """Run the imputers and then the controls; the parameters are those of `compare`."""
    named = [*(imputers.items() if isinstance(imputers, Mapping) else imputers), *controls.items()]
    names = [name for name, _ in named]
    if len(set(names)) < len(names):
        raise ValueError(f"Names must differ from each other and from {list(controls)}: {names}.")
    check_number("n_seeds", n_seeds, 1)
    counts = check_counts(X)
    if y is not None and np.shape(y) != (counts.shape[0],):
        raise ValueError(f"y must have one label for each of the {counts.shape[0]} cells.")
    if scoring is None:
        scoring = [select_scorer_name(counts), "held_out_silhouette"]
    if not isinstance(scoring, Mapping):
        scoring = [scoring] if isinstance(scoring, str) or callable(scoring) else scoring
        named_scorers = [_resolve_scorer(scorer) for scorer in scoring]
        scoring, name_counts = {}, Counter[str]()
        for name, scorer in named_scorers:
            name_counts[name] += 1
            scoring[name if name_counts[name] == 1 else f"{name}_{name_counts[name]}"] = scorer
    X = counts if sp.issparse(X) else X if hasattr(X, "shape") else np.asarray(X)
    y = None if y is None else pd.factorize(np.asarray(y), use_na_sentinel=False)[0]
    evaluation = _Evaluation(X, y, batch, truth, scoring, measures or {})
    rng = make_rng(random_state)
    seeds = [draw_seed(rng) for _ in range(n_seeds)]
    runs = Parallel(n_jobs)(
        delayed(evaluation.run)(step, seed) for _, step in named for seed in seeds
    )
    return _summarize_runs(pd.DataFrame(runs), names)


def _summarize_runs(runs: pd.DataFrame, names: list[str]) -> pd.DataFrame:
    """Return one row per method, from its consecutive ``runs``, one per seed."""
    methods = np.arange(len(runs)) * len(names) // len(runs)
    runs = runs.assign(error=runs["error"].astype(object) if "error" in runs else None)
    texts = runs.select_dtypes(exclude="number")
    table: dict[str, Any] = {"method": names}
    spreads, differences = {}, {}
    for name, column in runs.drop(columns=texts.columns).items():
        by_method = column.groupby(methods)
        table[name] = by_method.mean()
        spreads[f"{name}_std"] = by_method.std().fillna(0).where(table[name].notna())
        if name not in _DESCRIPTIVE_COLUMNS:
            values = column.to_numpy(float).reshape(len(names), -1)
            paired = values - values[names.index(UNIMPUTED)]
            differences[f"{name}_diff"] = paired.mean(axis=1)
            differences[f"{name}_diff_low"], differences[f"{name}_diff_high"] = compute_interval(
                paired
            )
    return pd.DataFrame(table | spreads | differences).join(texts.groupby(methods).first())


def _resolve_scorer(scorer: Any) -> tuple[str, Callable[..., float]]:
    if callable(scorer):
        known = [name for name, function in SCORERS.items() if function is scorer]
        return known[0] if known else getattr(
            getattr(scorer, "func", scorer), "__name__", "score"
        ), scorer
    if scorer not in SCORERS:
        raise ValueError(f"scoring={scorer!r} is not known; choose from {list(SCORERS)}.")
    return scorer, SCORERS[scorer]
