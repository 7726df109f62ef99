"""The decorator of all numba kernels, and the check that precedes their unchecked indexing."""

import atexit
import os
import shutil
import tempfile
from collections.abc import Callable
from typing import Any

import numba


def compile_kernel(**options: Any) -> Callable[[Callable[..., Any]], Any]:
    """Return ``numba.njit`` with caching and without the GIL.

    numba raises at decoration if neither the package nor the home directory is writable. The cache
    then goes to a private temporary directory, for umap-learn's kernels too.
    """

    def decorate(function: Callable[..., Any]) -> Any:
        try:
            return numba.njit(cache=True, nogil=True, **options)(function)
        except RuntimeError:
            directory = tempfile.mkdtemp(prefix="skimpute-numba-")
            atexit.register(shutil.rmtree, directory, ignore_errors=True)
            os.environ["NUMBA_CACHE_DIR"] = numba.config.CACHE_DIR = directory
            return numba.njit(cache=True, nogil=True, **options)(function)

    return decorate


def check_sizes(*sizes: int) -> None:
    """Raise unless the ``sizes`` of a kernel's arguments are equal."""
    if len(set(sizes)) > 1:
        raise ValueError(f"The input and the fitted arrays must have one size; got {sizes}.")
