"""Strict, chunked parsing of Matrix Market files.

SciPy's parser is fast, but it stops silently at the first character of a value that it does not
expect, and ignores further values on a line. The text is therefore checked before it is parsed.
"""

import codecs
import io
import re
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np
import scipy.io
import scipy.sparse as sp

from skimpute.io._compression import open_binary
from skimpute.utils import Array, compile_kernel

_CHUNK_BYTES = 2**26
_NUMBER = re.compile(rb"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?")
_MALFORMED = re.compile(rb"[^-+.eE0-9 \t\r\n]|\.\d*\.|[eE](?![-+]?\d+\s)|[-+](?<![eE\s][-+])")
_MAX_HEADER_LINE = 10**6


class MatrixHeader(NamedTuple):
    """The banner and the line of sizes."""

    layout: str
    symmetry: str
    shape: tuple[int, int]
    n_values: int
    n_lines: int


def _parse_header(path: Path, stream: IO[bytes]) -> MatrixHeader:
    lines = iter(partial(stream.readline, _MAX_HEADER_LINE), b"")
    banner = next(lines, b"").removeprefix(codecs.BOM_UTF8).decode("latin-1").lower().split()
    if (
        banner[:3]
        not in (["%%matrixmarket", "matrix", layout] for layout in ("coordinate", "array"))
        or len(banner) != 5
    ):
        raise ValueError(
            f"{path} cannot be read as a Matrix Market file: line 1 is not a '%%MatrixMarket "
            "matrix' banner."
        )
    if banner[3] not in ("integer", "real", "double", "unsigned-integer") or banner[4] not in (
        "general",
        "symmetric",
    ):
        raise ValueError(f"{path} holds a {banner[3]} {banner[4]} matrix, not counts.")
    for number, line in enumerate(lines, 2):
        if (sizes := line.split()) and not sizes[0].startswith(b"%"):
            is_numeric = all(_NUMBER.fullmatch(size) and 0 <= float(size) < 1e30 for size in sizes)
            if not is_numeric or len(sizes) != (3 if banner[2] == "coordinate" else 2):
                break
            n_rows, n_columns, *n_values = (int(float(size)) for size in sizes)
            if banner[4] == "symmetric" and n_rows != n_columns:
                break
            return MatrixHeader(
                banner[2],
                banner[4],
                (n_rows, n_columns),
                (n_values or [n_rows * n_columns])[0],
                number,
            )
    raise ValueError(
        f"{path} cannot be read as a Matrix Market file: it has no valid line of sizes."
    )


def read_header(path: Path) -> MatrixHeader:
    """Read the header only."""
    with open_binary(path) as stream:
        return _parse_header(path, stream)


@compile_kernel()
def _scan_lines(characters: Array, n_fields: int) -> tuple[int, int, bool, bool]:
    """Count the lines and fields. Also tell if lines are blank or full, and fields digits."""
    n_lines = n_all_fields = n_line_fields = 0
    was_field, is_regular, is_integer = False, True, True
    for character in characters:
        is_field = character > 32
        n_line_fields += is_field & (not was_field)
        is_integer &= (
            ((character >= 48) & (character <= 57)) | (character == 32) | (character == 10)
        )
        was_field = is_field
        if character == 10:
            is_regular &= n_line_fields == 0 or n_line_fields == n_fields
            n_lines, n_all_fields, n_line_fields = n_lines + 1, n_all_fields + n_line_fields, 0
    return n_lines, n_all_fields, is_regular, is_integer


def _find_invalid_line(text: bytes, n_fields: int, first_line: int) -> str:
    for number, line in enumerate(text.split(b"\n"), first_line):
        values = line.split()
        if line.strip(b" \t\r") and (
            len(values) != n_fields or not all(map(_NUMBER.fullmatch, values))
        ):
            excerpt = line.strip()[:60].decode("latin-1")
            return f"Line {number}: expected {n_fields} number(s), found {excerpt!r}."
    return "it has a control character."


def _rewrite_indices(text: bytes) -> bytes:
    """Write out indices that R abbreviates, such as ``1e+05``."""
    return re.sub(rb"(?<![^\s])\de\+\d\d(?=[ \t]+\d)", lambda match: b"%d" % float(match[0]), text)


def iter_entries(path: Path) -> Iterator[sp.coo_matrix]:
    """Yield the file's entries in chunks, each as a matrix of the full shape."""
    with open_binary(path) as stream:
        header = _parse_header(path, stream)
        is_coordinate = header.layout == "coordinate"
        remaining = header.n_values
        n_lines = header.n_lines
        n_fields = 3 if is_coordinate else 1
        prefix = f"{path} cannot be read as a Matrix Market file:"
        while text := stream.read(_CHUNK_BYTES if is_coordinate else -1) + stream.readline():
            text = text if text.endswith(b"\n") else text + b"\n"
            n_new_lines, n_all_fields, is_regular, is_integer = _scan_lines(
                np.frombuffer(text, np.uint8), n_fields
            )
            n_entries = n_all_fields // n_fields
            if not is_regular or (not is_integer and _MALFORMED.search(b" " + text)):
                raise ValueError(f"{prefix} {_find_invalid_line(text, n_fields, n_lines + 1)}")
            sizes = [*header.shape, *[min(n_entries, remaining)] * is_coordinate]
            # The field is always "real", as SciPy reads an integer 1e+05 as 1.
            head = (
                f"%%MatrixMarket matrix {header.layout} real {header.symmetry}\n"
                f"{' '.join(map(str, sizes))}\n"
            )
            try:
                chunk = scipy.io.mmread(
                    io.BytesIO(
                        head.encode()
                        + (_rewrite_indices(text) if not is_integer and b"e+" in text else text)
                    )
                )
            except (ValueError, OverflowError) as error:
                line = re.match(r"Line (\d+)(.*)", str(error))
                detail = f"Line {int(line[1]) - 2 + n_lines}{line[2]}" if line else error
                raise ValueError(f"{prefix} {detail}") from None
            yield sp.coo_matrix(chunk)
            remaining = remaining - n_entries if is_coordinate else 0
            n_lines = n_lines + n_new_lines
        if remaining > 0:
            raise ValueError(
                f"{prefix} Truncated file; it declares {header.shape[0]:,} x {header.shape[1]:,} "
                f"with {header.n_values:,} values, and {remaining:,} are missing."
            )
