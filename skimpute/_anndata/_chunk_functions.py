"""The per-chunk work of an imputation, shared by threads and Dask workers.

The functions that this module builds hold the fitted model and per-row arrays, but no
AnnData, so they can be pickled.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from skimpute._anndata._plan import ImputationPlan, LayerFormat
from skimpute._anndata._source import AnnDataSource
from skimpute.core import GROUP, MAIN_LAYER, ChunkResult, FittedModel, compute_default_layer
from skimpute.utils import (
    CSR,
    Array,
    Matrix,
    overwrite_entries,
    scatter_rows,
    take_columns,
)


class ChunkSummary(NamedTuple):
    """What the annotations and the command's summary need to know of one chunk."""

    #: As in `ChunkResult`; zero for a row that is not a cell, whose group is -1.
    annotations: dict[str, Array]
    n_zeros: int = 0
    n_filled: int = 0


#: Maps a chunk of all features and its row slice to the output layers by name, and a summary.
ChunkFunction = Callable[[CSR, slice], tuple[dict[str, Matrix], ChunkSummary]]


def get_layer_names(
    plan: ImputationPlan, key: str, extra_layers: str | Sequence[str]
) -> dict[str, str]:
    """Validate ``extra_layers``, and return the stored name of the main layer and of each."""
    names = [extra_layers] if isinstance(extra_layers, str) else extra_layers
    available = plan.outputs.extra_layers
    for name in names:
        if name not in available:
            raise ValueError(
                f"extra_layers: {name!r} is not available for {type(plan.estimator).__name__}; "
                f"choose "
                f"from {list(available)}. The others need the denoiser (--method stacking)."
            )
    return {MAIN_LAYER: key, **{name: f"{key}_{name}" for name in names}}


def _expand_annotations(
    annotations: dict[str, Array], n_rows: int, rows: Array
) -> dict[str, Array]:
    expanded = {GROUP: np.full(n_rows, -1)}
    scatter_rows(expanded, n_rows, rows, annotations)
    return expanded


def build_transform_function(
    plan: ImputationPlan,
    model: FittedModel,
    source: AnnDataSource,
    layer_names: Mapping[str, str],
    formats: Mapping[str, LayerFormat],
) -> ChunkFunction:
    """Return the function that transforms a chunk. Droplets and other features are copied.

    ``layer_names`` is the result of `get_layer_names`.
    """
    genes, cell_mask, batch = source.gene_indices, source.get_cell_mask(), source.batch
    columns = plan.get_columns(source)
    targets = genes if columns is None else np.arange(len(columns))

    def transform_chunk(chunk: CSR, row_slice: slice) -> tuple[dict[str, Matrix], ChunkSummary]:
        rows, gene_counts = np.flatnonzero(cell_mask[row_slice]), take_columns(chunk, genes)
        observed, result = (
            chunk if columns is None else take_columns(chunk, columns),
            ChunkResult({}, {}),
        )
        layers = {name: compute_default_layer(name, observed, gene_counts) for name in layer_names}
        if len(rows):
            counts = gene_counts if len(rows) == chunk.shape[0] else gene_counts[rows]
            result = model.transform_chunk(
                counts, batch and batch.codes[row_slice][rows], list(layer_names)
            )
        for name, values in result.layers.items():
            layers[name] = overwrite_entries(layers[name], rows, targets, values)
        n_filled = layers[MAIN_LAYER].nnz - chunk.nnz if model.outputs.preserves_observed else 0
        annotations = _expand_annotations(result.annotations, chunk.shape[0], rows)
        summary = ChunkSummary(annotations, chunk.shape[0] * chunk.shape[1] - chunk.nnz, n_filled)
        return {
            stored: formats[stored].convert(layers[name]) for name, stored in layer_names.items()
        }, summary

    return transform_chunk


def build_summary_function(
    model: FittedModel, source: AnnDataSource
) -> Callable[[CSR, slice], ChunkSummary]:
    """Return a function that computes only the annotations of a chunk."""
    genes, cell_mask, batch = source.gene_indices, source.get_cell_mask(), source.batch

    def summarize_chunk(chunk: CSR, row_slice: slice) -> ChunkSummary:
        annotations = {}
        if len(rows := np.flatnonzero(cell_mask[row_slice])):
            annotations = model.transform_chunk(
                take_columns(chunk[rows], genes), batch and batch.codes[row_slice][rows], ()
            ).annotations
        return ChunkSummary(_expand_annotations(annotations, chunk.shape[0], rows))

    return summarize_chunk


def iter_layer_chunks(
    source: AnnDataSource,
    plan: ImputationPlan,
    model: FittedModel,
    function: ChunkFunction,
    summaries: list[ChunkSummary],
) -> Iterator[dict[str, Matrix]]:
    """Yield each chunk's layers, computed in threads, and append to ``summaries``."""
    progress = "Imputing" if plan.estimator.verbose else None
    for layers, summary in source.matrix.map(
        function, model.chunk_size, plan.estimator.n_jobs, progress
    ):
        summaries.append(summary)
        yield layers
