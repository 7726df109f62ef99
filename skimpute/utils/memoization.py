"""Reuse of a result among the components of one fit, which know nothing of each other."""

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar, cast

T = TypeVar("T")

_RESULTS: ContextVar[dict[Hashable, Any]] = ContextVar("shared_results")


@contextmanager
def share_results() -> Iterator[None]:
    """Keep the results of `compute_once` until the context ends."""
    token = _RESULTS.set({})
    try:
        yield
    finally:
        _RESULTS.reset(token)


def compute_once(key: Hashable, compute: Callable[[], T]) -> T:
    """Return ``compute()``, or within `share_results` the earlier result for an equal ``key``.

    Two threads may both compute it, so the result must not depend on the caller.
    """
    results = _RESULTS.get({})
    if key not in results:
        results[key] = compute()
    return cast(T, results[key])
