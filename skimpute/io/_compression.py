"""The one place that opens gzip files."""

import gzip
from pathlib import Path
from typing import Any

from isal import igzip

_GZIP_MAGIC = b"\x1f\x8b"


def open_binary(path: Path) -> Any:
    """Open a file for reading, and decompress it if its content is gzip."""
    with path.open("rb") as file:
        is_gzip = file.read(len(_GZIP_MAGIC)) == _GZIP_MAGIC
    return igzip.open(path) if is_gzip else path.open("rb")


def compress_member(data: Any) -> bytes:
    """Return ``data`` as one gzip member. Concatenated members form a valid gzip file."""
    return bytes(igzip.compress(data, compresslevel=1, mtime=0))


def store_member(data: bytes) -> bytes:
    """Return ``data`` as an uncompressed gzip member, whose size depends only on its length."""
    return gzip.compress(data, compresslevel=0, mtime=0)
