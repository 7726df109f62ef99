"""The one place that opens gzip files."""

import gzip
from pathlib import Path
from typing import Any

_GZIP_MAGIC = b"\x1f\x8b"


def open_binary(path: Path) -> Any:
    """Open a file for reading, and decompress it if its content is gzip."""
    with path.open("rb") as file:
        is_gzip = file.read(len(_GZIP_MAGIC)) == _GZIP_MAGIC
    return gzip.open(path) if is_gzip else path.open("rb")


def compress_member(data: bytes, level: int = 1) -> bytes:
    """Return ``data`` as one gzip member. Concatenated members form a valid gzip file."""
    return gzip.compress(data, compresslevel=level, mtime=0)
