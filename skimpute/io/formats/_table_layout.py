"""Detection of a text table's separator, header and text columns from its first lines."""

import csv
import re
from collections import Counter
from pathlib import Path
from typing import NamedTuple

from skimpute.io._features import CELL_METADATA
from skimpute.io._limits import MAX_TABLE_COLUMNS

_NUMBER = re.compile(r"[-+]?(\d+[.,]?\d*|[.,]\d+)([eE][-+]?\d+)?")
_MISSING = {"", "na", "nan", "n/a", "#n/a", "null", "none", "-", "inf"}
#: Headers of columns that describe the rows in numbers. None may be a gene, as IDS is.
_ANNOTATION = re.compile(
    r"((gene|feature|entrez|ncbi|cell|sample|transcript)[-_. ]?)+(id|name|symbol)?s?|id|name|symbol"
    r"|(gene[-_. ]?|effective[-_. ]?)?(length|start|end)|chr|chrom|chromosome|index|barcodes?"
    r"|unnamed: 0|cluster|label|batch|cell[-_. ]?type|assigned_cluster",
    re.IGNORECASE,
)


class Layout(NamedTuple):
    """How to read a table."""

    separator: str
    decimal: str
    #: The index of the header among the lines given.
    header: int
    #: One name for each field of a data line.
    names: list[str]
    text_columns: list[int]
    count_columns: list[int]


def is_comment(line: str, separator: str) -> bool:
    """Return whether a line starts with ``#`` and is not a row of a name and numbers."""
    if not line.lstrip('" ').startswith("#"):
        return False
    values = split_fields(line, separator)[1:]
    n_numbers = sum(bool(_NUMBER.fullmatch(value)) for value in values)
    # With blanks as the separator, any sentence has several fields.
    return n_numbers == 0 or n_numbers < (len(values) if separator == " " else len(values) / 3)


def split_fields(line: str, separator: str) -> list[str]:
    """Return the trimmed fields of a line."""
    line = line.strip() if separator == " " else line
    return [f.strip() for f in next(csv.reader([line], delimiter=separator, skipinitialspace=True))]


def _detect_separator(lines: list[str]) -> str | None:
    """Return the separator that cuts the last lines into most numbers."""

    def count_numbers(separator: str) -> int:
        rows = (split_fields(line[:2000].replace("\n", " "), separator) for line in lines[-10:])
        return sum(bool(_NUMBER.fullmatch(f)) for row in rows if len(row) > 1 for f in row)

    # Blanks also follow other separators, so they come last.
    best = max("\t;,|", key=count_numbers)
    return best if count_numbers(best) else " " if count_numbers(" ") else None


def find_layout(path: Path, lines: list[str]) -> Layout:
    """Describe a table from its first lines that are not blank."""
    separator = _detect_separator(lines)
    if separator is None:
        raise ValueError(
            f"{path} holds no table of counts: expected a header line, then rows of a name and "
            "numbers separated by commas, tabs or semicolons."
        )
    if max(line.count(separator) for line in lines) >= MAX_TABLE_COLUMNS:
        raise ValueError(
            f"{path} has over {MAX_TABLE_COLUMNS:,} columns; save it as .h5ad or .mtx."
        )
    rows = [split_fields(line, separator) for line in lines]
    data_lines = [i for i, line in enumerate(lines) if not is_comment(line, separator)]
    widths = Counter(len(rows[i]) for i in data_lines[::-1][:20])
    width = widths.most_common(1)[0][0]
    used = max(_count_filled(rows[i]) for i in data_lines)
    header = next(
        i
        for i in data_lines
        if _count_filled(rows[i]) >= min(max(used // 2, 2), used - 1, width - 1)
    )
    if _is_data_row(rows[header], width):
        if (
            header == 0
            or header - 1 in data_lines
            or len(rows[header - 1]) not in (width, width - 1)
        ):
            raise ValueError(
                f"{path} has no header: its first row, starting {rows[header][:3]}, holds counts. "
                "Add a line that names the columns."
            )
        header -= 1
        if len(rows[header]) == width:
            rows[header][0] = rows[header][0].lstrip("# ")
    body = [rows[i] for i in data_lines if i > header and len(rows[i]) == width]
    names = rows[header]
    # A separator at the end of each data line makes an empty field, not a column.
    padded = bool(body) and not any(row[-1] for row in body)
    if len(names) == width - 1:
        names = [*names, ""] if padded and names[-1] else ["", *names]
    if len(names) != width or not body:
        raise ValueError(
            f"{path}: the header has {len(names)} fields, starting {names[:3]}, but "
            + (f"the rows have {width}." if body else "no rows of counts follow it.")
        )
    columns = list(zip(*body, strict=True))
    nonempty = [j for j in range(width) if names[j] or any(columns[j])]
    metadata = {j for j in nonempty if CELL_METADATA.fullmatch(names[j])}
    # If most columns match, they are cells with such names, or the values of a long table.
    if len(metadata) >= sum(
        not _is_text(columns[j]) and not _ANNOTATION.fullmatch(names[j]) for j in nonempty
    ):
        metadata = set()
    text = [
        j
        for j in nonempty
        if _is_text(columns[j]) or _ANNOTATION.fullmatch(names[j]) or j in metadata
    ]
    first = nonempty[0]
    if first not in text and (not names[first] or _are_identifiers(columns[first])):
        text.insert(0, first)
    counts = sorted(set(nonempty) - set(text))
    misplaced = [j for j in text if counts and counts[0] < j < counts[-1] and _is_text(columns[j])]
    if not counts or (misplaced and len(misplaced) > 0.2 * len(counts)):
        j = misplaced[0] if misplaced else text[-1]
        raise ValueError(f"{path}: column {names[j]!r} holds {columns[j][0]!r}, not counts.")
    values = {value for j in counts for value in columns[j]}
    return Layout(separator, _detect_decimal_mark(path, values), header, names, text, counts)


def _count_filled(row: list[str]) -> int:
    return len(row) - row.count("")


def _is_data_row(row: list[str], width: int) -> bool:
    """Tell counts from a header of numeric names, which are distinct and follow no name."""
    numbers = [field for field in row[1:] if _NUMBER.fullmatch(field)]
    if len(row) != width or len(numbers) < 0.5 * (_count_filled(row) - 1) or not numbers:
        return False
    return len(set(numbers)) < len(numbers) or bool(row[0] and not _ANNOTATION.fullmatch(row[0]))


def _is_text(column: tuple[str, ...]) -> bool:
    present = [value for value in set(column) if value.lower() not in _MISSING]
    words = {
        value
        for value in present
        if not re.fullmatch(r"[-+(]?[\d.,'\u2019\s]+([eE][-+]?\d+)?\)?", value)
    }
    return 2 * sum(value in words for value in column) > len(column)


def _are_identifiers(column: tuple[str, ...]) -> bool:
    """Counts repeat and include zeros; numeric names hardly do."""
    return len(set(column)) > 0.9 * len(column) and all(
        v.isdigit() for v in column if _NUMBER.fullmatch(v)
    )


def _detect_decimal_mark(path: Path, values: set[str]) -> str:
    for mark in ",.":
        marked = sorted(value for value in values if mark in value and _NUMBER.fullmatch(value))
        grouped = all(re.fullmatch(r"[1-9]\d{0,2}.\d{3}", value) for value in marked)
        has_integers = any(value.isdigit() and int(value) > 0 for value in values)
        if marked and grouped and (mark == "," or has_integers):
            raise ValueError(
                f"{path}: {marked[0]!r} could have a decimal mark or a thousands separator. "
                "Save the table without thousands separators, and with '.' for decimals."
            )
        if marked:
            return mark
    return "."
