"""Memory checks that run before a result is computed."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

_CGROUP_ROOT, _PROCESS_CGROUPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
#: By controller list: the subdirectory, the files of the limit and the usage, and the key of the
#: reclaimable page cache in ``memory.stat``. The empty list is cgroup v2.
_CGROUP_FILES = {
    "": ("", "memory.max", "memory.current", "inactive_file"),
    "memory": ("memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
}


def _iter_cgroup_headroom() -> Iterator[int]:
    """Yield the unused bytes of each memory limit on this process's cgroup and its ancestors."""
    for line in _PROCESS_CGROUPS.read_text().splitlines() if _PROCESS_CGROUPS.exists() else ():
        _, controllers, group = line.split(":", 2)
        if controllers in _CGROUP_FILES:
            mount, limit, usage, cache_key = _CGROUP_FILES[controllers]
            relative = Path(group.lstrip("/"))
            for directory in (
                _CGROUP_ROOT / mount / name for name in (relative, *relative.parents)
            ):
                # A missing file, or the limit "max", means no limit at this level.
                with suppress(OSError, ValueError):
                    headroom = int((directory / limit).read_text()) - int(
                        (directory / usage).read_text()
                    )
                    with suppress(OSError):
                        statistics = dict(
                            map(str.split, (directory / "memory.stat").read_text().splitlines())
                        )
                        headroom += int(statistics.get(cache_key, 0))
                    yield headroom


def get_available_memory() -> int:
    """Return the bytes that this process can still allocate, under cgroup and ``ulimit -v`` too."""
    limits = [psutil.virtual_memory().available, *_iter_cgroup_headroom()]
    if hasattr(psutil, "RLIMIT_AS"):
        process = psutil.Process()
        if (address_space := process.rlimit(psutil.RLIMIT_AS)[0]) >= 0:
            limits.append(address_space - process.memory_info().vms)
    return max(int(min(limits)), 0)


def check_fits_memory(n_cells: int, n_genes: int, bytes_per_value: float = 4) -> None:
    """Reject a result of this shape if it is larger than the available memory."""
    required_bytes = n_cells * n_genes * bytes_per_value
    available_bytes = get_available_memory()
    if required_bytes > available_bytes:
        raise MemoryError(
            f"The result for {n_cells:,} cells and {n_genes:,} genes needs "
            f"{required_bytes / 1e9:,.1f} GB, and {available_bytes / 1e9:,.1f} GB of memory are "
            "free. Ask for fewer genes (genes=, n_top_genes= or --genes), or stream from file to "
            "file with `skimpute impute`."
        )
