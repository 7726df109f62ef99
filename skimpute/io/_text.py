"""Decoding text files, and keeping names as text in spreadsheets."""

import io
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


def iter_text_blocks(path: Path) -> Iterator[str]:
    """Yield whole lines of a UTF-8, UTF-16 or Windows-1252 file, plain or gzipped, many at a time.

    Lines end with a line feed.
    """
    with open_binary(path) as file:
        while data := file.read(_DECODED_BYTES) + file.readline(MAX_LINE_LENGTH):
            text = guess_bytes(data)[0].removeprefix("\ufeff")
            if "\0" in text:
                raise ValueError(f"{path} is not text: it has NUL bytes. Save it as 'CSV UTF-8'.")
            text = io.IncrementalNewlineDecoder(None, translate=True).decode(text, final=True)
            start = 0
            while len(text) - start >= MAX_LINE_LENGTH:
                if not (start := text.rfind("\n", start, start + MAX_LINE_LENGTH) + 1):
                    raise ValueError(
                        f"{path} has a line longer than {MAX_LINE_LENGTH:,} characters."
                    )
            yield text if text.endswith("\n") else text + "\n"


def iter_text_lines(path: Path) -> Iterator[str]:
    """Yield the lines of `iter_text_blocks`, without their ends."""
    for text in iter_text_blocks(path):
        yield from text[:-1].split("\n")


def escape_formula(name: str) -> str:
    """Prefix an apostrophe to a name that a spreadsheet would evaluate."""
    return f"'{name}" if _FORMULA_START.match(name) else name


def unescape_formula(name: str) -> str:
    """Invert `escape_formula`."""
    return name[1:] if name.startswith("'") and _FORMULA_START.match(name) else name
