"""Ordered thread maps that nest: all maps within one `use_threads` share its threads."""

import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sized
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar, copy_context
from functools import partial
from typing import Any, TypeVar

from joblib import effective_n_jobs
from sklearn.utils import gen_even_slices

from skimpute.utils.blas import get_blas_threads, limit_blas_threads

T = TypeVar("T")

#: Each thread holds one chunk's working arrays, so the default thread count is bounded.
_MAX_DEFAULT_THREADS = 8
#: Matrix entries per task of `map_row_slices`: about a millisecond, ten times a task's overhead.
_MIN_TASK_ENTRIES = 2**18


class _Scheduler:
    """A task queue that ``thread_count - 1`` workers share with each thread that awaits a result.

    Since a waiting thread runs queued tasks, a task can submit and await others without deadlock.
    """

    def __init__(self, thread_count: int) -> None:
        self.thread_count = thread_count
        self._queue: dict[Future[Any], Callable[[], Any]] = {}
        self._changed, self._is_closed = threading.Condition(), False
        self._workers = ThreadPoolExecutor(max(thread_count - 1, 1), "skimpute")

    def __enter__(self) -> "_Scheduler":
        return self

    def __exit__(self, *_: object) -> None:
        # After Ctrl-C, this ends the tasks that await others.
        with self._changed:
            self._is_closed = True
            self._changed.notify_all()
        self._workers.shutdown(cancel_futures=True)

    def submit(self, function: Callable[[], T]) -> Future[T]:
        """Queue ``function``, to run in a copy of the caller's context."""
        future: Future[T] = Future()
        context = copy_context()
        context.run(_SCHEDULER.set, self)
        with self._changed:
            self._queue[future] = partial(context.run, function)
            self._changed.notify_all()
        # Given the future, the executor would keep its result alive while the workers are busy.
        self._workers.submit(self._run_oldest)
        return future

    def cancel(self, futures: Iterable[Future[Any]]) -> None:
        """Remove the tasks that have not started."""
        with self._changed:
            for future in futures:
                self._queue.pop(future, None)

    def _run_oldest(self) -> None:
        with self._changed:
            if not self._queue:
                return
            function = self._queue.pop(future := next(iter(self._queue)))
        self._run(future, function)

    def _run(self, future: Future[Any], function: Callable[[], Any]) -> None:
        try:
            with limit_blas_threads():
                future.set_result(function())
        except BaseException as error:
            future.set_exception(error)
            if not isinstance(error, Exception):
                raise
        finally:
            with self._changed:
                self._changed.notify_all()

    def wait_for_first(self, futures: deque[Future[T]]) -> T:
        """Remove the first of ``futures`` and return its result, running queued tasks meanwhile."""
        while True:
            with self._changed:
                self._changed.wait_for(lambda: futures[0].done() or self._queue or self._is_closed)
                if self._is_closed:
                    raise CancelledError
                if futures[0].done():
                    break
                # The newest task is the most deeply nested, and so the shortest.
                own = (future for future in futures if future in self._queue)
                task = next(own, None) or next(reversed(self._queue))
                function = self._queue.pop(task)
            self._run(task, function)
        return futures.popleft().result()


_SCHEDULER: ContextVar[_Scheduler | None] = ContextVar("scheduler", default=None)


def get_thread_count(n_jobs: int | None) -> int:
    """Resolve ``n_jobs``. ``None`` follows the BLAS limit, which joblib lowers in its workers."""
    if n_jobs is not None:
        return int(effective_n_jobs(n_jobs))
    if (scheduler := _SCHEDULER.get()) is not None:
        return scheduler.thread_count
    return min(_MAX_DEFAULT_THREADS, get_blas_threads())


def _open_scheduler(n_jobs: int | None) -> _Scheduler | nullcontext[_Scheduler]:
    scheduler, thread_count = _SCHEDULER.get(), get_thread_count(n_jobs)
    if scheduler is not None and scheduler.thread_count == thread_count:
        return nullcontext(scheduler)
    return _Scheduler(thread_count)


@contextmanager
def use_threads(n_jobs: int | None) -> Iterator[None]:
    """Run all maps with ``n_jobs=None`` on these ``n_jobs`` threads, and BLAS on one."""
    with limit_blas_threads(), _open_scheduler(n_jobs) as scheduler:
        token = _SCHEDULER.set(scheduler)
        try:
            yield
        finally:
            _SCHEDULER.reset(token)


def map_in_threads(
    function: Callable[[Any], T], items: Iterable[Any], n_jobs: int | None = None
) -> Iterator[T]:
    """Yield ``function(item)`` for each item, in order, computed in threads.

    A collection is submitted at once. Of an iterator, only two items per thread are pending,
    however slowly the results are consumed.
    """
    if get_thread_count(n_jobs) == 1:
        for item in items:
            # The limit is not held across a yield, where a consumer's exception would keep it.
            with use_threads(1):
                result = function(item)
            yield result
        return
    pending: deque[Future[T]] = deque()
    with _open_scheduler(n_jobs) as scheduler:
        max_pending = len(items) if isinstance(items, Sized) else 2 * scheduler.thread_count
        try:
            for item in items:
                pending.append(scheduler.submit(partial(function, item)))
                if len(pending) >= max_pending:
                    yield scheduler.wait_for_first(pending)
            while pending:
                yield scheduler.wait_for_first(pending)
        finally:
            scheduler.cancel(pending)


def map_row_slices(
    function: Callable[[slice], T], n_rows: int, n_entries: int, cost: float = 1
) -> list[T]:
    """Return ``function(rows)`` for consecutive slices of a matrix, computed in threads.

    The slices depend on the matrix and not on the thread count, so a sum of the results is
    reproducible. ``cost`` is the time per entry, relative to that of a sparse product.
    """
    n_tasks = int(min(cost * n_entries // _MIN_TASK_ENTRIES, n_rows, _MAX_DEFAULT_THREADS))
    if n_tasks < 2:
        return [function(slice(0, n_rows))]
    # A power of two divides evenly among the usual thread counts.
    slices = gen_even_slices(n_rows, 2 ** (n_tasks.bit_length() - 1))
    return list(map_in_threads(function, list(slices)))
