"""CSV and TSV tables of counts."""

import io
import logging
import re
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from operator import itemgetter
from pathlib import Path
from typing import NamedTuple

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
from skimpute.utils import CSR, Array, to_narrowest_csr

_BLANK = re.compile(r'[\s,;|"]*')
_OPEN_QUOTE = re.compile(r'(^|[,;|\t])"([^"]|"")*$')
_MAX_NAME_LINES = 5
_HEAD_LINES, _HEAD_CHARACTERS = 500, 2 * 10**6
_CHUNK_CHARACTERS = 3 * 10**7


class _Lines(NamedTuple):
    """Consecutive lines of a file; one that holds no data is replaced by the empty string."""

    first_number: int
    texts: list[str]


def _parse_lines(path: Path, lines: _Lines, layout: Layout) -> tuple[pd.DataFrame, CSR]:
    """Return the text columns and the counts of some lines."""
    try:
        frame = pd.read_csv(
            io.BytesIO("\n".join(lines.texts).encode()),
            sep=r"\s+" if layout.separator == " " else layout.separator,
            decimal=layout.decimal,
            header=None,
            dtype=dict.fromkeys(layout.text_columns, "category"),
            na_filter=False,
            skipinitialspace=layout.separator != "\t",
            low_memory=False,
        )
        if len(frame) != len(lines.texts) - lines.texts.count("") or frame.shape[1] != len(
            layout.names
        ):
            raise ValueError("a quote is not closed")
        values = frame[layout.count_columns].to_numpy()
        if values.dtype.kind not in "iuf" or not (values.min() >= 0 and np.isfinite(values.max())):
            raise ValueError("a value is not a count")
    except ValueError as error:
        raise ValueError(_find_first_error(path, lines, layout) or f"{path}: {error}.") from None
    return frame[layout.text_columns], to_narrowest_csr(values)


def _find_first_error(path: Path, lines: _Lines, layout: Layout) -> str | None:
    for number, line in filter(itemgetter(1), enumerate(lines.texts, lines.first_number)):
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


def _clean_names(chunks: list[pd.Series]) -> Array:
    """Trim and unescape each distinct name once; a long table repeats its names."""
    return np.concatenate(
        [
            np.array([unescape_formula(name.strip()) for name in chunk.cat.categories], object)[
                chunk.cat.codes
            ]
            for chunk in chunks
        ]
    )


def _join_quoted_lines(lines: list[str]) -> None:
    """Join, in place, the lines that a line break in a quoted name divides."""
    odd = [index for index, line in enumerate(lines) if line.count('"') % 2]
    for first, last in zip(odd[::2], odd[1::2], strict=False):
        if last - first <= _MAX_NAME_LINES and _OPEN_QUOTE.search(lines[first]):
            lines[first : last + 1] = ["\n".join(lines[first : last + 1]), *[""] * (last - first)]


def _iter_chunks(all_lines: Iterable[str]) -> Iterator[_Lines]:
    """Yield chunks of about `_CHUNK_CHARACTERS`, without blank lines."""
    lines, number = iter(all_lines), 1
    while texts := list(islice(lines, 3)):
        size = sum(map(len, texts)) + len(texts)
        while size < _CHUNK_CHARACTERS:
            # Titles and comments are short, so the number of lines grows in steps.
            if not (
                more := list(
                    islice(
                        lines,
                        min(8 * len(texts), len(texts) * (_CHUNK_CHARACTERS - size) // size + 1),
                    )
                )
            ):
                break
            texts += more
            size += sum(map(len, more)) + len(more)
        if n_quotes := "".join(texts).count('"'):
            texts += islice(lines, _MAX_NAME_LINES * (n_quotes % 2))
            _join_quoted_lines(texts)
        # A line that ends in a digit is not blank, and that test takes a tenth of the time.
        yield _Lines(
            number,
            [line if line[-1:].isdigit() or not _BLANK.fullmatch(line) else "" for line in texts],
        )
        number += len(texts)


def _read_columns(path: Path, all_lines: Iterable[str]) -> tuple[Layout, pd.DataFrame, CSR]:
    chunks = _iter_chunks(all_lines)
    first = next(chunks, _Lines(1, []))
    indices = list(islice((index for index, line in enumerate(first.texts) if line), _HEAD_LINES))
    sizes = np.cumsum([len(first.texts[index]) for index in indices])
    layout = find_layout(
        path,
        [
            first.texts[index]
            for index in indices[: max(int(np.searchsorted(sizes, _HEAD_CHARACTERS)) + 1, 3)]
        ],
    )
    start = indices[layout.header] + 1
    header, parsed = first.texts[start - 1].strip(), []
    for number, texts in chain([_Lines(start + 1, first.texts[start:])], chunks):
        if "#" in (joined := "\n".join(texts)) or header in joined:
            texts = [
                ""
                if line.strip() == header or ("#" in line and is_comment(line, layout.separator))
                else line
                for line in texts
            ]
        if any(texts):
            parsed.append(_parse_lines(path, _Lines(number, texts), layout))
    names = {j: _clean_names([frame[j] for frame, _ in parsed]) for j in layout.text_columns}
    text = pd.DataFrame(names, dtype=object).set_axis([layout.names[j] for j in names], axis=1)
    return layout, text, sp.vstack([counts for _, counts in parsed], format="csr")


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
