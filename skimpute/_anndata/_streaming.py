"""Imputation from file to file, without holding the matrix or the result in memory."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, cast

import numpy as np

from skimpute._anndata._annotations import build_annotations
from skimpute._anndata._chunk_functions import (
    ChunkSummary,
    build_transform_function,
    iter_layer_chunks,
)
from skimpute._anndata._dask_writer import write_from_workers
from skimpute._anndata._plan import ImputationPlan
from skimpute._anndata._source import AnnDataSource
from skimpute.io import (
    ResultStream,
    build_gene_frame,
    check_annotations_writable,
    check_disk,
    configure_writes,
    copy_store,
    detect_output_format,
    get_disk_size,
    open_store,
    require_mapping,
)
from skimpute.utils import CSR, Estimator, check_fits_memory, compute_gene_moments

#: A low estimate of the fraction of the imputed genes' zeros that an imputer fills.
_FILLED_FRACTION = 0.3


def check_result_size(
    estimator: Estimator,
    shape: tuple[int, int],
    sample: CSR,
    n_layers: int,
    input_bytes: int,
    output: Path,
) -> None:
    """Raise if the result would exceed the disk or the format, judging by a ``sample`` of cells."""
    file_format, is_dense = (
        detect_output_format(output),
        not estimator.describe_outputs().preserves_observed,
    )
    detected = compute_gene_moments(sample).detected
    row_values = float(min(int(np.count_nonzero(detected)), shape[1]))
    if not is_dense:
        observed = sample.nnz / sample.shape[0]
        imputed = min(getattr(estimator, "n_top_genes", None) or row_values, row_values)
        row_values = observed + _FILLED_FRACTION * imputed * (1 - observed / max(row_values, 1))
    n_values, n_entries = shape[0] * row_values, shape[0] * shape[1]
    if n_values > file_format.max_values:
        raise ValueError(
            f"The result has about {n_values:,.0f} values, and Seurat's Read10X opens at most "
            f"{file_format.max_values:,} (2^31 - 1). Write .h5ad, or ask for fewer genes with "
            "--genes."
        )
    n_bytes = n_values * file_format.bytes_per_value + n_entries * file_format.bytes_per_entry
    if file_format.annotate:
        n_bytes = input_bytes + n_layers * (4 * n_entries if is_dense else n_bytes)
    check_disk(output, shape, n_bytes)


def check_output_capacity(
    source: AnnDataSource, plan: ImputationPlan, n_layers: int, store_path: Path | None, path: Path
) -> None:
    """Raise for any obstacle to writing the temporary ``path`` that is known before the fit."""
    shape, sample = plan.get_shape(source), source.inspected_counts
    input_bytes = (
        get_disk_size(store_path) if store_path else 8 * sample.nnz * shape[0] // sample.shape[0]
    )
    check_result_size(plan.estimator, shape, sample, n_layers, input_bytes, path)
    if detect_output_format(path).annotate:
        check_annotations_writable(source.adata, path)
        if plan.outputs.columns is not None:
            check_fits_memory(*shape, 8 * n_layers)


def write_result(
    source: AnnDataSource,
    plan: ImputationPlan,
    layer_names: Mapping[str, str],
    store_path: Path | None,
    path: Path,
) -> tuple[dict[str, Any], list[ChunkSummary]]:
    """Fit, and compute the result into the new file ``path``; return its annotations."""
    file_format, columns, model = detect_output_format(path), plan.get_columns(source), plan.fit()
    formats = plan.get_formats(source, layer_names)
    function = build_transform_function(plan, model, source, layer_names, formats)
    summaries: list[ChunkSummary] = []
    frames = {}
    if source.matrix.is_lazy:
        with configure_writes():
            copy_store(source.adata, store_path, path)
            with open_store(path, "r+") as root:
                group = require_mapping(root, plan.slot)
                summaries = write_from_workers(
                    source.matrix, function, group, formats, plan.get_shape(source)[1], path.parent
                )
                if columns is not None:
                    frames = {
                        f"obsm/{name}": build_gene_frame(source.adata, columns, group[name][:])
                        for name in formats
                    }
    else:
        chunks = iter_layer_chunks(source, plan, model, function, summaries)
        cast(Any, file_format.write)(path, ResultStream(source.adata, store_path, columns, chunks))
    annotations = build_annotations(source, plan, model, layer_names, summaries)
    if file_format.annotate:
        file_format.annotate(path, annotations | frames)
    return annotations, summaries
