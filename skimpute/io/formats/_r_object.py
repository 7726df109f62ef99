"""The counts of R's objects: matrices, Seurat objects and SingleCellExperiments."""

import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import anndata
import numpy as np
import pandas as pd
import scipy.sparse as sp

from skimpute.io._arguments import ReadOptions
from skimpute.io._count_layer import COUNT_NAME, OTHER_NAME, rank_layers
from skimpute.io._features import OTHER_TYPE
from skimpute.io._inspection import inspect_layer
from skimpute.io.formats._r_node import EXPORTED_COUNTS, RNode, format_export_command, parse_r_file
from skimpute.preprocessing import CountRecovery
from skimpute.utils import CSR, Array, NotCountsError

#: Beside the genes, an assay or layer with less than this fraction of them is another modality.
_MIN_GENE_FRACTION = 0.5


class _Layer(NamedTuple):
    """A matrix, and the indices of its cells and genes in its assay."""

    node: RNode
    rows: Array
    columns: Array


class _Assay(NamedTuple):
    """Layers of some cells and genes."""

    obs: pd.DataFrame
    var: pd.DataFrame
    layers: dict[str, _Layer]


def reject_h5seurat(path: Path, options: ReadOptions) -> anndata.AnnData:
    """Raise an error with the R command that saves the object in ``path`` as ``.rds``."""
    raise ValueError(
        f"{path} must be saved as .rds first, in R: {format_export_command(path, 'x')}"
    )


def _build_frame(names: Array | None, size: int, *tables: RNode | None) -> pd.DataFrame:
    index = pd.RangeIndex(size).astype(str) if names is None else pd.Index(names).fillna("NA")
    columns = [table.get_columns(size) for table in tables if table]
    return pd.DataFrame({key: item for table in columns for key, item in table.items()}, index)


def _get_slot(node: RNode, *names: str) -> Any:
    for name in names:
        if name not in node.slots:
            return None
        node = node.slots[name]
    return node


def _read_seurat_assay(assay: RNode, obs: pd.DataFrame) -> _Assay:
    if "layers" in assay.slots:
        # Each map is a logical matrix of which cells or features each layer has.
        cells, genes = (
            pd.DataFrame(
                node.get_vector().reshape(-1, len(node.get_names(0))).T,
                node.get_names(0),
                node.get_names(1),
            )
            for node in (_get_slot(assay, "cells"), _get_slot(assay, "features"))
        )
        layers = {
            name: _Layer(node, np.flatnonzero(cells[name]), np.flatnonzero(genes[name]))
            for name, node in assay.slots["layers"].get_members().items()
            if not name.startswith("scale.data")
        }
        var = _build_frame(genes.index, len(genes), assay.slots.get("meta.data"))
        return _Assay(obs.loc[cells.index], var, layers)
    # Seurat 2 has the counts in raw.data, with the cells that were filtered out.
    nodes = {
        name: node
        for name in ("counts", "raw.data", "data")
        if (node := assay.slots.get(name))
        and (not node.is_matrix() or node.get_names(1) is not None)
    }
    names = {
        name: [pd.Index(_to_list(node.get_names(axis))) for axis in (0, 1)]
        for name, node in nodes.items()
    }
    genes, cells = next(
        (pair for pair in names.values() if len(pair[0])), [pd.Index([]), obs.index]
    )
    obs = obs.loc[cells[cells.isin(obs.index)]]
    layers = {
        name: _Layer(
            node, obs.index.get_indexer(names[name][1]), _match_names(genes, names[name][0])
        )
        for name, node in nodes.items()
    }
    return _Assay(obs, _build_frame(genes, len(genes), assay.slots.get("meta.features")), layers)


def _to_list(names: Array | None) -> list[str]:
    return [] if names is None else list(names)


def _match_names(names: pd.Index, subset: pd.Index) -> Array:
    return (
        np.arange(len(names)) if names.equals(subset) else np.asarray(names.get_indexer_for(subset))
    )


def _read_experiment(root: RNode) -> _Assay:
    store = root.slots["assays"]
    # Before Bioconductor 3.10, the assays were a field of a reference class.
    fields = store.slots[".xData"].get_members() if ".xData" in store.slots else store.slots
    nodes = fields.get(".->data", fields["data"]).slots["listData"].get_members()
    matrix: Any = next((node for node in nodes.values() if node.is_matrix()), None)
    gene_tables = (
        _get_slot(root, "elementMetadata"),
        _get_slot(root, "rowRanges", "elementMetadata"),
    )
    n_cells, n_genes = (
        int(table.slots["nrows"].get_vector()[0])
        for table in (root.slots["colData"], gene_tables[0])
    )
    stored_names = [
        _get_slot(root, "colData", "rownames"),
        _get_slot(root, "NAMES")
        or _get_slot(root, "rowRanges", "partitioning", "NAMES")
        or _get_slot(root, "rowRanges", "ranges", "NAMES"),
    ]
    cells, genes = (
        names.get_vector() if names else matrix and matrix.get_names(1 - axis)
        for axis, names in enumerate(stored_names)
    )
    return _Assay(
        _build_frame(cells, n_cells, root.slots["colData"]),
        _build_frame(genes, n_genes, *gene_tables),
        {
            name: _Layer(node, np.arange(n_cells), np.arange(n_genes))
            for name, node in nodes.items()
        },
    )


def _group_layers(layers: dict[str, _Layer]) -> dict[str, list[_Layer]]:
    """Join the layers of one kind, such as ``counts.1`` and ``counts.2``, that divide the cells."""
    groups: list[list[str]] = []
    for name in sorted(layers, key=lambda name: ("." in name, -len(layers[name].columns))):
        _, rows, columns = layers[name]
        for group in groups:
            if (
                group[0].partition(".")[0] == name.partition(".")[0]
                and np.isin(columns, layers[group[0]].columns).any()
                and not any(np.isin(rows, layers[member].rows).any() for member in group)
            ):
                group.append(name)
                break
        else:
            groups.append([name])
    n_genes = max((len(layer.columns) for layer in layers.values()), default=0)
    return {
        "+".join(group): [layers[name] for name in group]
        for group in groups
        if len(layers[group[0]].columns) >= _MIN_GENE_FRACTION * n_genes
    }


def _join_layers(layers: list[_Layer], shape: tuple[int, int]) -> CSR:
    parts = []
    for node, rows, columns in layers:
        X = node.get_counts()
        if not all(map(np.array_equal, (rows, columns), map(np.arange, shape))):
            entries = X.tocoo()
            rows, columns = rows[entries.row], columns[entries.col]
            is_kept = (rows >= 0) & (columns >= 0)
            X = sp.csr_matrix((entries.data[is_kept], (rows[is_kept], columns[is_kept])), shape)
        parts.append(X)
    return sum(parts[1:], parts[0])


def _select_counts(assay: _Assay, requested: str) -> tuple[str, anndata.AnnData]:
    """Return the layer that ranks first, as among an AnnData's, or else the ``requested`` one."""
    if requested and requested not in assay.layers:
        raise ValueError(f"assay={requested!r} not found; choose from {list(assay.layers)}.")
    groups = {requested: [assay.layers[requested]]} if requested else _group_layers(assay.layers)
    matrices, errors = {}, {}
    for name, layers in groups.items():
        if other := next((layer.node for layer in layers if not layer.node.is_matrix()), None):
            errors[name] = f"is a {other.class_name}, and not a matrix in memory"
        else:
            matrices[name] = _join_layers(layers, (len(assay.obs), len(assay.var)))
    # The first matrix without a name of counts has the role of an AnnData's X.
    main = next((name for name in matrices if requested or not COUNT_NAME.search(name)), None)
    candidates, inspections = {}, {}
    for name, X in matrices.items():
        # After a merge, a sample may have only its normalised values.
        values = matrices[main] if main and main.startswith("data") else X
        is_missing = (X.getnnz(axis=1) == 0) & (values.getnnz(axis=1) > 0)
        X = (X + values.multiply(is_missing[:, None])).tocsr() if is_missing.any() else X
        adata = anndata.AnnData(X, assay.obs, assay.var)
        inspections[None if name == main else name] = inspection = inspect_layer(adata, None)
        if inspection.error:
            errors[name] = inspection.error
        elif is_missing.any():
            adata.X = (inspection.recovery or CountRecovery())(X, range(adata.n_obs))
            inspections[name] = inspection._replace(recovery=None)
        candidates[name] = adata
    best = [name or str(main) for name in rank_layers(inspections)]
    if len(best) > 1:
        raise ValueError(f"The layers {best} hold different counts. Name one in assay= or --assay.")
    if not best:
        raise NotCountsError(
            "; ".join(f"{name!r} {error}" for name, error in errors.items()) or "no counts"
        )
    genes = np.unique(np.concatenate([layer.columns for layer in groups[best[0]]]))
    adata = candidates[best[0]]
    return best[0], adata if len(genes) == adata.n_vars else adata[:, genes[genes >= 0]].copy()


def _read_seurat(root: RNode, requested: str) -> tuple[str, anndata.AnnData]:
    metadata = root.slots.get("meta.data") or root.slots["data.info"]
    cells = metadata.slots["row.names"].get_vector()
    obs = _build_frame(cells, len(cells), metadata)
    nodes = root.slots["assays"].get_members() if "assays" in root.slots else {"RNA": root}
    name, _, layer = requested.partition("/")
    if name and name not in nodes:
        raise ValueError(f"assay={name!r} not found; choose from {list(nodes)}.")
    names = [name] if name else [name for name in nodes if not OTHER_TYPE.fullmatch(name.lower())]
    assays = {name: _read_seurat_assay(nodes[name], obs) for name in names}
    n_genes, errors = max((len(assay.var) for assay in assays.values()), default=0), []
    for name in sorted(assays, key=lambda name: (name.upper() != "RNA", -len(assays[name].var))):
        if not requested and (OTHER_NAME.search(name) or nodes[name].class_name == "SCTAssay"):
            errors.append(f"{name!r} holds SCTransform's estimates or a part of the counts")
        elif name.upper() == "RNA" or len(assays[name].var) >= _MIN_GENE_FRACTION * n_genes:
            try:
                layer, adata = _select_counts(assays[name], layer)
                return f"the assay {name!r} of {list(nodes)}, layer {layer!r}", adata
            except NotCountsError as error:
                errors.append(f"in {name!r}, {error}")
            except ValueError as error:
                if "Gene Expression" not in str(error):
                    raise ValueError(
                        f"{error} In a Seurat object, write '{name}/LAYER'."
                    ) from error
    raise NotCountsError(f"of the assays {list(nodes)}, {'; '.join(errors) or 'none has genes'}")


def _iter_objects(node: RNode, name: str = "") -> Iterator[tuple[str, RNode]]:
    """Yield what can be read of ``node``, within lists too."""
    if {"meta.data", "data.info", "colData"} & set(node.slots) or node.is_matrix():
        yield name, node
    elif node.type in ("VEC", "LIST"):
        for key, member in node.get_members().items():
            yield from _iter_objects(member, f"{name}${key}".lstrip("$"))


def _read_object(node: RNode, options: ReadOptions) -> tuple[str, anndata.AnnData]:
    if node.is_matrix():
        if options.assay:
            raise ValueError(
                f"assay={options.assay!r} cannot be selected: the file holds one matrix."
            )
        X = node.get_counts()
        obs, var = (_build_frame(node.get_names(1 - axis), X.shape[axis]) for axis in (0, 1))
        adata = anndata.AnnData(X, obs, var)
        return "", adata.T.copy() if options.cells_in == "rows" else adata
    if "colData" not in node.slots:
        return _read_seurat(node, options.assay or "")
    name, adata = _select_counts(assay := _read_experiment(node), options.assay or "")
    return f"the assay {name!r} of {list(assay.layers)}", adata


def read_r_file(path: Path, options: ReadOptions) -> anndata.AnnData:
    """Read the counts and the annotation of cells and genes into memory."""
    objects = dict(_iter_objects(root := parse_r_file(path)))
    if options.assay in objects:
        objects, options = {options.assay: objects[options.assay]}, options._replace(assay=None)
    if len(objects) > 1:
        raise ValueError(
            f"{path} holds several objects: {list(objects)[:20]}. Name one in assay= or --assay."
        )
    command = format_export_command(path, EXPORTED_COUNTS)
    if not objects:
        members = {name: node.class_name for name, node in root.get_members().items()}
        raise ValueError(
            f"{path} holds {f'the members {members}' if members else root.class_name}, and no "
            f"matrix, Seurat object or SingleCellExperiment. Save the counts, in R: {command}"
        )
    member, node = objects.popitem()
    try:
        choice, adata = _read_object(node, options)
    except NotCountsError as error:
        raise NotCountsError(
            f"{path} has no raw counts, and raw counts are needed: {error}. If R can read them, "
            f"save them there: {command}"
        ) from error
    if choice or member:
        logging.getLogger("skimpute").warning(
            f"{path.name}: reading {choice or repr(member)}. --assay (in Python, assay=) names "
            "another."
        )
    return adata
