"""The thread map and its BLAS limit."""

import pytest
from threadpoolctl import threadpool_info, threadpool_limits

from skimpute.utils import get_thread_count, map_in_threads, set_default_n_jobs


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


@pytest.mark.parametrize("n_jobs", [1, 2])
def test_nested_maps_default_to_one_thread(n_jobs):
    with set_default_n_jobs(4):
        assert list(map_in_threads(get_thread_count, [None, None], n_jobs)) == [1, 1]
        assert get_thread_count(None) == 4
