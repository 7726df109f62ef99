"""Validation of output paths and of the disk space."""

import os
import shutil
from collections.abc import Sequence
from pathlib import Path

from skimpute.io._store import is_zarr

TENX_FILES = ("matrix.mtx.gz", "features.tsv.gz", "barcodes.tsv.gz")


def check_output(
    path: Path, sources: Sequence[Path], *, force: bool, is_directory: bool = False
) -> None:
    """Reject an output that could not be written, or that would destroy something unasked."""
    parent = path.resolve().parent
    if not parent.is_dir():
        raise FileNotFoundError(f"The directory {path.parent} does not exist. Create it first.")
    if not os.access(parent, os.W_OK):
        raise PermissionError(f"No permission to write in {path.parent}. Choose another directory.")
    for source in sources:
        if is_zarr(source) and source.resolve() in path.resolve().parents:
            raise ValueError(
                f"{path} is inside the input store {source}. Choose a path outside it."
            )
    if not path.exists():
        return
    if path.is_dir():
        contents = {entry.name for entry in path.iterdir()}
        if not is_directory or not (is_zarr(path) or contents <= set(TENX_FILES)):
            raise FileExistsError(
                f"{path} is a directory with other contents. Choose another name."
            )
        if not contents:
            return
    elif is_directory or not path.is_file():
        raise FileExistsError(f"{path} exists and is of another file type. Choose another name.")
    if not force:
        is_input = any(source.resolve().is_relative_to(path.resolve()) for source in sources)
        raise FileExistsError(
            f"{path} {'is the input' if is_input else 'exists'}. Choose another name, or "
            "replace it with --force."
        )


def check_disk(path: Path, shape: tuple[int, int], required_bytes: float) -> None:
    """Raise if the disk of ``path`` has less than ``required_bytes`` for a result of ``shape``."""
    available_bytes = shutil.disk_usage(path.resolve().parent).free
    if required_bytes > available_bytes:
        raise OSError(
            f"The result for {shape[0]:,} cells and {shape[1]:,} genes needs about "
            f"{required_bytes / 1e9:,.1f} GB, and the disk has {available_bytes / 1e9:,.1f} GB "
            "free. Ask for fewer genes with --genes or --set n_top_genes=N."
        )
