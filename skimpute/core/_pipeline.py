"""The split of an estimator or Pipeline into the steps that impute and those that cluster."""

from numbers import Integral
from typing import Any

import numpy as np
import scipy.sparse as sp
from sklearn.base import clone
from sklearn.frozen import FrozenEstimator
from sklearn.pipeline import Pipeline

from skimpute.preprocessing import LogNormalizer
from skimpute.utils import (
    Array,
    Estimator,
    Matrix,
    check_counts,
    hash_rows,
    to_csr,
    to_dense,
)

#: Parameters for which an estimator needs at least as many cells.
_SIZE_PARAMETERS = ("n_clusters", "n_components", "n_neighbors", "min_samples", "min_cluster_size")


def is_count_transformer(step: Estimator) -> bool:
    """Return whether ``step`` is one of skimpute's imputers or its denoiser, frozen or not."""
    return hasattr(step, "fit_model")


def _list_steps(estimator: Estimator) -> list[Estimator]:
    if isinstance(estimator, Pipeline):
        return [inner for _, step in estimator.steps for inner in _list_steps(step)]
    return [estimator]


def split_steps(estimator: Estimator) -> tuple[list[Estimator], list[Estimator]]:
    """Return the steps that return counts, and the later ones; ``"passthrough"`` is left out.

    The former end with the last of skimpute's estimators; failing that, before a `LogNormalizer`;
    failing that, with the first step.
    """
    steps = _list_steps(estimator)
    ends = [index + 1 for index, step in enumerate(steps) if is_count_transformer(step)]
    logs = [index for index, step in enumerate(steps) if isinstance(step, LogNormalizer)]
    end = ends[-1] if ends else logs[0] if logs else 1
    imputing, later = (
        [step for step in part if step is not None and not isinstance(step, str)]
        for part in (steps[:end], steps[end:])
    )
    return imputing, later


def _get_batch_options(step: Estimator, batch: Any) -> dict[str, Any]:
    return {"batch": batch} if batch is not None and is_count_transformer(step) else {}


def fit_steps(
    steps: list[Estimator], X: Matrix, batch: Any = None
) -> tuple[list[Estimator], Matrix]:
    """Return fitted clones of ``steps``, and ``X`` transformed by them."""
    fitted = []
    for step in steps:
        # A FrozenEstimator is its own clone.
        template = step.estimator if isinstance(step, FrozenEstimator) else step
        fitted.append(clone(template, safe=False).fit(X, None, **_get_batch_options(step, batch)))
        X = apply_steps(fitted[-1:], X, batch)
    return fitted, X


def apply_steps(steps: list[Estimator], X: Matrix, batch: Any = None) -> Matrix:
    """Transform ``X`` by fitted ``steps``."""
    for step in steps:
        X = step.transform(
            X, **_get_batch_options(step, batch if getattr(step, "batch_levels_", None) else None)
        )
    return X


class PipelineAdapter:
    """Imputes and clusters with an estimator or Pipeline, for a scorer.

    Clones of all steps are fitted to the cells that they are given, as `skimpute.impute` does. So
    no setting of a search knows more than another, and none can recall what a scorer hid. Only a
    frozen model that has seen no cell of ``X`` is applied as it is.
    """

    def __init__(self, estimator: Estimator, X: Matrix, batch: Any = None) -> None:
        self.imputing, later = split_steps(estimator)
        self.clustering = later if later and hasattr(later[-1], "fit_predict") else []
        self.batch = batch
        self._is_frozen = all(_is_frozen_elsewhere(step, X) for step in self.imputing)

    def _run_steps(self, X: Matrix) -> Matrix:
        if self._is_frozen:
            return apply_steps(self.imputing, X, self.batch)
        return fit_steps(self.imputing, X, self.batch)[1]

    def impute(self, X: Matrix) -> Matrix:
        """Return the imputed counts."""
        is_own = all(map(is_count_transformer, self.imputing))
        try:
            imputed = self._run_steps(X)
        except (TypeError, ValueError):
            # Tags cannot decide this: a user's class that needs sparse input rarely declares it.
            if is_own or not sp.issparse(X):
                raise
            imputed = self._run_steps(to_dense(X))
        if not is_own:
            imputed = _restore_counts(imputed, X)
        if np.shape(imputed) != np.shape(X):
            raise ValueError(
                f"The imputer must return every cell and gene, {np.shape(X)}, but gave "
                f"{np.shape(imputed)}. Put it first in the Pipeline, and do not limit its output "
                "with genes=."
            )
        return imputed

    def cluster(self, imputed: Matrix) -> Array | None:
        """Return the labels of the Pipeline's clusterer, or ``None`` if it has none."""
        if not self.clustering:
            return None
        *transformers, clusterer = self.clustering
        if (n_cells := np.shape(imputed)[0]) < _get_min_cells(self.clustering):
            return np.zeros(n_cells, int)
        return np.asarray(clone(clusterer).fit_predict(fit_steps(transformers, imputed)[1]))


def _restore_counts(imputed: Matrix, X: Matrix) -> Matrix:
    """Return a third party's result with the all-zero genes, which `KNNImputer` drops.

    Values below 0, which a low-rank approximation such as MAGIC's has, become 0.
    """
    if sp.issparse(imputed) or np.ndim(imputed) != 2:
        return imputed
    if np.shape(imputed) != np.shape(X):
        genes = np.flatnonzero(to_csr(X).getnnz(axis=0))
        if np.shape(imputed) == (np.shape(X)[0], len(genes)):
            imputed, selected = np.zeros(np.shape(X), np.float32), imputed
            imputed[:, genes] = selected
    return np.maximum(imputed, 0)


def _get_min_cells(steps: list[Estimator]) -> int:
    sizes = [getattr(step, name, None) for step in steps for name in _SIZE_PARAMETERS]
    return max([2, *(int(size) for size in sizes if isinstance(size, Integral))])


def _is_frozen_elsewhere(step: Estimator, X: Matrix) -> bool:
    if not (isinstance(step, FrozenEstimator) and is_count_transformer(step)):
        return False
    # A model from a file without training data may have seen any cell.
    cells = step.model_.training.cells
    return cells is not None and not np.isin(hash_rows(check_counts(X)), cells.hashes).any()
