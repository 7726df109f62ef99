"""The immutable result of a fit, on which everything above the estimators depends."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import scipy.sparse as sp
from sklearn import config_context

from skimpute.preprocessing import log_normalize
from skimpute.utils import CSR, Array, Matrix, compute_row_totals, freeze_arrays, use_threads

#: The layer of imputed counts.
MAIN_LAYER = ""
#: The layer of the modelled genes' expected counts, without batch factors. It comes with the
#: annotation `CLUSTER`.
EXPECTED = "expected"
#: The cell total of the ``log1p`` layer.
LOG_TARGET_SUM = 1e4
#: The keys of `ChunkResult.annotations` for the group labels, the coordinates and the clusters.
GROUP, EMBEDDING, CLUSTER = "group", "embedding", "cluster"
#: Dense entries per chunk. The allocator reuses arrays below 32 MB, and maps larger ones anew.
_CHUNK_ENTRIES = 8 * 10**6

#: The name of a layer, or for the denoiser a function of its posterior.
Layer: TypeAlias = str | Callable[[Any], Array]


class Outputs(NamedTuple):
    """What callers need to know to store a result."""

    #: Whether only zeros change, so that the result is CSR. If not, it is dense float32.
    preserves_observed: bool
    #: The names that ``extra_layers`` accepts.
    extra_layers: tuple[str, ...] = ("log1p",)
    #: The input column of each output column, or ``None`` for all.
    columns: Array | None = None


class ChunkResult(NamedTuple):
    """The transformed rows of one chunk."""

    layers: dict[Any, Matrix]
    #: Arrays with one row per cell: `GROUP`, which is -1 for an empty cell, and any others.
    annotations: dict[str, Array]


class Diagnostics(NamedTuple):
    """What a fit found. A field that does not apply to a model is ``None``."""

    verdict: str | None = None
    idle_reason: str | None = None
    gain: float | None = None
    gain_without_reference: float | None = None
    n_matched_genes: int | None = None
    #: The evidence that each input gene depends on cell state.
    gene_qvalues: Array | None = None
    #: Each input gene's threshold for calls; infinite where a call is a count.
    call_levels: Array | None = None
    #: The name of each group label, if it is not the number.
    group_names: list[str] | None = None


@dataclass(frozen=True, eq=False, kw_only=True)
class FittedModel(ABC):
    """Maps chunks of counts to results, each row on its own. Its arrays are read-only."""

    n_features: int
    #: The indices of the genes whose values can change.
    genes: Array

    def __post_init__(self) -> None:
        freeze_arrays(vars(self))

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        freeze_arrays(state)

    @property
    @abstractmethod
    def outputs(self) -> Outputs:
        """The description of the result."""

    @property
    def diagnostics(self) -> Diagnostics:
        """What the fit found."""
        return Diagnostics()

    @property
    def chunk_size(self) -> int:
        """The preferred number of rows for `transform_chunk`."""
        width = len(self.genes) if self.outputs.preserves_observed else self.n_features
        return int(np.clip(_CHUNK_ENTRIES // max(width, 1), 32, 1024))

    @abstractmethod
    def _transform(
        self, chunk: CSR, batch_codes: Array | None, layers: Sequence[Layer]
    ) -> ChunkResult:
        """Return the result of `transform_chunk`."""

    def transform_chunk(
        self, chunk: CSR, batch_codes: Array | None = None, layers: Sequence[Layer] = (MAIN_LAYER,)
    ) -> ChunkResult:
        """Return ``layers`` and the annotations of validated CSR rows, in the calling thread.

        Without any layer, only the annotations are computed.
        """
        if chunk.shape[1] != self.n_features:
            raise ValueError(f"X has {chunk.shape[1]} genes, but the model has {self.n_features}.")
        with config_context(transform_output="default"), use_threads(1):
            return self._transform(chunk, batch_codes, layers)


def build_chunk_result(
    values: Matrix, annotations: dict[str, Array], layers: Sequence[Layer]
) -> ChunkResult:
    """Return the result of a model whose only other layer is ``log1p``."""
    return ChunkResult(
        {
            name: log_normalize(values, LOG_TARGET_SUM) if name == "log1p" else values
            for name in layers
        },
        annotations,
    )


def compute_default_layer(name: str, observed: CSR, gene_counts: CSR) -> CSR:
    """Return a layer's values for the entries that are not imputed."""
    if name == "log1p":
        return log_normalize(observed, LOG_TARGET_SUM, compute_row_totals(gene_counts))
    if name == "detected":
        return observed.astype(bool)
    return sp.csr_matrix(observed.shape, dtype=observed.dtype) if name == "std" else observed
