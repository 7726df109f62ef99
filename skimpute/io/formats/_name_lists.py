"""The lists of barcodes and features that lie beside a Matrix Market file."""

import csv
import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import anndata
import numpy as np
import pandas as pd

from skimpute.io._text import iter_text_lines
from skimpute.io.formats._orientation import GENES, classify_column
from skimpute.utils import Array

_LIST_SUFFIX = re.compile(r"(\.(tsv|csv|txt))?(\.gz)?$", re.IGNORECASE)
#: The words by which a list's file name differs from the matrix's, in order of preference.
_CELL_LISTS = (
    "barcodes",
    "barcode",
    "cell metadata",
    "cells",
    "cell names",
    "cell ids",
    "cell barcodes",
)
_GENE_LISTS = ("features", "genes", "all genes", "feature", "gene", "gene names", "gene ids")
_HEADER_WORD = re.compile(
    r"((gene|feature|cell|bc|ensembl)s?[-_. ]?)?(ids?|names?|symbols?|barcodes?|wells|index)"
    r"|genes?|features?|cells?|x|V1|0|",
    re.IGNORECASE,
)
_FEATURE_TYPE = re.compile(r"Gene Expression|.* Capture|Peaks|Custom|.* Probe", re.IGNORECASE)
#: Cell Ranger pads genome names with underscores in the IDs of a multi-genome reference.
_GENOME_PREFIX = r"^(.+?)_+ENS[A-Z]*G\d+"


class NameList(NamedTuple):
    """The rows of a list file, and its header if it has one."""

    path: Path
    rows: pd.DataFrame
    header: list[str] | None


def split_words(name: str) -> list[str]:
    """Return the lower-case alphanumeric words of a file name."""
    return re.findall(r"[^\W_]+", name.lower())


def _find_list(matrix: Path, keys: Sequence[str], *, allow_other_prefix: bool) -> Path | None:
    matrix_words, matches = Counter(split_words(_LIST_SUFFIX.sub("", matrix.name))), []
    for file in matrix.parent.iterdir():
        is_text = re.search(r"\.(tsv|csv|txt|mtx_rows|mtx_cols)(\.gz)?$", file.name, re.IGNORECASE)
        if is_text and not file.name.startswith("."):
            words = Counter(split_words(_LIST_SUFFIX.sub("", file.name)))
            extra = words - matrix_words
            for rank, key in enumerate(keys):
                if Counter(key.split()) <= extra:
                    matches.append(
                        (
                            (
                                extra.total() - len(key.split()),
                                -(words & matrix_words).total(),
                                rank,
                            ),
                            file,
                        )
                    )
    if not matches:
        return None
    best = min(score for score, _ in matches)
    files = sorted(file for score, file in matches if score == best)
    is_unique = len({file.name.removesuffix(".gz") for file in files}) == 1
    return files[0] if best[0] == 0 or (allow_other_prefix and is_unique) else None


def _read_sidecar_table(path: Path | None) -> NameList | None:
    if path is None:
        return None
    lines = [line for line in iter_text_lines(path) if line.strip(" \t,")]
    last = lines[-1] if lines else ""
    separator = (
        "\t"
        if "\t" in last
        else " "
        if '" "' in last
        else ";"
        if ";" in last and "," not in last
        else ","
    )
    rows = list(csv.reader(lines, delimiter=separator))
    header = None
    if (
        rows
        and (len(rows[0]) == len(rows[-1]) - 1 or _HEADER_WORD.fullmatch(rows[0][0].strip("# ")))
        and rows[0][0] != "IDS"
    ):
        header, rows = (
            [""] * (len(rows[-1]) - len(rows[0])) + [name.strip("# ") for name in rows[0]],
            rows[1:],
        )
        # A numbered list that starts at 0 has no header.
        if header[0] == "0" and rows and rows[0][0] == "1":
            rows.insert(0, header)
            header = None
    frame = pd.DataFrame(rows, dtype=object).fillna("").map(str.strip)
    numbers = (list(map(str, range(start, start + len(frame)))) for start in (0, 1))
    if frame.shape[1] > 1 and frame[0].tolist() in numbers and (header is None or not header[0]):
        frame, header = frame.iloc[:, 1:], header and header[1:]
    return NameList(path, frame, header)


def find_name_lists(matrix: Path) -> tuple[NameList | None, NameList | None, str | None]:
    """Return the lists of cells and genes, and where the cells are if the lists' names say so."""
    is_alone = (
        len({f.name.removesuffix(".gz") for f in matrix.parent.iterdir() if is_matrix_file(f)}) == 1
    )
    rows, columns = (
        _read_sidecar_table(_find_list(matrix, [key], allow_other_prefix=False))
        for key in ("rows", "cols")
    )
    if rows and columns and len(rows.rows):
        # alevin-fry has cells in rows, and Expression Atlas genes.
        has_gene_rows = classify_column("", rows.rows.iloc[:, 0].tolist()) == GENES
        return (columns, rows, "columns") if has_gene_rows else (rows, columns, "rows")
    cells = _read_sidecar_table(_find_list(matrix, _CELL_LISTS, allow_other_prefix=is_alone))
    genes = _read_sidecar_table(_find_list(matrix, _GENE_LISTS, allow_other_prefix=True))
    symbols = genes and genes.path.with_name(genes.path.name.replace(".genes.", ".genes.names."))
    if genes and symbols and symbols != genes.path and symbols.exists():
        # kallisto|bustools lists IDs and symbols in two files, and may leave a symbol empty.
        names = [line.strip() for line in iter_text_lines(symbols)]
        if len(names) == len(genes.rows):
            genes = genes._replace(rows=genes.rows.iloc[:, :1].assign(name=names))
    prefix_path = cells and cells.path.with_name(
        cells.path.name.replace(".barcodes.", ".barcodes.prefix.")
    )
    if cells and prefix_path and prefix_path != cells.path and prefix_path.exists():
        # In batch mode, kallisto lists the barcode of each cell's sample in a file of its own.
        prefixes = [line.strip() for line in iter_text_lines(prefix_path) if line.strip()]
        if len(prefixes) != len(cells.rows):
            raise ValueError(
                f"{prefix_path} has {len(prefixes):,} lines for {len(cells.rows):,} barcodes."
            )
        cells = NameList(cells.path, cells.rows.iloc[:, :1].assign(sample=prefixes), ["", "sample"])
    has_cell_rows = matrix.name.startswith("cells_x_") or (
        cells and cells.path.name.startswith("cell_metadata")
    )
    return cells, genes, "rows" if has_cell_rows else None


def is_matrix_file(path: Path) -> bool:
    """Return whether ``path`` is named as a Matrix Market file, and is not macOS's ``._`` file."""
    return path.name.lower().removesuffix(".gz").endswith(".mtx") and not path.name.startswith(".")


def _get_column_names(names: NameList, defaults: list[str]) -> list[str]:
    header = [*(names.header or defaults), *[""] * names.rows.shape[1]][: names.rows.shape[1]]
    labels = pd.Index(
        [name.replace("/", "_") or f"column_{j + 1}" for j, name in enumerate(header)], dtype=object
    )
    return list(anndata.utils.make_index_unique(labels))


def build_obs(cells: NameList) -> pd.DataFrame:
    """Index by the first column, and keep the others as annotation."""
    frame = cells.rows.set_axis(_get_column_names(cells, []), axis=1)
    obs = frame.iloc[:, 1:].set_axis(pd.Index(frame.iloc[:, 0].to_numpy()))
    # A code such as 007 stays text.
    numeric = [
        name
        for name in obs
        if obs[name].str.fullmatch(r"-?(0|[1-9]\d{0,14})(\.\d+)?(e[-+]?\d+)?|").all()
    ]
    return obs.assign(**{name: pd.to_numeric(obs[name]) for name in numeric})


def build_var(genes: NameList) -> pd.DataFrame:
    """Index by the symbols, and name the columns of IDs, types and genomes as scanpy does."""
    labels = _get_column_names(genes, ["id", "name"])
    frame = genes.rows.set_axis(labels, axis=1)
    symbol = next(
        (label for label in labels if re.search("name|symbol", label, re.IGNORECASE)), labels[0]
    )
    var = frame.drop(columns=symbol).set_axis(
        pd.Index(np.where(frame[symbol] == "", frame[labels[0]], frame[symbol]))
    )
    identifier = next((label for label in var if re.search("ids?$", label, re.IGNORECASE)), None)
    feature_type = next(
        (label for label in var if any(map(_FEATURE_TYPE.fullmatch, var[label].unique()))), None
    )
    return var.rename(columns={identifier: "gene_ids", feature_type: "feature_types"})


def get_genomes(var: pd.DataFrame) -> Array:
    """Return each feature's genome, or the empty string."""
    if "genome" in var:
        return np.asarray(var["genome"], object)
    identifiers = pd.Series(np.asarray(var.get("gene_ids", var.index), object)).astype(str)
    prefixes = {
        match[1]
        for name in identifiers
        if "_ENS" in name and (match := re.match(_GENOME_PREFIX, name))
    }
    genomes = np.full(len(var), "", object)
    for prefix in sorted(prefixes, key=len):
        genomes[identifiers.str.startswith(f"{prefix}_").to_numpy(bool)] = prefix
    return genomes
