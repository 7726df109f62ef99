"""UMAP on precomputed neighbours."""

import os
import sys
import threading
import warnings
from contextlib import suppress
from functools import cache

import numba
import numpy as np
from threadpoolctl import LibController, ThreadpoolController

from skimpute.utils.typing import Array


class _ThreadingLayerGuard:
    """Protects umap's parallel kernels from the two uses in which numba aborts the process.

    The workqueue layer allows one calling thread, and GNU OpenMP does not survive a fork.
    """

    def __init__(self) -> None:
        self.lock, self.is_forked_from_openmp = threading.Lock(), False
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._reset_in_child)

    def _reset_in_child(self) -> None:
        self.lock = threading.Lock()
        # threading_layer raises until a parallel kernel has run.
        with suppress(ValueError):
            self.is_forked_from_openmp = (
                numba.threading_layer() == "omp" and sys.platform == "linux"
            )


_GUARD = _ThreadingLayerGuard()


@cache
def _launch_numba_threads() -> None:
    """Launch numba's threads, which sets OpenMP's limit to all cores, and restore that limit."""

    def list_runtimes() -> list[LibController]:
        return list(ThreadpoolController().select(user_api="openmp").lib_controllers)

    limits = {runtime.filepath: runtime.num_threads for runtime in list_runtimes()}
    numba.get_num_threads()
    for runtime in list_runtimes() if limits else ():
        # numba can load a runtime of its own, which torch later shares.
        runtime.set_num_threads(limits.get(runtime.filepath, min(limits.values())))


def compute_umap(
    points: Array, neighbors: tuple[Array, Array], n_components: int, min_dist: float, seed: int
) -> Array:
    """Embed points, given the indices and distances of their neighbours (self first)."""
    indices, distances = neighbors
    if _GUARD.is_forked_from_openmp:
        raise RuntimeError(
            "UMAP cannot run in a forked child of a process that has used numba's OpenMP threads. "
            "Use joblib, or multiprocessing.get_context('spawn')."
        )
    with _GUARD.lock, warnings.catch_warnings():
        # umap reports at import which optional packages it lacks, and at each fit that given
        # neighbours rule out its own transform.
        warnings.filterwarnings("ignore", category=ImportWarning)
        warnings.filterwarnings("ignore", "precomputed_knn")
        _launch_numba_threads()
        from umap import UMAP

        layout = UMAP(
            n_neighbors=indices.shape[1],
            n_components=min(n_components, len(points) - 2),
            min_dist=min_dist,
            n_epochs=200,
            precomputed_knn=(indices.astype(np.int32), distances.astype(np.float32)),
            compatibility_layout=True,
            random_state=seed,
            n_jobs=1,
        )
        return np.nan_to_num(layout.fit_transform(points))
