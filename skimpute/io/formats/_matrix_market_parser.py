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

_CHUNK_BYTES = 2**23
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

    @property
    def n_line_fields(self) -> int:
        """The numbers on each line of the body."""
        return 3 if self.layout == "coordinate" else 1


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
def _scan_text(characters: Array) -> tuple[int, int, int]:
    """Count the lines, the fields, and the characters other than digits, spaces and line ends."""
    n_lines = n_fields = n_others = 0
    for i in range(np.uint64(1), np.uint64(len(characters))):
        character, previous = characters[i], characters[i - np.uint64(1)]
        is_plain = ((character >= 48) & (character <= 57)) | (character == 32) | (character == 10)
        n_lines += character == 10
        n_fields += (character > 32) & (previous <= 32)
        n_others += not is_plain
    return n_lines, n_fields, n_others


def _find_invalid_line(text: bytes, n_fields: int, first_line: int) -> str | None:
    for number, line in enumerate(text.split(b"\n"), first_line):
        values = line.split()
        if line.strip(b" \t\r") and (
            len(values) != n_fields or not all(map(_NUMBER.fullmatch, values))
        ):
            excerpt = line.strip()[:60].decode("latin-1")
            return f"Line {number}: expected {n_fields} number(s), found {excerpt!r}."
    return None


def _rewrite_indices(text: bytes) -> bytes:
    """Write out indices that R abbreviates, such as ``1e+05``."""
    return re.sub(rb"(?<![^\s])\de\+\d\d(?=[ \t]+\d)", lambda match: b"%d" % float(match[0]), text)


def _parse_entries(
    text: bytes, header: MatrixHeader, max_entries: int
) -> tuple[sp.coo_matrix, int, int]:
    """Return the matrix of ``text``, which starts with a line end, and its entries and lines."""
    n_lines, n_fields, n_others = _scan_text(np.frombuffer(text, np.uint8))
    # SciPy rejects a line with too few fields, so one with too many shows in the total.
    n_entries, n_extra_fields = divmod(n_fields, header.n_line_fields)
    if n_others and _MALFORMED.search(text):
        raise ValueError("it has a control character.")
    sizes = [*header.shape, *[min(n_entries, max_entries)] * (header.layout == "coordinate")]
    # The field is always "real", as SciPy reads an integer 1e+05 as 1.
    banner = f"%%MatrixMarket matrix {header.layout} real {header.symmetry}\n"
    body = _rewrite_indices(text) if n_others and b"e+" in text else text
    head = banner + " ".join(map(str, sizes))
    chunk = scipy.io.mmread(io.BytesIO(head.encode() + body), spmatrix=False)
    if n_extra_fields or n_entries > max_entries:
        raise ValueError("it has more values than it declares.")
    return sp.coo_matrix(chunk), n_entries, n_lines


def iter_entries(path: Path) -> Iterator[sp.coo_matrix]:
    """Yield the file's entries in chunks, each as a matrix of the full shape."""
    with open_binary(path) as stream:
        header = _parse_header(path, stream)
        remaining, n_lines = header.n_values, header.n_lines
        chunk_bytes = _CHUNK_BYTES if header.layout == "coordinate" else -1
        if header.layout == "array" and header.symmetry == "symmetric":
            remaining = (remaining + header.shape[0]) // 2
        prefix = f"{path} cannot be read as a Matrix Market file:"
        while text := stream.read(chunk_bytes):
            text = b"".join([b"\n", text, stream.readline().removesuffix(b"\n"), b"\n"])
            try:
                chunk, n_entries, n_new_lines = _parse_entries(text, header, remaining)
            except (ValueError, OverflowError) as error:
                line = re.match(r"Line (\d+)(.*)", str(error))
                detail = f"Line {int(line[1]) - 2 + n_lines}{line[2]}" if line else error
                invalid = _find_invalid_line(text, header.n_line_fields, n_lines)
                raise ValueError(f"{prefix} {invalid or detail}") from None
            yield chunk
            remaining, n_lines = remaining - n_entries, n_lines + n_new_lines
        if remaining > 0:
            raise ValueError(
                f"{prefix} Truncated file; it declares {header.shape[0]:,} x {header.shape[1]:,} "
                f"with {header.n_values:,} values, and {remaining:,} are missing."
            )
