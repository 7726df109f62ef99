"""tsImpute."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from skimpute.components import (
    IDWSmoother,
    JaccardPartitioner,
    LouvainClusterer,
    UMAPPartitioner,
    ZINBDropoutDetector,
)
from skimpute.imputers._groups import apply_per_group, predict_labels
from skimpute.imputers._imputer import BaseImputer
from skimpute.imputers._model import Estimate, Stages
from skimpute.imputers._sub_estimators import (
    DETECTOR,
    PARTITIONER,
    PASSTHROUGH,
    SMOOTHER,
    ComponentSpec,
)
from skimpute.preprocessing import invert_log_normalize, log_normalize
from skimpute.utils import (
    CSR,
    Array,
    Estimator,
    Seed,
    Slot,
    call_smoother,
    compute_row_totals,
    draw_seed,
    iter_group_chunks,
    map_in_threads,
    register_state,
    to_dense,
)

_CPM = 1e6
#: Rows whose dense working arrays stay in the processor's cache.
_STEP_ROWS = 256


@register_state("tsimpute_stages")
@dataclass(frozen=True, eq=False, kw_only=True)
class TsImputeStages(Stages):
    """Gives the dropouts first values, regroups the cells, and smooths each group."""

    repartitioner: Estimator
    target_sum: float = _CPM

    def predict_groups(self, X: CSR) -> Array:
        return predict_labels(self.repartitioner, self.detection.detect(X)[1])

    def estimate(self, X: CSR) -> Estimate:
        mask, filled = self.detection.detect(X)
        groups, totals = predict_labels(self.repartitioner, filled), compute_row_totals(filled)
        logs = log_normalize(filled, self.target_sum, totals)
        smoothed = apply_per_group(self.smoothers, call_smoother, logs, groups)
        return Estimate(invert_log_normalize(smoothed, self.target_sum, totals), mask, groups)

    def get_attributes(self) -> dict[str, Any]:
        return super().get_attributes() | {"repartitioner_": self.repartitioner}


@register_state("tsimputer")
class TsImputer(BaseImputer):
    """Fill dropouts in two steps: a model of each gene, then an average of similar cells.

    Takes raw counts and returns counts; only zeros change. Cells are grouped, and in each
    group the dropouts are found and given first values. The filled cells are grouped anew,
    and the dropouts take their smoothed values. It suits deep read counts.

    In each slot, ``None`` is the paper's component and ``"passthrough"`` switches it off.

    Parameters
    ----------
    partitioner : clusterer, "passthrough" or None, default=None
        The first groups; by default `JaccardPartitioner`.
    detector : transformer, "passthrough" or None, default=None
        Finds the dropouts; by default `ZINBDropoutDetector`.
    repartitioner : clusterer, "passthrough" or None, default=None
        The second groups; by default `UMAPPartitioner`.
    smoother : transformer, "passthrough" or None, default=None
        Is given ``log1p`` of counts per million; by default `IDWSmoother`.
    n_top_genes : int or None, default=2000
        How many of the most variable genes seen in 5% of the cells to impute. ``None`` takes
        every gene that has counts. No step sees the other genes.
    extra_genes : sequence of int or str, default=None
        Indices or names of genes to impute as well.
    max_cells : int, default=6000
        The maximum number of cells to learn from.
    random_state : int, RandomState or None, default=None
        Also seeds each component that has no seed of its own.
    n_jobs : int or None, default=None
        Threads. ``None`` takes as many as BLAS may use, up to 8.
    verbose : bool, default=False
        Show progress on standard error.
    memory : str, path or joblib.Memory, default=None
        Caches each fitted component by its input and parameters, as in `Pipeline`, so that a
        search refits only what changed. Results are the same. It needs a fixed ``random_state``.
    min_neighbor_fraction : float, default=0.0
        A zero is filled only if this fraction of the cell's 10 nearest neighbours have the gene in
        their raw counts. 0 is the paper's method; 0.25 keeps markers out of other cell types.

    Attributes
    ----------
    genes_ : ndarray of shape (n_imputed_genes,)
        Indices of the imputed genes, in the order in which the components see them.
    sample_indices_ : ndarray of shape (n_sampled_cells,)
        The cells that `fit` learned from.
    labels_ : ndarray of shape (n_sampled_cells,)
        Their second groups; -1 for a cell with no counts in the imputed genes.
    partitioner_, repartitioner_ : fitted partitioners
    detectors_, smoothers_ : list
        One fitted component for each first and each second group.
    batch_levels_ : list of ndarray
        The labels in each column of ``batch``; empty without it.
    idle_reason_ : str or None
        Why nothing was filled, if so.

    Notes
    -----
    ``docs/methods.md`` lists the departures from the paper and from its R package.

    References
    ----------
    Zheng et al. (2023). TsImpute: an accurate two-step imputation method for single-cell
    RNA-seq data. Bioinformatics.

    Examples
    --------
    >>> from skimpute.datasets import make_counts
    >>> X = make_counts(100, 300, random_state=0).counts
    >>> imputed = TsImputer(random_state=0).fit_transform(X)
    >>> imputed.shape, bool(imputed.nnz > X.nnz)
    ((100, 300), True)
    """

    _slots: ClassVar[dict[str, tuple[ComponentSpec, type]]] = {
        "partitioner": (PARTITIONER, JaccardPartitioner),
        "detector": (DETECTOR, ZINBDropoutDetector),
        "repartitioner": (PARTITIONER, UMAPPartitioner),
        "smoother": (SMOOTHER, IDWSmoother),
    }
    _method_name = "tsimpute"

    def __init__(
        self,
        partitioner: Slot = None,
        detector: Slot = None,
        repartitioner: Slot = None,
        smoother: Slot = None,
        n_top_genes: int | None = 2000,
        extra_genes: Sequence[int | str] | None = None,
        *,
        max_cells: int = 6000,
        random_state: Seed = None,
        n_jobs: int | None = None,
        verbose: bool = False,
        memory: Any = None,
        min_neighbor_fraction: float = 0.0,
    ) -> None:
        self.partitioner = partitioner
        self.detector = detector
        self.repartitioner = repartitioner
        self.smoother = smoother
        self.n_top_genes = n_top_genes
        self.extra_genes = extra_genes
        self.max_cells = max_cells
        self.random_state = random_state
        self.n_jobs = n_jobs
        self.verbose = verbose
        self.memory = memory
        self.min_neighbor_fraction = min_neighbor_fraction

    def list_ablations(self) -> dict[str, dict[str, Any]]:
        """Return the row labels of `ablate`, each with the parameters that it changes."""
        no_detector, no_smoother = {"detector": PASSTHROUGH}, {"smoother": PASSTHROUGH}
        louvain, label = {"partitioner": LouvainClusterer()}, "NetworkX Louvain partitioner"
        return {
            "no smoother": no_smoother,
            "no detector": no_detector,
            label: louvain,
            f"{label}, no smoother": louvain | no_smoother,
            f"{label}, no detector": louvain | no_detector,
            "no partitioner": {"partitioner": PASSTHROUGH},
            "no repartitioner": {"repartitioner": PASSTHROUGH},
        }

    def _get_min_detected(self, n_cells: int) -> int:
        return round(0.05 * n_cells)

    def _fit_stages(self, X: CSR, weight: Array, rng: np.random.Generator) -> tuple[Stages, Array]:
        detection, labels = self._fit_detection(X, weight, rng)
        filled = np.empty(X.shape, np.float32)

        def fill_rows(rows: Array) -> None:
            filled[rows] = to_dense(detection.detect(X[rows], labels[rows])[1])

        list(map_in_threads(fill_rows, iter_group_chunks(labels, _STEP_ROWS)))
        # Only the observed counts are evidence of structure: first values all follow the
        # cell's total, and so make a pattern of their own.
        repartitioner = self._fit_slot(
            "repartitioner",
            filled,
            draw_seed(rng),
            evidence=X,
            structure_test=getattr(detection.partitioner, "structure_test_", None),
        )
        groups = np.asarray(repartitioner.labels_, np.int64)
        smoothers = self._fit_groups(
            lambda rows, seed: self._fit_slot("smoother", log_normalize(filled[rows], _CPM), seed),
            groups,
            weight,
            rng,
        )
        return TsImputeStages(
            detection=detection, repartitioner=repartitioner, smoothers=smoothers
        ), groups
