"""Several inputs, one per sample, as one matrix with aligned genes."""

import logging
import os
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

import anndata
import numpy as np
import pandas as pd
import scipy.sparse as sp

from skimpute.io._arguments import ReadOptions
from skimpute.io._count_layer import open_counts
from skimpute.io._open import Preview, open_anndata
from skimpute.io._store import write_chunked_h5ad
from skimpute.io.formats._matrix_directory import get_sample_name
from skimpute.utils import CSR, Array, ChunkedMatrix

SAMPLE_COLUMN = "sample"
#: The fraction of the smaller list of genes that any two samples must share.
_MIN_SHARED_GENES = 0.5


def _name_samples(paths: Sequence[Path]) -> list[str]:
    """Return what tells the paths apart, without suffixes and the pipelines' own names."""
    absolute = [Path(os.path.abspath(path)) for path in paths]
    if len({path.resolve() for path in paths}) < len(paths):
        raise ValueError(f"An input is given twice: {', '.join(map(str, paths))}.")
    relative = [
        path.relative_to(os.path.commonpath([path.parent for path in absolute]))
        for path in absolute
    ]
    names = []
    for path, source in zip(relative, paths, strict=True):
        stem = (
            path.with_name(path.name.removesuffix(".gz")).with_suffix("")
            if source.is_file() or path.suffix == ".zarr"
            else path
        )
        names.append(
            get_sample_name(
                stem.with_name(f"{stem.name}.mtx") if source.is_file() else stem / ".mtx"
            )
        )
    return (
        names
        if all(names) and len(set(names)) == len(names)
        else [path.as_posix() for path in relative]
    )


def _align_genes(frames: list[pd.DataFrame], names: list[str]) -> tuple[pd.DataFrame, list[Array]]:
    """Return all genes, and each sample's indices among them. IDs are used if all have them."""
    has_ids = all("gene_ids" in var for var in frames)
    keyed = []
    for var in frames:
        keys = pd.Series(np.asarray(var["gene_ids"] if has_ids else var.index, object))
        keyed.append(pd.MultiIndex.from_arrays([keys, keys.groupby(keys, dropna=False).cumcount()]))
    codes, genes = keyed[0].append(keyed[1:]).factorize()
    indices = np.split(codes, np.cumsum(list(map(len, frames)))[:-1])
    for name, var, columns in zip(names, frames, indices, strict=True):
        if np.isin(columns, indices[0]).sum() < _MIN_SHARED_GENES * min(
            len(columns), len(indices[0])
        ):
            raise ValueError(
                f"The samples {names[0]!r} and {name!r} share too few gene names; they start with "
                f"{frames[0].index[0]!r} and {var.index[0]!r}. Give them the same kind of names."
            )
        if len(columns) < len(genes):
            logging.getLogger("skimpute").warning(
                f"{name!r} lacks {len(genes) - len(columns):,} of the {len(genes):,} genes; they "
                f"count as zero there."
            )
    return _concatenate_frames(frames).iloc[np.unique(codes, return_index=True)[1]], indices


def _concatenate_frames(frames: list[pd.DataFrame]) -> pd.DataFrame:
    """Stack annotations; text with gaps or of mixed types can be stored only as categories."""
    frame = pd.concat(frames)
    for name, column in frame.items():
        if column.dtype.kind == "O" and (column.hasnans or not column.map(type).eq(str).all()):
            frame[name] = pd.Categorical(column.astype(object).map(str, na_action="ignore"))
    return frame


def _iter_aligned_chunks(
    matrices: list[ChunkedMatrix], indices: list[Array], n_genes: int
) -> Iterator[CSR]:
    dtype = np.result_type(*(matrix.get_exact_dtype() for matrix in matrices))
    for matrix, columns in zip(matrices, indices, strict=True):
        for chunk in matrix.map(lambda chunk, _: chunk):
            yield sp.csr_matrix(
                (chunk.data.astype(dtype), columns[chunk.indices], chunk.indptr),
                (chunk.shape[0], n_genes),
            ).sorted_indices()


@contextmanager
def join_samples(
    paths: Sequence[Path], options: ReadOptions, layer: str | None = None
) -> Iterator[tuple[pd.DataFrame, pd.DataFrame, Iterator[CSR]]]:
    """Yield ``obs``, ``var`` and the chunks of the counts of all ``paths``."""
    if not paths:
        raise ValueError("The list of paths is empty.")
    names = _name_samples(paths)
    with ExitStack() as stack:
        samples = [stack.enter_context(open_anndata(path, options))[0] for path in paths]
        matrices = []
        for path, sample in zip(paths, samples, strict=True):
            try:
                matrices.append(open_counts(sample, layer).matrix)
            except ValueError as error:
                raise ValueError(f"{path}: {error}") from error
        var, indices = _align_genes([sample.var for sample in samples], names)
        renamed = SAMPLE_COLUMN
        while any(renamed in sample.obs for sample in samples):
            renamed = f"original_{renamed}"
        frames = [sample.obs.rename(columns={SAMPLE_COLUMN: renamed}) for sample in samples]
        obs, labels = _concatenate_frames(frames), np.repeat(names, list(map(len, frames)))
        obs[SAMPLE_COLUMN] = pd.Categorical(labels, names)
        if not obs.index.is_unique:
            obs.index = pd.Index(
                [f"{name}_{cell}" for name, cell in zip(labels, obs.index, strict=True)]
            )
        yield obs, var, _iter_aligned_chunks(matrices, indices, len(var))


@contextmanager
def open_samples(
    paths: Sequence[Path], options: ReadOptions, layer: str | None, preview: Preview | None = None
) -> Iterator[tuple[anndata.AnnData, Path | None]]:
    """Yield what `open_anndata` does. Of several ``paths``, ``X`` has each one's counts."""
    with ExitStack() as stack:
        path = paths[0]
        if len(paths) > 1:
            path = Path(
                stack.enter_context(
                    tempfile.TemporaryDirectory(
                        dir=options.temporary_directory, ignore_cleanup_errors=True
                    )
                ),
                "samples.h5ad",
            )
            with join_samples(paths, options, layer) as content:
                write_chunked_h5ad(path, *content)
            options = ReadOptions()
        yield stack.enter_context(open_anndata(path, options, preview))
