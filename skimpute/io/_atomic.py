"""Atomic writes: an output appears complete or not at all, and replaces only what was there."""

import os
import re
import shutil
import tempfile
import uuid
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import psutil

_PREFIX = ".skimpute-"


def _get_signature(path: Path) -> Any:
    """Return a value that changes when ``path`` is created, replaced or modified."""
    if not os.path.lexists(path):
        return None
    status = path.lstat()
    return status.st_ino, status.st_mtime_ns, status.st_size


def _warn_of_stale_directories(parent: Path) -> None:
    for directory in parent.glob(f"{_PREFIX}*"):
        process = re.match(r"(\d{1,9})-", directory.name.removeprefix(_PREFIX))
        if not (process and psutil.pid_exists(int(process[1]))):
            warnings.warn(
                f"{directory} is a temporary directory of a run that was killed. Delete it, unless "
                "that run is on another machine.",
                stacklevel=4,
            )


@contextmanager
def write_atomically(path: Path, mode: int | None = None) -> Iterator[Path]:
    """Yield a temporary path beside ``path``, and rename it to ``path`` if no error occurs.

    A replaced output keeps its permissions, unless ``mode`` is given. If ``path`` appears or
    changes in the meantime, it is kept, the result gets another name, and `FileExistsError` is
    raised.
    """
    path = path.resolve()
    signature = _get_signature(path)
    _warn_of_stale_directories(path.parent)
    with tempfile.TemporaryDirectory(
        prefix=f"{_PREFIX}{os.getpid()}-", dir=path.parent, ignore_cleanup_errors=True
    ) as directory:
        temporary_path, backup = Path(directory, path.name), Path(directory, f"backup-{path.name}")
        yield temporary_path
        if mode is not None:
            temporary_path.chmod(mode)
        if _get_signature(path) not in (signature, None):
            alternative = path.with_name(f"{uuid.uuid4().hex[:8]}-{path.name}")
            temporary_path.rename(alternative)
            raise FileExistsError(
                f"{path} appeared or changed during the run, and was kept. The result is "
                f"{alternative}."
            )
        if path.exists() and mode is None:
            shutil.copymode(path, temporary_path)
        try:
            # A directory cannot be replaced in one step.
            if path.is_dir():
                path.rename(backup)
            temporary_path.replace(path)
        finally:
            if backup.exists() and not path.exists():
                backup.rename(path)
