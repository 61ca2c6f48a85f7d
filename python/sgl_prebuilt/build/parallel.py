"""The threads on which a build runs its compilers."""

import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache
from threading import Lock, Semaphore


@contextmanager
def compiler_pool() -> Iterator[ThreadPoolExecutor]:
    """After a failure, what has not started is dropped."""
    pool = ThreadPoolExecutor(core_count())
    try:
        yield pool
    finally:
        pool.shutdown(cancel_futures=True)


def core_count() -> int:
    return int(os.environ.get("CMAKE_BUILD_PARALLEL_LEVEL") or len(os.sched_getaffinity(0)))


def a_core() -> Semaphore:
    """Held while a compiler runs, since one job may run several."""
    with _making:
        return _cores(core_count())


_cores, _making = cache(Semaphore), Lock()
