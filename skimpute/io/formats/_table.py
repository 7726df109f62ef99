"""CSV and TSV tables of counts."""

import io
import logging
import re
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple

import anndata
import numpy as np
import pandas as pd
import scipy.sparse as sp
from pandas.api.types import union_categoricals

from skimpute.io._arguments import ReadOptions
from skimpute.io._features import GENE_EXPRESSION, get_feature_types
from skimpute.io._limits import MAX_TABLE_BYTES
from skimpute.io._text import iter_text_blocks, unescape_formula
from skimpute.io.formats._long_table import TOTAL, find_long_columns, pivot_long_table
from skimpute.io.formats._orientation import detect_orientation
from skimpute.io.formats._table_layout import Layout, find_layout, is_comment, split_fields
from skimpute.utils import CSR, Array, log_decision, map_in_threads, to_narrowest_csr

#: A line without data, and the line end before it.
_BLANK = re.compile(r'\n(?:[^\S\n]|[,;|"])*(?=\n)')
_OPEN_QUOTE = re.compile(r'(^|[,;|\t])"([^"]|"")*$')
#: A name such as ``tumor``, ``Cell class`` or ``type (1=T, 2=B)``, and not ``eGFP`` or ``Cd4``.
_WORDS = re.compile(r"[A-Za-z][a-z]{2,}([-_. ][A-Za-z]+)*|.*[a-z]{3}.*[=(].*")
_MIN_GENE_ROWS = 20
_MAX_NAME_LINES = 5
_HEAD_LINES, _HEAD_CHARACTERS = 500, 2 * 10**6
_CHUNK_CHARACTERS = 15 * 10**6


class _Lines(NamedTuple):
    """Consecutive lines of a file, each with its end. A line break within a name is ``\\r``."""

    first_number: int
    text: str

    def iter_data(self) -> Iterator[tuple[int, str]]:
        """Yield the number and the text of each line that is not blank."""
        for number, match in enumerate(re.finditer("(.*)\n", self.text), self.first_number):
            if not _BLANK.match(f"\n{match[0]}"):
                yield number, match[1].replace("\r", "\n")


def _parse_lines(path: Path, lines: _Lines, layout: Layout) -> tuple[pd.DataFrame, CSR] | None:
    """Return the text columns and the counts of some lines, unless all are blank."""
    text = _BLANK.sub("", f"\n{lines.text}")
    if not (n_rows := text.count("\n") - 1):
        return None
    try:
        frame = pd.read_csv(
            io.BytesIO(text.encode()),
            sep=r"\s+" if layout.separator == " " else layout.separator,
            decimal=layout.decimal,
            header=None,
            dtype=dict.fromkeys(layout.text_columns, object),
            na_filter=False,
            skipinitialspace=layout.separator != "\t",
            low_memory=False,
        )
        if frame.shape != (n_rows, len(layout.names)):
            raise ValueError("a quote is not closed")
        values = frame[layout.count_columns].to_numpy()
        if values.dtype.kind not in "iuf" or not (values.min() >= 0 and np.isfinite(values.max())):
            raise ValueError("a value is not a count")
    except ValueError as error:
        raise ValueError(_find_first_error(path, lines, layout) or f"{path}: {error}.") from None
    return frame[layout.text_columns].astype("category"), to_narrowest_csr(values)


def _find_first_error(path: Path, lines: _Lines, layout: Layout) -> str | None:
    for number, line in lines.iter_data():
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


def _clean_names(chunks: list[pd.Series]) -> pd.Categorical:
    """Trim and unescape each distinct name once; a long table repeats its names."""
    names = union_categoricals(chunks)
    cleaned = [unescape_formula(name.replace("\r", "\n").strip()) for name in names.categories]
    codes, categories = pd.factorize(np.array(cleaned, object))
    return pd.Categorical.from_codes(codes[names.codes], pd.Index(categories, dtype=object))


def _join_quoted_lines(text: str) -> str:
    """Join the lines that a break in a quoted name divides; blank ones keep the line numbers."""
    characters = np.frombuffer(text.encode(), np.uint8)
    quotes, line_ends = (np.flatnonzero(characters == ord(mark)) for mark in '"\n')
    odd = np.flatnonzero(np.diff(np.searchsorted(quotes, line_ends), prepend=0) % 2)
    if len(odd) < 2:
        return text
    lines = text.split("\n")
    for first, last in zip(odd[::2], odd[1::2], strict=False):
        if last - first <= _MAX_NAME_LINES and _OPEN_QUOTE.search(lines[first]):
            lines[first : last + 1] = ["\r".join(lines[first : last + 1]), *[""] * (last - first)]
    return "\n".join(lines)


def _iter_chunks(blocks: Iterable[str]) -> Iterator[_Lines]:
    """Yield chunks of about `_CHUNK_CHARACTERS`, and of at least three lines."""
    number = 1
    for block in blocks:
        block, start = _join_quoted_lines(block) if '"' in block else block, 0
        while start < len(block):
            stop = start
            for min_size in (0, 0, _CHUNK_CHARACTERS):
                stop = block.find("\n", max(stop, start + min_size)) + 1 or len(block)
            yield _Lines(number, block[start:stop])
            number, start = number + block.count("\n", start, stop), stop


def _remove_comments(lines: _Lines, header: str, separator: str) -> _Lines:
    """Blank the comments, and the repeated headers of concatenated tables."""
    if "#" not in lines.text and header not in lines.text:
        return lines
    texts = (
        "" if line.strip() == header or ("#" in line and is_comment(line, separator)) else line
        for line in lines.text.split("\n")
    )
    return lines._replace(text="\n".join(texts))


def _read_columns(path: Path, blocks: Iterable[str]) -> tuple[Layout, pd.DataFrame, CSR]:
    chunks = _iter_chunks(blocks)
    first, head, size = next(chunks, _Lines(1, "")), {}, 0
    for number, line in islice(first.iter_data(), _HEAD_LINES):
        head[number], size = line, size + len(line)
        if size >= _HEAD_CHARACTERS and len(head) >= 3:
            break
    layout = find_layout(path, list(head.values()))
    number, header = list(head.items())[layout.header]
    header = header.strip().replace("\n", "\r")

    def parse_chunk(lines: _Lines) -> tuple[pd.DataFrame, CSR] | None:
        return _parse_lines(path, _remove_comments(lines, header, layout.separator), layout)

    body = chain([_Lines(number + 1, first.text.split("\n", number)[-1])], chunks)
    frames, counts = zip(*filter(None, map_in_threads(parse_chunk, body, None)), strict=True)
    names = {j: _clean_names([frame[j] for frame in frames]) for j in layout.text_columns}
    text = pd.DataFrame(names).set_axis([layout.names[j] for j in names], axis=1)
    return layout, text, sp.vstack(counts, format="csr")


def _build_annotations(text: pd.DataFrame) -> pd.DataFrame:
    """Index the text columns by the first one that holds names and not just line numbers."""
    first = text.iloc[:, 0].tolist()
    numbered = any(first == [str(i + start) for i in range(len(first))] for start in (0, 1))
    offset = int(numbered and text.shape[1] > 1 and text.iloc[:, 1].nunique() > 0.9 * len(text))
    n_names = (text := text.iloc[:, offset:]).nunique().to_numpy()
    # A column of samples may precede that of the barcodes.
    column = int(n_names.argmax()) if n_names.max() >= 2 * n_names[0] else 0
    others = text.iloc[:, np.arange(len(n_names)) != column]
    others = others.set_axis(pd.Index(text.iloc[:, column].to_numpy()))
    labels = pd.Index(
        [name.replace("/", "_") or "annotation" for name in others.columns], dtype=object
    )
    return others.set_axis(anndata.utils.make_index_unique(labels), axis=1)


def _reject_totals(path: Path, X: CSR, names: pd.Index, axis_name: str) -> None:
    if X.shape[0] > 1 and TOTAL.fullmatch(names[-1]):
        raise ValueError(f"{path}: the last {axis_name}, {names[-1]!r}, is a total. Remove it.")


def read_table(path: Path, options: ReadOptions) -> anndata.AnnData:
    """Read a table with genes or cells in its rows, and report which it was taken to be."""
    if path.stat().st_size > MAX_TABLE_BYTES:
        raise ValueError(f"{path} is over {MAX_TABLE_BYTES // 10**9} GB; save it as .h5ad or .mtx.")
    return parse_table(path, iter_text_blocks(path), options)


def parse_table(path: Path, blocks: Iterable[str], options: ReadOptions) -> anndata.AnnData:
    """Parse a wide or long table, given as by `iter_text_blocks`; ``path`` is for messages."""
    layout, text, X = _read_columns(path, blocks)
    if text.shape[1] == 0:
        raise ValueError(
            f"{path} has no column of row names. Add the genes or cells as the first column."
        )
    if X.shape[1] == 1 and (long_columns := find_long_columns(text)):
        return pivot_long_table(path, text, X.toarray().ravel(), *long_columns)
    text = text.astype(object)
    rows = _build_annotations(text)
    columns = pd.DataFrame(index=[unescape_formula(layout.names[j]) for j in layout.count_columns])
    for _, names in text.items():
        _reject_totals(path, X, pd.Index(names), "row")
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
        log_decision(f"{path.name}: taking cells to be in {cells_in}, going by {reason}.")
    if cells_in == "rows":
        return anndata.AnnData(X, obs=rows, var=columns)
    is_annotation = _find_annotation_rows(rows)
    for row in np.flatnonzero(is_annotation):
        columns[rows.index[row].replace("/", "_")] = pd.to_numeric(
            X[row].toarray()[0], downcast="integer"
        )
    if is_annotation.any():
        logging.getLogger("skimpute").warning(
            f"{path.name}: the rows {list(columns)} are no genes, and were moved to obs."
        )
        X, rows = X[~is_annotation], rows[~is_annotation]
    return anndata.AnnData(X.T.tocsr(), obs=columns, var=rows)


def _find_annotation_rows(rows: pd.DataFrame) -> Array:
    """Return the first rows, if their names are plain words and those of the others are not."""
    is_word = np.array([bool(_WORDS.fullmatch(name)) for name in rows.index])
    is_other = get_feature_types(rows) != GENE_EXPRESSION
    is_leading = np.logical_and.accumulate(is_word | is_other)
    is_distinct = (~is_leading).sum() >= _MIN_GENE_ROWS and is_word[~is_leading].mean() < 0.01
    return np.asarray(is_leading & ~is_other & is_distinct)
