"""R's serialised objects: a matrix, a Seurat object or a SingleCellExperiment in an ``.rds``."""

import json
import logging
import lzma
import warnings
from functools import cached_property
from pathlib import Path
from typing import Any

import anndata
import numpy as np
import pandas as pd
import scipy.sparse as sp

from skimpute.io._arguments import ReadOptions
from skimpute.utils import CSR, Array, check_sparse_structure, import_extra, to_narrowest_csr

#: The bit with which R marks a string as Latin-1.
_LATIN1_FLAG = 4


def reject_r_object(path: Path, options: ReadOptions) -> anndata.AnnData:
    """Raise an error with the R command that saves the object in ``path`` as ``.rds``."""
    loader = (
        "SeuratDisk::LoadH5Seurat({})" if path.suffix.lower() == ".h5seurat" else "get(load({}))"
    )
    # A JSON string is also a valid R string literal.
    load = loader.format(json.dumps(str(path), ensure_ascii=False))
    raise ValueError(
        f'{path} is not an .rds file. Save it as one in R: saveRDS({load}, "counts.rds").'
    )


class _RNode:
    """A parsed R object, of which only the parts that are needed get converted.

    A Seurat object also holds functions and environments, which have no equivalent in Python.
    """

    def __init__(self, parsed: Any) -> None:
        self.parsed = parsed.referenced_object or parsed

    @cached_property
    def slots(self) -> dict[str, "_RNode"]:
        """The attributes, which include an S4 object's slots, without those that are NULL."""
        slots, pair = {}, self.parsed.attributes
        while pair is not None and pair.info.type.name == "LIST":
            if (node := _RNode(pair.value[0])).parsed.info.type.name not in ("NILVALUE", "SYM"):
                slots[_RNode(pair.tag).parsed.value.value.decode()] = node
            pair = pair.value[1]
        return slots

    def get_members(self) -> dict[str, "_RNode"]:
        """Return the members of a list by name."""
        names = (
            self.slots["names"].get_vector()
            if "names" in self.slots
            else map(str, range(len(self.parsed.value)))
        )
        return dict(zip(names, map(_RNode, self.parsed.value), strict=True))

    def get_vector(self) -> Any:
        """Return an atomic vector or a factor, without its names and dimensions."""
        if self.parsed.info.type.name == "STR":
            return np.array(
                [
                    None
                    if item.value is None
                    else item.value.decode("latin-1" if item.info.gp & _LATIN1_FLAG else "utf-8")
                    for item in self.parsed.value
                ],
                object,
            )
        values = self.parsed.value
        if "levels" in self.slots:
            return pd.Categorical.from_codes(
                np.ma.filled(values, 0) - 1, self.slots["levels"].get_vector()
            )
        return (
            np.ma.filled(values.astype(float), np.nan)
            if np.ma.is_masked(values)
            else np.asarray(values)
        )

    def get_names(self, axis: int) -> Any:
        """Return a matrix's names along ``axis``, if it has any."""
        names = self.slots.get("Dimnames", self.slots.get("dimnames"))
        node = names and _RNode(names.parsed.value[axis])
        return node.get_vector() if node and node.parsed.info.type.name == "STR" else None

    def get_counts(self) -> CSR:
        """Return a genes x cells matrix as cells x genes."""
        if {"i", "p", "x", "Dim"} <= set(self.slots):
            values, indices, indptr, shape = (
                self.slots[name].get_vector() for name in ("x", "i", "p", "Dim")
            )
            check_sparse_structure(
                matrix := sp.csr_matrix((values, indices, indptr), tuple(shape[::-1]))
            )
            return to_narrowest_csr(matrix)
        if "dim" in self.slots and self.parsed.info.type.name in ("INT", "REAL"):
            return to_narrowest_csr(self.get_vector().reshape(self.slots["dim"].get_vector()[::-1]))
        name = self.slots["class"].get_vector()[0] if "class" in self.slots else "another object"
        raise ValueError(
            f"The .rds file holds {name} where counts were expected. Save a dgCMatrix, or a Seurat "
            "object or SingleCellExperiment whose counts are one."
        )


def _build_obs(columns: _RNode, names: Array | None, n_cells: int) -> pd.DataFrame:
    vectors = {
        name: node.get_vector()
        for name, node in columns.get_members().items()
        if node.parsed.info.type.name in ("STR", "INT", "REAL", "LGL")
    }
    obs = pd.DataFrame(
        {name: values for name, values in vectors.items() if len(values) == n_cells},
        _build_index(names, n_cells),
    )
    return obs.astype({name: "category" for name in obs if obs[name].dtype.kind == "O"})


def _build_index(names: Array | None, size: int) -> pd.Index:
    return pd.RangeIndex(size).astype(str) if names is None else pd.Index(names).astype(str)


def _read_matrix(node: _RNode) -> anndata.AnnData:
    X = node.get_counts()
    obs, var = (
        pd.DataFrame(index=_build_index(node.get_names(1 - axis), X.shape[axis])) for axis in (0, 1)
    )
    return anndata.AnnData(X, obs, var)


def _read_seurat(path: Path, root: _RNode) -> anndata.AnnData:
    assays = root.slots["assays"].get_members()
    # The active assay of a processed object is often SCT or integrated, which hold no raw counts.
    name = next(
        name
        for name in ("RNA", "Spatial", "originalexp", *root.slots["active.assay"].get_vector())
        if name in assays
    )
    logging.getLogger("skimpute").warning(
        f"{path.name}: reading the assay {name!r} of {list(assays)}."
    )
    slots = assays[name].slots
    if "layers" in slots:
        adata = _join_layers(slots)
    else:
        adata = _read_matrix(
            slots["counts"] if slots["counts"].get_names(1) is not None else slots["data"]
        )
    cells = (metadata := root.slots["meta.data"]).slots["row.names"].get_vector()
    adata.obs = _build_obs(metadata, cells, len(cells)).loc[adata.obs_names]
    return adata


def _join_layers(slots: dict[str, _RNode]) -> anndata.AnnData:
    """Return the counts of a Seurat 5 assay, which may be split into one layer per sample."""
    layers, (cells, genes) = (
        slots["layers"].get_members(),
        (slots[name].get_names(0) for name in ("cells", "features")),
    )
    X = sp.csr_matrix((len(cells), len(genes)), dtype=np.float32)
    names = [name for name in layers if name.partition(".")[0] == "counts"] or [
        name for name in layers if name.partition(".")[0] == "data"
    ]
    for name in names:
        # Each map is a logical matrix of which cells or features a layer has.
        rows, columns = (
            np.flatnonzero(
                slots[axis]
                .get_vector()
                .reshape(-1, size)[list(slots[axis].get_names(1)).index(name)]
            )
            for axis, size in zip(("cells", "features"), X.shape, strict=True)
        )
        entries = layers[name].get_counts().tocoo()
        X = X + sp.csr_matrix((entries.data, (rows[entries.row], columns[entries.col])), X.shape)
    return anndata.AnnData(X, pd.DataFrame(index=cells), pd.DataFrame(index=genes))


def _read_experiment(root: _RNode) -> anndata.AnnData:
    assays = root.slots["assays"].slots["data"].slots["listData"].get_members()
    adata = _read_matrix(assays.get("counts", next(iter(assays.values()))))
    columns = root.slots["colData"].slots
    adata.obs = _build_obs(
        columns["listData"],
        columns["rownames"].get_vector() if "rownames" in columns else None,
        adata.n_obs,
    )
    ranges = root.slots["rowRanges"].slots if "rowRanges" in root.slots else {}
    names = (
        ranges["partitioning"].slots.get("NAMES")
        if "partitioning" in ranges
        else root.slots.get("NAMES")
    )
    if names:
        adata.var_names = pd.Index(names.get_vector())
    return adata


def read_rds(path: Path, options: ReadOptions) -> anndata.AnnData:
    """Read the counts and the cells' metadata into memory."""
    parser = import_extra("rdata", "rds").parser
    try:
        with warnings.catch_warnings(action="ignore"):
            root = _RNode(parser.parse_file(path, extension=".rds").object)
    except (
        NotImplementedError,
        IndexError,
        ValueError,
        AssertionError,
        RuntimeError,
        lzma.LZMAError,
    ) as error:
        raise OSError(error) from error
    if "meta.data" in root.slots:
        return _read_seurat(path, root)
    if "colData" in root.slots:
        return _read_experiment(root)
    adata = _read_matrix(root)
    return adata.T.copy() if options.cells_in == "rows" else adata
