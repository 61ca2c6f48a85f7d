"""The threads on which a build runs its compilers."""

import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager


@contextmanager
def compiler_pool() -> Iterator[ThreadPoolExecutor]:
    """After a failure, what has not started is dropped."""
    cores = len(os.sched_getaffinity(0))
    pool = ThreadPoolExecutor(int(os.environ.get("CMAKE_BUILD_PARALLEL_LEVEL") or cores))
    try:
        yield pool
    finally:
        pool.shutdown(cancel_futures=True)
