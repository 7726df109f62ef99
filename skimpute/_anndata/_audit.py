"""The audit of a model that is not the default one, on a sample of its cells."""

import warnings

import numpy as np
from sklearn.base import clone

from skimpute._anndata._source import AnnDataSource
from skimpute.adapters import DEFAULT_METHODS, METHODS
from skimpute.core import MAIN_LAYER, FittedModel
from skimpute.metrics import (
    MAX_PAIR_LEAK,
    TOO_FEW_PAIRS,
    compute_leak_rate,
    find_control_groups,
    format_leaks,
    list_off_pairs,
)
from skimpute.utils import Estimator, log_decision, make_rng, sample_indices

_MAX_AUDITED_CELLS = 2000
#: Parameters that do not change the method.
_RUN_PARAMETERS = ("random_state", "n_jobs", "verbose", "target_sum")


class MarkerLeakWarning(UserWarning):
    """The result has marker genes in groups of cells whose raw counts lack them."""


def _is_default(estimator: Estimator, count_type: str) -> bool:
    default = METHODS[DEFAULT_METHODS[count_type]]()
    if type(estimator) is not type(default):
        return False
    reset = clone(estimator).set_params(
        **{name: value for name, value in default.get_params().items() if name in _RUN_PARAMETERS}
    )
    return repr(reset) == repr(default)


def warn_of_leaks(estimator: Estimator, model: FittedModel, source: AnnDataSource) -> None:
    """Warn with the worst genes if ``model`` fails the pair leak in groups of the raw counts."""
    if model.outputs.columns is not None or _is_default(estimator, source.count_type):
        return
    matrix, batch = source.get_cells()
    rows = sample_indices(matrix.shape[0], _MAX_AUDITED_CELLS, make_rng(0))
    X = matrix.take(rows)
    imputed = model.transform_chunk(X, batch and batch.codes[rows]).layers[MAIN_LAYER]
    pairs = list_off_pairs(X, imputed, np.char.add("cluster ", find_control_groups(X).astype(str)))
    if np.isnan(leak := compute_leak_rate(pairs)):
        log_decision(f"{TOO_FEW_PAIRS}.")
    elif leak > MAX_PAIR_LEAK:
        warnings.warn(
            f"In {leak:.0%} of the pairs of a marker and a cluster that lacks it, the result has "
            f"the marker. The worst, with the gain over the marker's highest level: "
            f"{format_leaks(pairs.drop_duplicates('gene'), source.get_gene_labels(), 5)}. "
            "skimpute.analysis.audit_groups lists them for your cell types; an imputer's "
            "min_neighbor_fraction=0.25 prevents most.",
            MarkerLeakWarning,
            stacklevel=4,
        )
