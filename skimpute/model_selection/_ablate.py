"""Ablation of an estimator's components."""

import tempfile
from collections.abc import Mapping
from typing import Any

import pandas as pd
from sklearn.base import clone

from skimpute.denoiser import StackingDenoiser
from skimpute.imputers import CPARIImputer, TsImputer
from skimpute.model_selection._evaluation import UNIMPUTED, evaluate_estimators
from skimpute.utils import Estimator, Matrix


def ablate(
    imputer: Estimator,
    X: Matrix,
    y: Any = None,
    *,
    swaps: Mapping[str, Mapping[str, Any]] | None = None,
    **options: Any,
) -> pd.DataFrame:
    """Score the full imputer, with each role switched off or swapped, and against no imputation.

    For `TsImputer` the rows include those of its paper's Table 1, with `LouvainClusterer` where
    the paper used Seurat's clustering. For `CPARIImputer` they include NBNR, YBNR and NBYR. For
    `StackingDenoiser` each candidate is left out in turn. An imputer's rows share their common
    stages through ``memory``, so ``seconds`` counts a stage only in the first row that needs it.

    Parameters
    ----------
    imputer : TsImputer, CPARIImputer or StackingDenoiser
    X : matrix of shape (n_cells, n_genes)
        Raw counts.
    y : array of shape (n_cells,), optional
        Known groups.
    swaps : dict of str to dict, optional
        Further rows: a name, and the parameters to change, as in
        ``{"k-means": {"partitioner": KMeans(5)}}``.
    **options
        ``truth``, ``scoring``, ``measures``, ``n_seeds``, ``random_state``, ``n_jobs`` and
        ``batch``, as in `compare`.

    Returns
    -------
    DataFrame
        As from `compare`; the first row is ``"full"`` and the last ``"unimputed"``.

    Examples
    --------
    >>> from skimpute import CPARIImputer
    >>> from skimpute.datasets import make_counts
    >>> X = make_counts(60, 100, setting="uniform", random_state=0).counts
    >>> ablate(CPARIImputer(), X, scoring=[], n_seeds=1)["method"][:3].tolist()
    ['full', 'NBNR: no blocks, no relative', 'YBNR: no relative']
    """
    if not isinstance(imputer, TsImputer | CPARIImputer | StackingDenoiser):
        raise TypeError(
            "ablate takes a TsImputer, CPARIImputer or StackingDenoiser, "
            f"not {type(imputer).__name__}. Use compare for other transformers."
        )
    changes = [("full", {}), *imputer.list_ablations().items(), *(swaps or {}).items()]
    variants = [
        (name, clone(imputer).set_params(**clone(dict(params), safe=False)))
        for name, params in changes
    ]
    with tempfile.TemporaryDirectory(prefix="skimpute-ablate-") as directory:
        for _, variant in variants:
            if variant.get_params().get("memory", False) is None:
                variant.set_params(memory=directory)
        return evaluate_estimators({UNIMPUTED: "passthrough"}, variants, X, y, **options)
