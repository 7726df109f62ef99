"""The thread maps and their BLAS limit."""

import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from operator import call

import pytest
from threadpoolctl import ThreadpoolController, threadpool_info, threadpool_limits

from skimpute.utils import get_thread_count, map_in_threads, use_threads
from skimpute.utils.blas import BlasLimiter


def get_blas_threads():
    return {info["num_threads"] for info in threadpool_info() if info["user_api"] == "blas"}


def test_overlapping_maps_restore_the_blas_limit():
    with threadpool_limits(2, "blas"):
        before = get_blas_threads()
        expected_threads = get_thread_count(None)
        first, second = (map_in_threads(abs, range(-9, 0), 2) for _ in range(2))
        assert [next(first), next(second)] == [9, 9]
        assert get_thread_count(None) == expected_threads
        assert list(first) == list(range(8, 0, -1))
        list(second)
        assert get_blas_threads() == before


# OpenBLAS's limit is process-wide. OpenMP's is per thread, like MKL's.
@pytest.mark.parametrize("user_api", ["blas", "openmp"])
def test_limit_is_restored_when_its_first_user_leaves_first(user_api):
    controller = ThreadpoolController().select(user_api=user_api)

    def get_limits():
        return {info["num_threads"] for info in controller.info()}

    with controller.limit(limits=2), ThreadPoolExecutor(1) as other_thread:
        limiter = BlasLimiter(controller.lib_controllers)
        first, second = limiter.limit(), limiter.limit()
        with first:
            other_thread.submit(second.__enter__).result()
            assert get_limits() == {1}
        assert other_thread.submit(get_limits).result() == {1}
        other_thread.submit(second.__exit__, None, None, None).result()
        assert get_limits() == {2}


def test_thread_count_follows_the_environment_without_a_visible_blas(monkeypatch):
    monkeypatch.setattr("skimpute.utils.blas.cpu_count", lambda: 8)
    monkeypatch.setenv("OMP_NUM_THREADS", "3")
    assert BlasLimiter([]).get_original_threads() == 3


def compute_in_threads(function, items):
    return list(map_in_threads(function, items))


def run_concurrently(*functions):
    return compute_in_threads(call, functions)


@pytest.mark.parametrize("n_jobs", [1, 2, 4])
def test_nested_maps_share_n_jobs_threads(n_jobs):
    threads = set()

    def add_leaves(depth):
        threads.add(threading.get_ident())
        return sum(compute_in_threads(add_leaves, [depth - 1] * 3)) if depth else 1

    threads_before = threading.active_count()
    with use_threads(n_jobs):
        assert add_leaves(4) == 81
    assert len(threads) <= n_jobs
    assert threading.active_count() <= threads_before


def test_idle_thread_runs_the_tasks_of_a_nested_map():
    barrier = threading.Barrier(2, timeout=30)
    with use_threads(2):
        arrivals, _ = run_concurrently(lambda: run_concurrently(barrier.wait, barrier.wait), int)
    assert sorted(arrivals) == [0, 1]


def test_error_in_a_nested_task_is_raised_and_cancels_queued_tasks():
    started = []

    def divide(divisor):
        started.append(divisor)
        time.sleep(0.01 * bool(divisor))
        return 1 / divisor

    with pytest.raises(ZeroDivisionError), use_threads(2):
        run_concurrently(lambda: compute_in_threads(divide, range(1000)), int)
    assert len(started) < 1000


def test_items_are_read_only_as_results_are_consumed():
    items = iter(range(100))
    assert next(map_in_threads(abs, items, 2)) == 0
    assert next(items) == 4


def test_results_are_released_while_the_worker_is_busy():
    class Result:
        pass

    is_started, is_finished = threading.Event(), threading.Event()

    def occupy_thread():
        is_started.set()
        is_finished.wait(30)

    def count_retained_results():
        is_started.wait(30)
        references = list(map(weakref.ref, compute_in_threads(lambda _: Result(), range(5))))
        retained_count = sum(reference() is not None for reference in references)
        is_finished.set()
        return retained_count

    with use_threads(2):
        assert run_concurrently(occupy_thread, count_retained_results)[1] == 0


def test_interrupt_stops_a_long_task_in_another_thread():
    main_thread, is_started, steps = threading.get_ident(), threading.Event(), []

    def run_task():
        if threading.get_ident() == main_thread:
            is_started.wait(30)
            raise KeyboardInterrupt
        is_started.set()
        compute_in_threads(lambda step: steps.append(time.sleep(0.01)), range(1000))

    with pytest.raises(KeyboardInterrupt), use_threads(2):
        run_concurrently(run_task, run_task)
    assert is_started.is_set()
    assert len(steps) < 1000
