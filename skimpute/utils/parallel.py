"""An ordered thread map with back-pressure, and the BLAS thread limit that it needs."""

import os
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, contextmanager
from contextvars import ContextVar
from typing import TypeVar

# Importing scipy.linalg loads SciPy's own BLAS, which the controller must see.
import scipy.linalg  # noqa: F401
from joblib import cpu_count, effective_n_jobs
from sklearn.utils import gen_even_slices
from threadpoolctl import ThreadpoolController

S = TypeVar("S")
T = TypeVar("T")

#: Each thread holds one chunk's working arrays, so the default thread count is bounded.
_MAX_DEFAULT_THREADS = 8
#: Matrix entries per task of `map_row_slices`: about a millisecond, ten times a task's overhead.
_MIN_TASK_ENTRIES = 2**18
_DEFAULT_N_JOBS: ContextVar[int | None] = ContextVar("n_jobs", default=None)


class _BlasLimiter:
    """A reference-counted limit of one BLAS thread.

    The limit is process-wide. Without the count, the later of two overlapping users would save
    the limit of 1 as the original value and restore it permanently.
    """

    def __init__(self) -> None:
        self._controller = ThreadpoolController().select(user_api="blas")
        self._lock = threading.Lock()
        self._exit_stack = ExitStack()
        self._user_count = 0
        self._original_threads = 1
        self._cpu_count = cpu_count()

    def get_original_threads(self) -> int:
        """Return the BLAS thread count that applies without this limit."""
        with self._lock:
            return self._original_threads if self._user_count else self._query_threads()

    def _query_threads(self) -> int:
        limits = [info["num_threads"] for info in self._controller.info()]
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
                self._exit_stack.enter_context(self._controller.limit(limits=1))
            self._user_count += 1
        try:
            yield
        finally:
            with self._lock:
                self._user_count -= 1
                if self._user_count == 0:
                    self._exit_stack.close()


_LIMITER = _BlasLimiter()


def limit_blas_threads() -> AbstractContextManager[None]:
    """Limit BLAS to one thread; its idle threads busy-wait and compete with a thread pool."""
    return _LIMITER.limit()


@contextmanager
def set_default_n_jobs(n_jobs: int | None) -> Iterator[None]:
    """Make ``n_jobs``, if given, the meaning of ``None``, for code without such a parameter."""
    token = _DEFAULT_N_JOBS.set(n_jobs or _DEFAULT_N_JOBS.get())
    try:
        yield
    finally:
        _DEFAULT_N_JOBS.reset(token)


def get_thread_count(n_jobs: int | None) -> int:
    """Resolve ``n_jobs``. ``None`` follows the BLAS limit, which joblib lowers in its workers."""
    if (n_jobs := _DEFAULT_N_JOBS.get() if n_jobs is None else n_jobs) is not None:
        return int(effective_n_jobs(n_jobs))
    return min(_MAX_DEFAULT_THREADS, _LIMITER.get_original_threads())


def map_in_threads(
    function: Callable[[S], T], items: Iterable[S], n_jobs: int | None, max_pending: int = 0
) -> Iterator[T]:
    """Yield ``function(item)`` for each item, in order, computed in threads.

    However slowly results are consumed, only one per thread is pending, or ``max_pending``.
    Within ``function``, ``n_jobs=None`` means one thread.
    """
    thread_count = get_thread_count(n_jobs)
    pending: deque[Future[T]] = deque()

    def call_serially(item: S) -> T:
        # The limit is not held across a yield, where a consumer's exception would keep it.
        with limit_blas_threads(), set_default_n_jobs(1):
            return function(item)

    if thread_count == 1:
        yield from map(call_serially, items)
        return
    with ThreadPoolExecutor(thread_count, "skimpute") as pool:
        for item in items:
            pending.append(pool.submit(call_serially, item))
            if len(pending) > max(thread_count, max_pending):
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()


def map_row_slices(function: Callable[[slice], T], n_rows: int, n_entries: int) -> list[T]:
    """Return ``function(rows)`` for consecutive slices of a matrix, computed in threads.

    The slices depend on the matrix and not on the thread count, so a sum of the results is
    reproducible.
    """
    n_tasks = int(min(n_entries // _MIN_TASK_ENTRIES, n_rows, _MAX_DEFAULT_THREADS))
    if n_tasks < 2:
        return [function(slice(0, n_rows))]
    # A power of two divides evenly among the usual thread counts.
    slices = gen_even_slices(n_rows, 2 ** (n_tasks.bit_length() - 1))
    return list(map_in_threads(function, slices, None, n_tasks))
