"""The per-chunk work of an imputation, shared by threads and Dask workers.

The functions that this module builds hold the fitted estimator and per-row arrays, but no
AnnData, so they can be pickled.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from sklearn.utils import get_tags

from skimpute._anndata._source import AnnDataSource
from skimpute.imputers import MAIN_LAYER, BaseCountTransformer, compute_default_layer
from skimpute.utils import (
    CSR,
    Array,
    Estimator,
    Matrix,
    overwrite_entries,
    take_columns,
    to_csr,
    to_dense,
)


class ChunkSummary(NamedTuple):
    """What the annotations and the command's summary need to know of one chunk."""

    groups: Array
    n_zeros: int = 0
    n_filled: int = 0


#: Maps a chunk of all features and its row slice to the output layers by name, and a summary.
ChunkFunction = Callable[[CSR, slice], tuple[dict[str, Matrix], ChunkSummary]]


def get_layer_names(
    template: Estimator, key: str, extra_layers: str | Sequence[str]
) -> dict[str, str]:
    """Validate ``extra_layers``, and return the stored name of the main layer and of each."""
    names = [extra_layers] if isinstance(extra_layers, str) else extra_layers
    available = get_tags(template).extra_layers
    for name in names:
        if name not in available:
            raise ValueError(
                f"extra_layers: {name!r} is not available for {type(template).__name__}; choose "
                f"from {list(available)}. 'std' and 'sample' need the denoiser (--method stacking)."
            )
    return {MAIN_LAYER: key, **{name: f"{key}_{name}" for name in names}}


def get_transformed_rows(estimator: BaseCountTransformer, source: AnnDataSource) -> Array:
    """Return a mask of the cells, without those that the estimator flags as outliers."""
    mask = source.get_cell_mask().copy()
    if (is_outlier := estimator._get_outliers()) is not None:
        mask[mask] = ~is_outlier
    return mask


def get_output_dtype(estimator: BaseCountTransformer, source: AnnDataSource) -> np.dtype:
    """Return the dtype of the result."""
    is_exact = get_tags(estimator).preserves_observed
    return source.matrix.get_exact_dtype() if is_exact else np.dtype(np.float32)


def build_transform_function(
    estimator: BaseCountTransformer,
    source: AnnDataSource,
    layer_names: Mapping[str, str],
    columns: Array | None,
) -> ChunkFunction:
    """Return the function that transforms a chunk. Droplets and other features are copied.

    ``layer_names`` is the result of `get_layer_names`.
    """
    genes = source.gene_indices
    cell_mask = get_transformed_rows(estimator, source)
    batch_codes = source.get_batch_codes()
    dtype, is_sparse = get_output_dtype(estimator, source), get_tags(estimator).preserves_observed
    extra_layers = list(layer_names)[1:]
    targets = genes if columns is None else np.arange(len(columns))

    def transform_chunk(chunk: CSR, row_slice: slice) -> tuple[dict[str, Matrix], ChunkSummary]:
        rows, gene_counts = np.flatnonzero(cell_mask[row_slice]), take_columns(chunk, genes)
        groups = np.full(chunk.shape[0], -1)
        observed = chunk if columns is None else take_columns(chunk, columns)
        layers = {name: compute_default_layer(name, observed, gene_counts) for name in layer_names}
        if len(rows):
            counts = gene_counts if len(rows) == len(groups) else gene_counts[rows]
            values, groups[rows], extras = estimator._transform_chunk(
                counts, batch_codes[row_slice][rows], extra_layers
            )
            for name, result in {MAIN_LAYER: values, **extras}.items():
                layers[name] = overwrite_entries(layers[name], rows, targets, result)
        n_filled = layers[MAIN_LAYER].nnz - chunk.nnz if is_sparse else 0
        summary = ChunkSummary(groups, chunk.shape[0] * chunk.shape[1] - chunk.nnz, n_filled)
        convert = to_csr if is_sparse else lambda values, _: to_dense(values)
        return {
            layer_names[name]: convert(values, dtype) for name, values in layers.items()
        }, summary

    return transform_chunk


def build_summary_function(
    estimator: BaseCountTransformer, source: AnnDataSource
) -> Callable[[CSR, slice], ChunkSummary]:
    """Return a function that computes only the group labels of a chunk."""
    genes = source.gene_indices
    cell_mask = get_transformed_rows(estimator, source)
    batch_codes = source.get_batch_codes()

    def summarize_chunk(chunk: CSR, row_slice: slice) -> ChunkSummary:
        rows = np.flatnonzero(cell_mask[row_slice])
        groups = np.full(chunk.shape[0], -1)
        if len(rows):
            counts = take_columns(chunk[rows], genes)
            groups[rows] = estimator._predict_chunk_labels(counts, batch_codes[row_slice][rows])
        return ChunkSummary(groups)

    return summarize_chunk


def iter_layer_chunks(
    source: AnnDataSource,
    template: Estimator,
    estimator: BaseCountTransformer,
    function: ChunkFunction,
    summaries: list[ChunkSummary],
) -> Iterator[dict[str, Matrix]]:
    """Yield each chunk's layers, computed in threads, and append to ``summaries``."""
    progress = "Imputing" if template.verbose else None
    for layers, summary in source.matrix.map(
        function, estimator._get_chunk_size(), template.n_jobs, progress
    ):
        summaries.append(summary)
        yield layers
