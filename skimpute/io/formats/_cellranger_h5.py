"""Cell Ranger's HDF5 files: the layout of version 2, and that of version 3 and later."""

from collections.abc import Iterator
from pathlib import Path

import h5py
import numpy as np
import pandas as pd
import scipy.sparse as sp

from skimpute.io._arguments import ReadOptions
from skimpute.io._chunked_input import ChunkedInput, has_filtered_name, slice_by_nnz
from skimpute.io._features import select_genome
from skimpute.io._limits import check_size
from skimpute.io._store import read_dataset
from skimpute.io._store_checks import check_stored_sizes
from skimpute.utils import (
    CSR,
    Array,
    check_indptr,
    check_sparse_structure,
    take_columns,
    to_canonical_csr,
)

#: The datasets of ``matrix/features`` that become columns of ``var``, and their names there.
_FEATURE_COLUMNS = {"id": "gene_ids", "feature_type": "feature_types"}


def read_cellranger_h5(path: Path, options: ReadOptions) -> ChunkedInput:
    """Read the names and check the declared size; the counts are read on iteration."""
    with h5py.File(path) as file:
        check_stored_sizes(file, path)
        is_v3 = "matrix" in file
        if is_v3:
            column = file.get("matrix/features/genome")
            genomes = sorted(set(np.ravel(read_dataset(column))) - {""}) if column else []
        else:
            genomes = [n for n, g in file.items() if isinstance(g, h5py.Group) and "barcodes" in g]
            if not genomes:
                raise ValueError(
                    f"{path} is not a Cell Ranger matrix. If it is AnnData, name it .h5ad."
                )
        genome = select_genome(path, genomes, options.genome)
        group = file["matrix" if is_v3 else genome]
        n_features, n_cells = map(int, group["shape"])
        check_size(
            path, n_cells, n_features, n_values := len(group["data"]), options.temporary_directory
        )
        obs, var = pd.DataFrame(index=read_dataset(group["barcodes"])), _read_features(group)
        if (len(obs), len(var)) != (n_cells, n_features):
            raise OSError(
                f"the shape is {n_cells:,} x {n_features:,}, but there are {len(obs)} barcodes and "
                f"{len(var)} features"
            )
        features = np.arange(n_features)
        if is_v3 and len(genomes) > 1:
            features = np.flatnonzero(var["genome"].isin([genome, ""]))
        return ChunkedInput(
            obs,
            var.iloc[features],
            n_values,
            _iter_chunks(path, group.name, features),
            has_filtered_name(path),
        )


def _read_features(group: h5py.Group) -> pd.DataFrame:
    if "features" not in group:
        names = read_dataset(group["gene_names"])
        return pd.DataFrame({"gene_ids": read_dataset(group["genes"])}, index=names)
    features = group["features"]
    names = read_dataset(features["name"])
    extra = sorted(set(features) - {"name", "_all_tag_keys", *_FEATURE_COLUMNS})
    columns = {
        _FEATURE_COLUMNS.get(key, key): np.broadcast_to(read_dataset(dataset), names.shape)
        for key in [*_FEATURE_COLUMNS, *extra]
        if getattr(dataset := features.get(key), "shape", None) in (names.shape, ())
    }
    return pd.DataFrame(columns, index=names)


def _iter_chunks(path: Path, group_name: str, features: Array) -> Iterator[tuple[int, CSR]]:
    with h5py.File(path) as file:
        group = file[group_name]
        indptr = group["indptr"][:].astype(np.int64)
        check_indptr(indptr, group["shape"][1], min(len(group["data"]), len(group["indices"])))
        for rows in slice_by_nnz(np.diff(indptr)):
            ends = indptr[rows.start : rows.stop + 1]
            arrays = (group[name][ends[0] : ends[-1]] for name in ("data", "indices"))
            chunk = sp.csr_matrix((*arrays, ends - ends[0]), (len(ends) - 1, group["shape"][0]))
            check_sparse_structure(chunk)
            yield rows.start, take_columns(to_canonical_csr(chunk), features)
