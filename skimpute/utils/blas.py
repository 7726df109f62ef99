"""The limit of one BLAS thread, under which the package runs its own threads."""

import os
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

# Importing scipy.linalg loads SciPy's own BLAS, which the controller must see.
import scipy.linalg  # noqa: F401
from joblib import cpu_count
from threadpoolctl import LibController, OpenBLASController, ThreadpoolController


def _set_threads(libraries: Sequence[LibController], thread_counts: Sequence[int]) -> None:
    # threadpoolctl ignores every thread but the one that set OpenBLAS's limit, until it is cleared.
    OpenBLASController.clear_controlling_thread(force=True)
    for library, thread_count in zip(libraries, thread_counts, strict=True):
        library.set_num_threads(thread_count)
    OpenBLASController.clear_controlling_thread(force=True)


class BlasLimiter:
    """A limit of one thread on some libraries, which any number of threads can hold at once.

    A process-wide limit, such as OpenBLAS's, is reference-counted. Otherwise the later of two
    overlapping users would save 1 as the original value and restore it permanently. A per-thread
    limit, such as MKL's, is set and restored by each user.
    """

    def __init__(self, libraries: Sequence[LibController]) -> None:
        self._per_thread = [
            library
            for library in libraries
            # The probe changes the limit for a moment, and pthreads are known to be process-wide.
            if getattr(library, "threading_layer", None) != "pthreads"
            and library.info(debugging_info=True)["thread_limit_scope"] == "current_thread"
        ]
        self._shared = [library for library in libraries if library not in self._per_thread]
        self._lock = threading.Lock()
        self._user_count = 0
        self._shared_limits: list[int] = []
        self._original_threads = 1
        self._cpu_count = cpu_count()

    def get_original_threads(self) -> int:
        """Return the thread count that applies without this limit."""
        with self._lock:
            return self._original_threads if self._user_count else self._query_threads()

    def _query_threads(self) -> int:
        limits = [library.num_threads for library in (*self._shared, *self._per_thread)]
        if not limits:
            # threadpoolctl cannot see Apple's Accelerate. joblib sets this variable in its workers.
            variable = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0]
            limits = [max(int(variable), 1)] if variable.isdigit() else []
        return int(min([self._cpu_count, *limits]))

    @contextmanager
    def limit(self) -> Iterator[None]:
        """Hold the limit for the duration of the context."""
        with self._lock:
            if self._user_count == 0:
                self._original_threads = self._query_threads()
                self._shared_limits = [library.num_threads for library in self._shared]
                _set_threads(self._shared, [1] * len(self._shared))
            self._user_count += 1
        own_limits = [library.num_threads for library in self._per_thread]
        try:
            for library in self._per_thread:
                library.set_num_threads(1)
            yield
        finally:
            for library, thread_count in zip(self._per_thread, own_limits, strict=True):
                library.set_num_threads(thread_count)
            with self._lock:
                self._user_count -= 1
                if self._user_count == 0:
                    _set_threads(self._shared, self._shared_limits)


_LIMITER = BlasLimiter(ThreadpoolController().select(user_api="blas").lib_controllers)
#: Limits BLAS to one thread; its idle threads busy-wait and compete with a thread pool.
limit_blas_threads = _LIMITER.limit
get_blas_threads = _LIMITER.get_original_threads
