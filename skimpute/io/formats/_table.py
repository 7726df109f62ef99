"""CSV and TSV tables of counts."""

import io
import logging
import re
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from pathlib import Path

import anndata
import numpy as np
import pandas as pd
import scipy.sparse as sp

from skimpute.io._arguments import ReadOptions
from skimpute.io._limits import MAX_TABLE_BYTES
from skimpute.io._text import iter_text_lines, unescape_formula
from skimpute.io.formats._long_table import find_long_columns, pivot_long_table
from skimpute.io.formats._orientation import detect_orientation
from skimpute.io.formats._table_layout import Layout, find_layout, is_comment, split_fields
from skimpute.utils import CSR, to_narrowest_csr

_Line = tuple[int, str]
_BLANK = re.compile(r'[\s,;|"]*')
_OPEN_QUOTE = re.compile(r'(^|[,;|\t])"([^"]|"")*$')
_MAX_NAME_LINES = 5
_HEAD_CHARACTERS = 2 * 10**6
_CHUNK_CHARACTERS = 3 * 10**7


def _take_lines(lines: Iterator[_Line], characters: int, min_lines: int) -> list[_Line]:
    taken = list(islice(lines, min_lines))
    size = sum(len(line) for _, line in taken)
    for line in lines if size < characters else ():
        taken.append(line)
        size += len(line[1])
        if size >= characters:
            break
    return taken


def _parse_lines(path: Path, lines: list[_Line], layout: Layout) -> tuple[pd.DataFrame, CSR]:
    """Return the text columns and the counts of some lines."""
    try:
        frame = pd.read_csv(
            io.BytesIO("\n".join(line for _, line in lines).encode()),
            sep=r"\s+" if layout.separator == " " else layout.separator,
            decimal=layout.decimal,
            header=None,
            dtype=dict.fromkeys(layout.text_columns, str),
            na_filter=False,
            skipinitialspace=layout.separator != "\t",
            low_memory=False,
        )
        if len(frame) != len(lines) or frame.shape[1] != len(layout.names):
            raise ValueError("a quote is not closed")
        values = frame[layout.count_columns].to_numpy()
        if values.dtype.kind not in "iuf" or not (values.min() >= 0 and np.isfinite(values.max())):
            raise ValueError("a value is not a count")
    except ValueError as error:
        raise ValueError(_find_first_error(path, lines, layout) or f"{path}: {error}.") from None
    return frame[layout.text_columns], to_narrowest_csr(values)


def _find_first_error(path: Path, lines: list[_Line], layout: Layout) -> str | None:
    for number, line in lines:
        fields = split_fields(line, layout.separator)
        if len(fields) != len(layout.names):
            return (
                f"{path}, line {number} ({fields[0][:40]!r}): {len(fields)} fields where "
                f"{len(layout.names)} were expected. Remove the line, or get the file again "
                "if it was cut short."
            )
        texts = [fields[j].replace(layout.decimal, ".") for j in layout.count_columns]
        values = pd.to_numeric(texts, errors="coerce")
        for offset in np.flatnonzero(~(np.isfinite(values) & (values >= 0)))[:1]:
            j = layout.count_columns[offset]
            return (
                f"{path}, line {number}, column {layout.names[j]!r}: {fields[j]!r} is not a count. "
                "Raw counts are needed: plain numbers, none negative or missing (write 0)."
            )
    return None


def _clean_names(column: pd.Series) -> pd.Series:
    """Trim and unescape each distinct name once; a long table repeats its names."""
    return column.map({name: unescape_formula(name.strip()) for name in column.unique()})


def _join_quoted_lines(lines: Iterable[str]) -> Iterator[_Line]:
    """Yield the numbered lines, with those joined that a line break in a quoted name divides."""
    pending: list[_Line] = []
    for item in enumerate(lines, 1):
        is_odd = item[1].count('"') % 2 == 1
        if pending and is_odd:
            yield pending[0][0], "\n".join(line for _, line in [*pending, item])
            pending = []
        elif 0 < len(pending) < _MAX_NAME_LINES or (
            not pending and is_odd and _OPEN_QUOTE.search(item[1])
        ):
            pending.append(item)
        else:
            yield from (*pending, item)
            pending = []
    yield from pending


def _read_columns(path: Path, all_lines: Iterable[str]) -> tuple[Layout, pd.DataFrame, CSR]:
    lines = (item for item in _join_quoted_lines(all_lines) if not _BLANK.fullmatch(item[1]))
    head = _take_lines(islice(lines, 500), _HEAD_CHARACTERS, 3)
    layout = find_layout(path, [line for _, line in head])
    header = head[layout.header][1].strip()
    body = (
        item
        for item in chain(head[layout.header + 1 :], lines)
        if not ("#" in item[1] and is_comment(item[1], layout.separator))
        and item[1].strip() != header
    )
    chunks = iter(lambda: _take_lines(body, _CHUNK_CHARACTERS, 1), [])
    texts, counts = zip(*(_parse_lines(path, chunk, layout) for chunk in chunks), strict=True)
    text = pd.concat(texts, ignore_index=True).apply(_clean_names)
    text.columns = [layout.names[j] for j in layout.text_columns]
    return layout, text, sp.vstack(counts, format="csr")


def _build_annotations(text: pd.DataFrame) -> pd.DataFrame:
    """Index the text columns by the first one that holds names and not just line numbers."""
    first = text.iloc[:, 0].tolist()
    numbered = any(first == [str(i + start) for i in range(len(first))] for start in (0, 1))
    offset = int(numbered and text.shape[1] > 1 and text.iloc[:, 1].nunique() > 0.9 * len(text))
    others = text.iloc[:, offset + 1 :].set_axis(pd.Index(text.iloc[:, offset].to_numpy()))
    labels = pd.Index(
        [name.replace("/", "_") or "annotation" for name in others.columns], dtype=object
    )
    return others.set_axis(anndata.utils.make_index_unique(labels), axis=1)


def _reject_totals(path: Path, X: CSR, names: pd.Index, axis_name: str) -> None:
    if X.shape[0] > 1 and re.fullmatch(r"(grand )?(totals?|sum)\W*", names[-1], re.IGNORECASE):
        raise ValueError(f"{path}: the last {axis_name}, {names[-1]!r}, is a total. Remove it.")


def read_table(path: Path, options: ReadOptions) -> anndata.AnnData:
    """Read a table with genes or cells in its rows, and report which it was taken to be."""
    if path.stat().st_size > MAX_TABLE_BYTES:
        raise ValueError(f"{path} is over {MAX_TABLE_BYTES // 10**9} GB; save it as .h5ad or .mtx.")
    return parse_table(path, iter_text_lines(path), options)


def parse_table(path: Path, lines: Iterable[str], options: ReadOptions) -> anndata.AnnData:
    """Parse the ``lines`` of a wide or long table; ``path`` is for messages."""
    layout, text, X = _read_columns(path, lines)
    if text.shape[1] == 0:
        raise ValueError(
            f"{path} has no column of row names. Add the genes or cells as the first column."
        )
    if X.shape[1] == 1 and (long_columns := find_long_columns(text)):
        return pivot_long_table(path, text, X.toarray().ravel(), *long_columns)
    rows = _build_annotations(text)
    columns = pd.DataFrame(index=[unescape_formula(layout.names[j]) for j in layout.count_columns])
    _reject_totals(path, X, rows.index, "row")
    _reject_totals(path, X.T, columns.index, "column")
    if (cells_in := options.cells_in) is None:
        orientation = detect_orientation(list(columns.index), {k: list(v) for k, v in text.items()})
        if orientation is None:
            raise ValueError(
                f"{path}: the names do not tell if cells are its rows ({rows.index[0]!r}, ...) "
                f"or its columns ({columns.index[0]!r}, ...). Say which, with --cells-in "
                "rows|columns (in Python, cells_in=)."
            )
        cells_in, reason = orientation
        logging.getLogger("skimpute").warning(
            f"{path.name}: taking cells to be in {cells_in}, going by {reason}."
        )
    if cells_in == "rows":
        return anndata.AnnData(X, obs=rows, var=columns)
    return anndata.AnnData(X.T.tocsr(), obs=columns, var=rows)
