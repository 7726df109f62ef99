"""Translation of library errors on damaged files."""

import csv
import errno
import warnings
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import anndata
import pandas as pd
from isal import isal_zlib


@contextmanager
def translate_read_errors(path: Path) -> Iterator[None]:
    """Re-raise I/O errors with the file name, and silence anndata's warnings on old layouts."""
    with warnings.catch_warnings():
        warnings.filterwarnings(
            "ignore", "(Variable|Observation) names are not unique|Moving element"
        )
        warnings.simplefilter("ignore", anndata.OldFormatWarning)
        try:
            yield
        except (
            OSError,
            EOFError,
            KeyError,
            UnicodeError,
            zlib.error,
            isal_zlib.error,
            zipfile.BadZipFile,
            csv.Error,
            pd.errors.ParserError,
        ) as error:
            if getattr(error, "errno", None) == errno.EAGAIN:
                raise ValueError(
                    f"{path} is locked: another program has it open for writing. Close it there."
                ) from error
            detail = " ".join(str(error).split())
            raise ValueError(
                f"{path} cannot be read; it may be truncated, damaged or of another format "
                f"({detail}). Copy or export it again."
            ) from error


@contextmanager
def translate_layout_errors() -> Iterator[None]:
    """Wrap a call into anndata, which raises `TypeError` for a store with an unexpected layout."""
    try:
        yield
    except TypeError as error:
        raise OSError(error) from error
    except Exception as error:
        # anndata does not export the class.
        if type(error).__name__ != "IORegistryError":
            raise
        raise ValueError(
            f"The file was written by a newer anndata; upgrade anndata to read it ({error})."
        ) from error
