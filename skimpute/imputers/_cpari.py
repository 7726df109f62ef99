"""CPARI."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np

from skimpute.batches import FactorTerm
from skimpute.components import BlockAutoencoder, FuzzyConsensusPartitioner, MedianDropoutDetector
from skimpute.core import MAIN_LAYER
from skimpute.imputers._groups import apply_per_group
from skimpute.imputers._imputer import BaseImputer
from skimpute.imputers._model import DROPOUTS, Estimate, Stages
from skimpute.imputers._relative import AbsoluteImputation, CorrelatedCells
from skimpute.imputers._sub_estimators import (
    DETECTOR,
    PARTITIONER,
    PASSTHROUGH,
    SMOOTHER,
    ComponentSpec,
)
from skimpute.preprocessing import estimate_excess_zero_rate, invert_log_normalize, log_normalize
from skimpute.utils import (
    CSR,
    Array,
    Estimator,
    Matrix,
    Seed,
    Slot,
    call_smoother,
    check_number,
    compute_gene_means,
    compute_row_totals,
    draw_seed,
    hash_rows,
    iter_group_chunks,
    register_state,
    safe_divide,
    to_dense,
)

#: The paper's normalisation target for detection and smoothing.
_TARGET_SUM = 1e4
#: The paper excludes genes detected in fewer cells from fitting.
_MIN_DETECTED_CELLS = 3
#: Replaces the paper's 200-gene filter, which would drop most cells of a shallow data set.
_MIN_DEPTH_FRACTION = 0.05
#: Posterior odds (probability 0.9) at which the dropout model overrides the neighbours.
_DECISIVE_ODDS = 9
#: Dense entries per step; CPARI holds about four such arrays.
_STEP_ENTRIES = 3 * 10**6
#: A lower rate changes no gene's mean by more than 1%, so zeros are not discounted for it.
_NEGLIGIBLE_DROPOUT_RATE = 0.01
#: Below this rate, excess zeros may come from a mixture of cell types instead.
_MIN_DROPOUT_RATE = 0.2


@register_state("cpari_stages", {"gene_means": "_"}, non_finite={"min_dropout_rate": np.inf})
@dataclass(frozen=True, eq=False, kw_only=True)
class CPARIStages(Stages):
    """Reconstructs each block, for absolute and then relative imputation."""

    dropout_rates: list[float]
    gene_means: Array
    #: From this rate on, `decisive_odds` that a zero is or is not a dropout override the
    #: neighbours.
    min_dropout_rate: float
    correlated: CorrelatedCells | None = None
    decisive_odds: float = _DECISIVE_ODDS
    target_sum: float = _TARGET_SUM

    @property
    def step_size(self) -> int:
        """The number of rows to process at once."""
        return int(np.clip(_STEP_ENTRIES // len(self.gene_means), 32, 256))

    def impute_absolute(self, X: CSR, labels: Array) -> tuple[AbsoluteImputation, Array]:
        """Return the result of absolute imputation, and the totals that normalised it."""
        mask, counts = self.detection.detect(X, labels)
        totals = compute_row_totals(counts)
        logs = log_normalize(counts, self.target_sum, totals)
        reconstruction = apply_per_group(self.smoothers, call_smoother, logs, labels)
        return AbsoluteImputation(logs, reconstruction, mask), totals

    def estimate(self, X: CSR) -> Estimate:
        labels = self.predict_groups(X)
        estimate = Estimate(np.empty(X.shape, np.float32), np.empty(X.shape, bool), labels)
        for rows in iter_group_chunks(labels, self.step_size):
            counts = X[rows]
            absolute, totals = self.impute_absolute(counts, labels[rows])
            values = invert_log_normalize(absolute.reconstruction, self.target_sum, totals)
            mask = absolute.mask
            if self.correlated is not None:
                is_filled = self.correlated.find_expressed_in_neighbors(absolute, hash_rows(counts))
                if (rate := self.dropout_rates[labels[rows[0]]]) >= self.min_dropout_rate:
                    # Where dropout is real and discounted, the estimate is the count before
                    # dropout, and the odds are rate * (exp(estimate) - 1).
                    odds = np.array([1 / self.decisive_odds, self.decisive_odds])
                    unlikely, likely = np.log1p(odds / rate).astype(np.float32)
                    is_filled = (is_filled & (values >= unlikely)) | (values >= likely)
                mask |= is_filled
            estimate.values[rows], estimate.mask[rows] = values, mask
        return estimate

    def adjust_term(self, term: FactorTerm) -> FactorTerm:
        if self.correlated is None:
            return term
        # Relative imputation consults cells of all batches. Cells of the same batch would have the
        # gene with the probability 1 - exp(-rate * factor), so the fills are scaled by that too.
        rates = to_dense(self.correlated.n_neighbors * self.gene_means[term.genes] + 1e-9)
        return term._replace(values=term.values * np.expm1(-rates * term.values) / np.expm1(-rates))

    def get_attributes(self) -> dict[str, Any]:
        return super().get_attributes() | {"dropout_rates_": self.dropout_rates}


@register_state("cpari_imputer")
class CPARIImputer(BaseImputer):
    """Fill dropouts by cell partitioning, then absolute and relative imputation.

    Takes raw counts and returns counts; only zeros change. Cells are split into blocks, and
    each block is reconstructed by an autoencoder. The detector's dropouts take that
    reconstruction (absolute imputation). So does any other zero of a gene that one of the
    cell's most correlated cells has (relative imputation).

    In each slot, ``None`` is the paper's component and ``"passthrough"`` switches it off.

    Parameters
    ----------
    partitioner : clusterer, "passthrough" or None, default=None
        By default `FuzzyConsensusPartitioner`.
    detector : transformer, "passthrough" or None, default=None
        By default `MedianDropoutDetector`.
    smoother : transformer, "passthrough" or None, default=None
        Is given ``log1p`` of counts per 10,000; by default `BlockAutoencoder`.
    n_neighbors : int, default=4
        The correlated cells to consult; 0 switches relative imputation off.
    n_top_genes : int or None, default=None
        How many of the most variable genes seen in 3 cells to impute. ``None`` takes every gene
        that has counts; the result is then about half dense.
    extra_genes : sequence of int or str, default=None
        Indices or names of genes to impute as well.
    discount : "auto" or float, default="auto"
        How far zeros are left out of the smoother's loss. ``"auto"`` discounts only those
        beyond what a negative binomial expects in the block, and none if they are under 1% of
        its entries, as in UMI data. Where they are a fifth of the entries or more, odds of 9 to 1
        that a zero is or is not a dropout also overrule its neighbours. A number from 0 to 1
        discounts the detector's dropouts by that much; 0 is the paper's loss.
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
        The cells that `fit` learned from. Cells below 5% of the median depth are not among them.
    labels_ : ndarray of shape (n_sampled_cells,)
        Their blocks; -1 for a cell with no counts in the imputed genes.
    partitioner_ : fitted partitioner
    detectors_, smoothers_ : list
        One fitted component for each block.
    dropout_rates_ : list of float
        Each block's estimated fraction of entries lost beyond ordinary sampling.
    batch_levels_ : list of ndarray
        The labels in each column of ``batch``; empty without it.
    idle_reason_ : str or None
        Why nothing was filled, if so.

    Notes
    -----
    ``docs/methods.md`` lists the departures from the paper and from its program.

    References
    ----------
    CPARI: cell partitioning with absolute and relative imputation. Briefings in Bioinformatics.

    Examples
    --------
    >>> from skimpute.datasets import make_counts
    >>> X = make_counts(100, 300, setting="uniform", random_state=0).counts
    >>> imputer = CPARIImputer(random_state=0).fit(X)
    >>> np.unique(imputer.fill_source(X).toarray())
    array([0, 1, 2], dtype=int8)
    """

    _slots: ClassVar[dict[str, tuple[ComponentSpec, type]]] = {
        "partitioner": (PARTITIONER, FuzzyConsensusPartitioner),
        "detector": (DETECTOR, MedianDropoutDetector),
        "smoother": (SMOOTHER, BlockAutoencoder),
    }
    _method_name = "cpari"
    _min_depth = _MIN_DEPTH_FRACTION
    #: The values of `fill_source`.
    ABSOLUTE, RELATIVE = 1, 2

    def __init__(
        self,
        partitioner: Slot = None,
        detector: Slot = None,
        smoother: Slot = None,
        n_neighbors: int = 4,
        n_top_genes: int | None = None,
        extra_genes: Sequence[int | str] | None = None,
        *,
        discount: float | str = "auto",
        max_cells: int = 6000,
        random_state: Seed = None,
        n_jobs: int | None = None,
        verbose: bool = False,
        memory: Any = None,
        min_neighbor_fraction: float = 0.0,
    ) -> None:
        self.partitioner = partitioner
        self.detector = detector
        self.smoother = smoother
        self.n_neighbors = n_neighbors
        self.n_top_genes = n_top_genes
        self.extra_genes = extra_genes
        self.discount = discount
        self.max_cells = max_cells
        self.random_state = random_state
        self.n_jobs = n_jobs
        self.verbose = verbose
        self.memory = memory
        self.min_neighbor_fraction = min_neighbor_fraction

    def check_parameters(self) -> None:
        """Raise on invalid parameters."""
        super().check_parameters()
        check_number("n_neighbors", self.n_neighbors, 0)
        if not isinstance(self.discount, str):
            check_number("discount", self.discount, 0, 1, integer=False)
        elif self.discount != "auto":
            raise ValueError(f"discount={self.discount!r} must be 'auto' or a number from 0 to 1.")

    def list_ablations(self) -> dict[str, dict[str, Any]]:
        """Return the row labels of `ablate`, each with the parameters that it changes."""
        return {
            "NBNR: no blocks, no relative": {"partitioner": PASSTHROUGH, "n_neighbors": 0},
            "YBNR: no relative": {"n_neighbors": 0},
            "NBYR: no blocks": {"partitioner": PASSTHROUGH},
            "no detector": {"detector": PASSTHROUGH},
            "no smoother": {"smoother": PASSTHROUGH},
        }

    def _get_min_detected(self, n_cells: int) -> int:
        return _MIN_DETECTED_CELLS

    def _fit_stages(self, X: CSR, weight: Array, rng: np.random.Generator) -> tuple[Stages, Array]:
        detection, labels = self._fit_detection(X, weight, rng)

        def fit_block(rows: Array, seed: int) -> tuple[Estimator, float]:
            dropout_rate = estimate_excess_zero_rate(block := X[rows])
            mask, counts = detection.detect(block, labels[rows])
            entry_weight = self._compute_entry_weight(mask, counts, dropout_rate)
            logs = log_normalize(counts, _TARGET_SUM)
            return self._fit_slot("smoother", logs, seed, entry_weight=entry_weight), dropout_rate

        smoothers, dropout_rates = zip(
            *self._fit_groups(fit_block, labels, weight, rng), strict=True
        )
        stages = CPARIStages(
            detection=detection,
            smoothers=list(smoothers),
            dropout_rates=list(dropout_rates),
            gene_means=compute_gene_means(X, weight),
            min_dropout_rate=_MIN_DROPOUT_RATE if self.discount == "auto" else np.inf,
        )
        if not self.n_neighbors:
            return stages, labels
        correlated = CorrelatedCells(
            X,
            list(iter_group_chunks(labels, stages.step_size)),
            lambda rows: stages.impute_absolute(X[rows], labels[rows])[0],
            self.n_neighbors,
            draw_seed(rng),
        )
        return replace(stages, correlated=correlated), labels

    def _compute_entry_weight(
        self, mask: Array, counts: Matrix, dropout_rate: float
    ) -> Array | None:
        """Return the loss weight of each entry of a block, or ``None`` for all alike."""
        is_automatic = self.discount == "auto"
        if self.discount == 0 or (is_automatic and dropout_rate < _NEGLIGIBLE_DROPOUT_RATE):
            return None
        zeros = to_dense(counts) == 0
        if not is_automatic:
            return 1 - np.float32(self.discount) * (mask & zeros)
        # Dropouts affect all genes equally, so they are a smaller fraction of a gene with more
        # zeros.
        dropout_probability = np.minimum(safe_divide(dropout_rate, zeros.mean(axis=0)), 1)
        return np.asarray(1 - dropout_probability.astype(np.float32) * zeros)

    def fill_source(self, X: Matrix) -> Matrix:
        """Tell which step fills each entry of the raw counts ``X``.

        Returns
        -------
        int8 array or CSR matrix of shape (n_cells, n_genes)
            ``ABSOLUTE`` (1), ``RELATIVE`` (2), or 0 for an entry that is not filled.
        """

        def compute_sources(chunk: CSR, imputed: CSR, dropouts: CSR) -> CSR:
            filled = (imputed != chunk).astype(np.int8)
            return filled * self.RELATIVE - filled.multiply(dropouts != 0)

        return self._stack_chunks(compute_sources, X, dtype=np.int8, layers=[MAIN_LAYER, DROPOUTS])
