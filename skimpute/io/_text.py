"""Reading text files line by line, and keeping names as text in spreadsheets."""

import re
from collections.abc import Iterator
from pathlib import Path

from ftfy import guess_bytes

from skimpute.io._compression import open_binary
from skimpute.io._limits import MAX_LINE_LENGTH

#: Bytes decoded at once. UTF-16 has its byte-order mark only at the start, so this is its limit.
_DECODED_BYTES = 2**28
#: A spreadsheet evaluates a cell that starts with one of these, unless an apostrophe precedes it.
_FORMULA_START = re.compile(r"'*[=+\-@\t\r]")


def iter_text_lines(path: Path) -> Iterator[str]:
    """Yield the lines of a UTF-8, UTF-16 or Windows-1252 file, plain or gzipped, without ends."""
    with open_binary(path) as file:
        while data := file.read(_DECODED_BYTES) + file.readline(MAX_LINE_LENGTH):
            text = guess_bytes(data)[0].removeprefix("\ufeff")
            if "\0" in text:
                raise ValueError(f"{path} is not text: it has NUL bytes. Save it as 'CSV UTF-8'.")
            lines = text.replace("\r\n", "\n").replace("\r", "\n").removesuffix("\n").split("\n")
            if max(map(len, lines)) >= MAX_LINE_LENGTH:
                raise ValueError(f"{path} has a line longer than {MAX_LINE_LENGTH:,} characters.")
            yield from lines


def escape_formula(name: str) -> str:
    """Prefix an apostrophe to a name that a spreadsheet would evaluate."""
    return f"'{name}" if _FORMULA_START.match(name) else name


def unescape_formula(name: str) -> str:
    """Invert `escape_formula`."""
    return name[1:] if name.startswith("'") and _FORMULA_START.match(name) else name
