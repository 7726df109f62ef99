"""AnnData stores: ``.h5ad`` files and ``.zarr`` directories."""

import io
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import anndata
import h5py
import numpy as np
import pandas as pd
import zarr

from skimpute.io._arguments import ReadOptions, ResultStream
from skimpute.io._errors import translate_layout_errors
from skimpute.io._layers import is_numbered, list_matrices
from skimpute.io._store import (
    SPARSE_ENCODINGS,
    append_chunk,
    configure_writes,
    open_store,
    read_dataset,
    require_mapping,
)
from skimpute.io._store_checks import check_sparse_element, check_stored_sizes
from skimpute.io._store_copy import copy_store
from skimpute.utils import Array, check_fits_memory


def has_backed_layout(root: Any) -> bool:
    """Return whether a store's elements can be opened and added by name.

    That excludes layouts before anndata 0.7, and the indexed mappings of ``compat="0.14"``.
    """
    versions = {
        root[slot].attrs.get("encoding-version")
        for slot in ("layers", "obsm", "uns")
        if slot in root
    }
    return root.attrs.get("encoding-type") == "anndata" and versions <= {"0.1.0"}


def _read_store(path: Path, read_function: Callable[[Path], anndata.AnnData]) -> anndata.AnnData:
    with open_store(path) as root:
        check_stored_sizes(root, path)
        if has_backed_layout(root):
            for matrix in list_matrices(open_backed(root)).values():
                if not hasattr(matrix, "format"):
                    check_fits_memory(matrix.shape[0], matrix.shape[1], matrix.dtype.itemsize)
    with translate_layout_errors():
        adata = read_function(path)
    _restore_names(adata)
    with open_store(path) as root:
        _restore_categories(root, adata)
    return adata


def _restore_categories(root: Any, adata: anndata.AnnData) -> None:
    """Apply the factor levels that SeuratDisk stores without a link from their codes."""
    for slot, frame in (("obs", adata.obs), ("var", adata.var)):
        for name in root.get(f"{slot}/__categories", ()) if isinstance(root, h5py.Group) else ():
            if name in frame and frame[name].dtype.kind in "iu":
                levels = read_dataset(root[slot]["__categories"][name])
                # R's missing integer is the lowest one, which wraps when 1 is subtracted.
                frame[name] = pd.Categorical.from_codes(
                    frame[name].where(frame[name].between(0, len(levels) - 1), -1), levels
                )


def _restore_names(adata: anndata.AnnData) -> None:
    """Index by the names that SeuratDisk leaves in a column, beside a numbered index."""
    for frame in (adata.obs, adata.var, *([adata.raw.var] if adata.raw else [])):
        column = next((name for name in ("_index", "features") if name in frame), None)
        if column and is_numbered(frame.index):
            frame.index = pd.Index(frame[column].astype(str).to_numpy(object))
        # The name is reserved, so such a column could not be written.
        if "_index" in frame and frame.index.equals(pd.Index(frame["_index"].astype(str))):
            del frame["_index"]


def read_h5ad(path: Path, options: ReadOptions) -> anndata.AnnData:
    """Read an ``.h5ad`` file into memory."""
    return _read_store(path, anndata.read_h5ad)


def read_zarr(path: Path, options: ReadOptions) -> anndata.AnnData:
    """Read a Zarr store into memory."""
    return _read_store(path, anndata.read_zarr)


def read_converted(
    convert: Callable[[Path, Any], None], path: Path, options: ReadOptions
) -> anndata.AnnData:
    """Read a file into memory, through the function that converts it to an ``.h5ad``."""
    with h5py.File(io.BytesIO(), "w") as root, configure_writes():
        convert(path, root)
        with translate_layout_errors():
            return anndata.io.read_elem(root)


def open_stored_matrix(element: Any) -> Any:
    """Return an HDF5 or Zarr element as an indexable matrix, or ``None`` if it is none."""
    encoding = None if element is None else element.attrs.get("encoding-type", "array")
    if encoding in SPARSE_ENCODINGS:
        check_sparse_element(element)
        return anndata.io.sparse_dataset(element)
    return element if encoding == "array" else None


def open_backed(
    root: Any, open_matrix: Callable[[Any], Any] = open_stored_matrix
) -> anndata.AnnData:
    """Return an AnnData whose ``X``, layers and ``.raw`` stay in the open store ``root``.

    ``obsm`` has only its keys, with zero-width arrays as values. Writers copy the store itself.
    """
    with translate_layout_errors():
        obs, var = (anndata.io.read_elem(root[name]) for name in ("obs", "var"))
        uns = anndata.io.read_elem(root["uns"]) if "uns" in root else {}
        raw = None
        if "raw/X" in root:
            raw = {"X": open_matrix(root["raw/X"]), "var": anndata.io.read_elem(root["raw/var"])}
        return anndata.AnnData(
            open_matrix(root.get("X")),
            obs,
            var,
            uns,
            obsm={key: np.empty((len(obs), 0)) for key in root.get("obsm", ())},
            layers={key: open_matrix(root["layers"][key]) for key in root.get("layers", ())},
            raw=raw,
        )


def get_column_names(adata: anndata.AnnData, columns: Array) -> pd.Index:
    """Return unique names, valid as keys of a store, for the selected ``columns``."""
    return anndata.utils.make_index_unique(
        adata.var_names[columns].astype(str).str.replace("/", "|")
    )


def build_gene_frame(adata: anndata.AnnData, columns: Array, values: Array) -> pd.DataFrame:
    """Label a result that has only the selected ``columns``."""
    return pd.DataFrame(values, adata.obs_names, get_column_names(adata, columns), copy=False)


def write_store(path: Path, result: ResultStream) -> None:
    """Copy the input to ``path`` and add the result to the layers, or to ``obsm``."""
    with configure_writes():
        copy_store(result.adata, result.store_path, path)
        with open_store(path, "r+") as root:
            group = require_mapping(root, "layers" if result.columns is None else "obsm")
            if result.columns is not None:
                chunks = list(result.chunks)
                for name in chunks[0]:
                    values = np.vstack([chunk[name] for chunk in chunks])
                    frame = build_gene_frame(result.adata, result.columns, values)
                    anndata.io.write_elem(group, name, frame)
                return
            for index, chunk in enumerate(result.chunks):
                for name, values in chunk.items():
                    if index == 0 and name in group:
                        del group[name]
                    append_chunk(group, name, values)


def annotate_store(path: Path, annotations: Mapping[str, Any]) -> None:
    """Set each ``"slot/key"`` of ``annotations`` in the store; the value ``None`` deletes it."""
    with configure_writes():
        with open_store(path, "r+") as root:
            frames = {slot: anndata.io.read_elem(root[slot]) for slot in ("obs", "var")}
            for field, value in annotations.items():
                slot, _, key = field.partition("/")
                container = frames[slot] if slot in frames else require_mapping(root, slot)
                if value is None:
                    if key in container:
                        del container[key]
                elif slot in frames:
                    container[key] = value
                else:
                    anndata.io.write_elem(container, key, value)
            for slot, frame in frames.items():
                anndata.io.write_elem(root, slot, frame)
        if path.is_dir():
            zarr.consolidate_metadata(path)


def check_annotations_writable(adata: anndata.AnnData, path: Path) -> None:
    """Write the first rows of ``obs`` and ``var``, and ``uns``, beside ``path``, as a trial."""
    trial_path = path.with_name(f"trial-{path.name}")
    zarr_format = 2 if path.suffix.lower() == ".zarr" else None
    elements = {"obs": adata.obs.iloc[:2], "var": adata.var.iloc[:2], "uns": dict(adata.uns)}
    with configure_writes(), open_store(trial_path, "w", zarr_format=zarr_format) as root:
        for slot, element in elements.items():
            try:
                anndata.io.write_elem(root, slot, element)
            except (ValueError, TypeError) as error:
                names = [name for name in element if "/" in str(name)]
                cause = f"the name {names[0]!r} has a '/'. Rename it" if names else str(error)
                raise ValueError(f"{slot} cannot be written to {path.name}: {cause}.") from error
