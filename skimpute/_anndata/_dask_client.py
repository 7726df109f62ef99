"""Connection to a Dask cluster."""

import logging
import threading
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import anndata

from skimpute.io import open_backed, open_store, open_stored_matrix

#: Dense entries in the chunk of one Dask task.
_TASK_ENTRIES = 2**25
_CONNECT_TIMEOUT_SECONDS = 10
_WORKER_TIMEOUT_SECONDS = 120
#: How long a run waits after its last worker or its scheduler is gone.
_LOST_TIMEOUT_SECONDS = 30
_POLL_SECONDS = 1


def open_lazy(store_path: Path | None) -> anndata.AnnData:
    """Return a backed Zarr store's AnnData with Dask arrays, which the workers read."""
    if store_path is None:
        raise ValueError(
            "--scheduler cannot read this Zarr layout; save it again with anndata's defaults."
        )

    def open_matrix(element: Any) -> Any:
        if element is None or element.attrs.get("encoding-type") not in ("array", "csr_matrix"):
            return open_stored_matrix(element)
        n_cells, n_genes = element.attrs.get("shape") or element.shape
        n_rows = min(max(_TASK_ENTRIES // n_genes, 1), 10_000, max(n_cells // 4, 1))
        return anndata.experimental.read_elem_lazy(element, chunks=(n_rows, n_genes))

    with open_store(store_path.resolve()) as root:
        return open_backed(root, open_matrix)


@contextmanager
def connect_to_cluster(address: str) -> Iterator[None]:
    """Make the scheduler at ``address`` Dask's default, once it has a worker."""
    try:
        from distributed import Client
    except ImportError:
        raise ValueError(
            "--scheduler needs Dask. In skimpute's directory, run: pip install '.[distributed]'"
        ) from None
    try:
        client = Client(address, timeout=_CONNECT_TIMEOUT_SECONDS)
    except (OSError, ValueError):
        raise ValueError(
            f"No Dask scheduler answers at {address}. Start one with `dask scheduler`."
        ) from None
    with client, warnings.catch_warnings():
        # The graph is large because it holds the fitted model, which is intended.
        warnings.filterwarnings("ignore", "Sending large graph")
        try:
            client.wait_for_workers(1, timeout=_WORKER_TIMEOUT_SECONDS)
        except TimeoutError:
            raise ValueError(
                f"No worker has joined. Start one with `dask worker {address}`."
            ) from None
        with _watch_cluster(client, address):
            yield


@contextmanager
def _watch_cluster(client: Any, address: str) -> Iterator[None]:
    """Close ``client``, which ends a pending computation, when the cluster is lost."""
    from distributed import KilledWorker

    is_finished, is_lost = threading.Event(), threading.Event()

    def poll_workers() -> None:
        last_seen = time.monotonic()
        while not is_finished.wait(_POLL_SECONDS):
            # Any failure to answer counts as having no workers.
            with suppress(Exception):
                if client.sync(client.scheduler.ncores, callback_timeout=_CONNECT_TIMEOUT_SECONDS):
                    last_seen = time.monotonic()
            if time.monotonic() - last_seen > _LOST_TIMEOUT_SECONDS:
                is_lost.set()
                client.close()
                return

    # distributed logs a traceback for each broken connection.
    logger = logging.getLogger("distributed")
    level = logger.level
    logger.setLevel(logging.CRITICAL)
    threading.Thread(target=poll_workers, daemon=True).start()
    try:
        yield
    except Exception as error:
        if is_lost.is_set() or client.status != "running" or isinstance(error, KilledWorker):
            raise ConnectionError(
                f"The Dask cluster at {address} lost its scheduler or its workers; nothing was "
                "written."
            ) from None
        raise
    finally:
        is_finished.set()
        logger.setLevel(level)
