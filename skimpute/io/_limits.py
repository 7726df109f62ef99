"""The sizes past which an input is rejected at once. docs/files.md states them."""

import shutil
from pathlib import Path

from skimpute.utils import get_available_memory

MAX_CELLS = 100_000_000
MAX_FEATURES = 5_000_000
MAX_TABLE_BYTES = 50 * 10**9
MAX_TABLE_COLUMNS = 2_000_000
MAX_LINE_LENGTH = 100 * 10**6
#: The memory or disk that reading a Cell Ranger or Matrix Market file takes for each value.
_BYTES_PER_VALUE = 24


def check_size(
    path: Path,
    n_cells: int,
    n_features: int,
    n_values: int = 0,
    temporary_directory: Path | None = None,
) -> None:
    """Reject a matrix by its declared size, before ``n_values`` go to disk or memory."""
    if n_cells > MAX_CELLS or n_features > MAX_FEATURES:
        raise ValueError(
            f"{path} has {n_cells:,} cells and {n_features:,} features; the limits are "
            f"{MAX_CELLS:,} and {MAX_FEATURES:,}. Split it by sample."
        )
    if n_cells == 0 or n_features == 0:
        raise ValueError(f"There is nothing to impute: {path} has no cells or no features.")
    required_bytes = n_values * _BYTES_PER_VALUE
    available_bytes = (
        shutil.disk_usage(temporary_directory).free
        if temporary_directory
        else get_available_memory()
    )
    if required_bytes <= available_bytes:
        return
    message = (
        f"Reading the {n_values:,} values of {path} ({n_cells:,} x {n_features:,}) needs "
        f"{required_bytes / 1e9:,.1f} GB of {'disk' if temporary_directory else 'memory'}, and "
        f"{available_bytes / 1e9:,.1f} GB are free"
    )
    if temporary_directory:
        raise ValueError(f"{message} in {temporary_directory}. Free some, or use another disk.")
    raise MemoryError(f"{message}. With `skimpute impute` they are streamed.")
